"""The corridor as an Inspect AI task, with its default log. Run by `throughput.py` as: python FILE URL EPISODES LOGS"""

import json
import sys

from corridor import SCHEMA, STEPS, sight
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageUser, GenerateConfig, ResponseSchema
from inspect_ai.scorer import includes
from inspect_ai.solver import solver

REPLY = {"type": "object", "properties": {"answer": SCHEMA}, "required": ["answer"], "additionalProperties": False}


@solver
def walk():
    async def solve(state, generate):
        for step in range(1, STEPS + 1):
            state = await generate(state)
            assert json.loads(state.output.completion)["answer"] in SCHEMA["enum"]
            if step < STEPS:
                state.messages.append(ChatMessageUser(content=sight(state.sample_id, step)))
        return state

    return solve


url, episodes, logs = sys.argv[1:]
samples = [Sample(id=seed, input=sight(seed, 0), target="walk") for seed in range(1, int(episodes) + 1)]
config = GenerateConfig(max_tokens=20, max_connections=64, response_schema=ResponseSchema(name="r", json_schema=REPLY))
[log] = eval(
    Task(dataset=samples, solver=walk(), scorer=includes(), config=config),
    model="openai-api/quick/m",
    model_base_url=url,
    model_args={"api_key": "none"},
    log_dir=logs,
    display="none",
)
sys.exit(log.error.message if log.error else 0)
