"""tau-bench's retail agent and its customer, which both call LiteLLM, as an agent for `trinity.optimize`.

Its cases are like {"task": 7, "answer": 1.0}. benchmarks/tau_retail.py trains it.
"""

from functools import partial

import litellm
from tau_bench.agents import tool_calling_agent as agents
from tau_bench.envs import get_env, user


def agent(case, llm):
    agents.completion = partial(litellm.completion, api_base=llm.base_url, api_key=llm.api_key)
    user.completion = partial(litellm.completion, api_base=llm.environment.base_url, api_key=llm.environment.api_key)
    env = get_env("retail", "llm", llm.environment.model, "test", "openai", case["task"])
    return agents.ToolCallingAgent(env.tools_info, env.wiki, llm.model, "openai").solve(env, case["task"]).reward
