"""Trains tau-bench's retail agent as tau_agent.py attaches it, and checks the gain with the customer outside.

    python -m benchmarks.tau_retail CHECKOUT [--tasks N]

CHECKOUT is a copy of github.com/sierra-research/tau-bench, and `litellm` must be installed. The agent, the tools, the
tasks and the scoring are tau-bench's. Both models and the proposal are scripted, so this measures Trinity and no model.

The customer asks for one change at a time. The proposed rule makes the agent ask once for another, which wins the tasks
with two changes. A customer that saw the rule would ask for all at once, and so would inflate the gain.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import trinity
from tests.support.projects import rows
from tests.support.shop_model import ShopModel

RULE, MORE = "Collect every request before the conversation ends.", "Anything else?"
MODULE = {"id": "collect", "kind": "planning", "hook": "prompt", "description": "Misses no request.", "prompt": RULE}
CHANGES = ("cancel", "exchange", "modify", "return")
TESTED = (
    "SELECT DISTINCT (payload->>'$.case.instance.task')::INT FROM events WHERE stage = 'route' AND kind = 'episode'"
)


def customer_of(tasks):
    def customer(body):
        prompt = body["messages"][0]["content"]
        if (task := next((each for each in tasks if f"Instruction: {each.instruction}\n" in prompt), None)) is None:
            return "Hello."  # tau-bench opens each environment with a customer that has no instruction.
        changes = [[each.name, each.kwargs] for each in task.actions if each.name.startswith(CHANGES)]
        turn = sum(message["role"] == "assistant" for message in body["messages"])
        if turn and (MORE not in body["messages"][-1]["content"] or turn >= len(changes)):
            return "###STOP###"
        wanted = changes[turn:] if RULE in json.dumps(body) else changes[turn : turn + 1]
        return json.dumps({"I am": task.user_id, "about": task.instruction[-80:], "do": wanted, "say": task.outputs})

    return customer


def clerk(body):
    if not body.get("tools"):
        return "{}"  # The analysis, which the scripted proposal does not need.
    requests = [json.loads(message["content"]) for message in body["messages"] if message["role"] == "user"]
    done = sum(message["role"] == "tool" for message in body["messages"])
    if due := [change for request in requests for change in request["do"]][done:]:
        return due[:1]
    asks = RULE in json.dumps(body) and len(requests) == 1
    return " ".join(["Done.", *requests[0]["say"], MORE if asks else "Goodbye."])


def main(checkout, count):
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "true"  # Or LiteLLM downloads its prices.
    sys.path.insert(0, str(checkout.resolve()))
    from tau_bench.envs.retail.tasks_test import TASKS_TEST

    from benchmarks.tau_agent import agent, litellm

    litellm.suppress_debug_info = True
    cases = [{"task": number, "answer": 1.0} for number in range(count)]
    with (
        ShopModel(clerk) as model,
        ShopModel(customer_of(TASKS_TEST)) as customer,
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
    ):
        result = trinity.optimize(
            agent,
            cases,
            model=model.table(model="clerk"),
            environment=customer.table(model="customer"),
            propose=lambda harness, _: harness.model_copy(update={"modules": [MODULE]}),
            max_episodes=count,
        )
        print(result)
        tested = [cases[number] for (number,) in rows(result.run, TESTED)]
        outside = SimpleNamespace(base_url=customer.url, api_key="none", model="customer")

        def score(base_url, api_key):
            llm = SimpleNamespace(base_url=base_url, api_key=api_key, model="clerk", environment=outside)
            return fmean(agent(case, llm) for case in tested)

        with trinity.load(result.export("export"), model.table(model="clerk")) as trained, trained.serve() as served:
            today, shipped = score(model.url, "none"), score(served.base_url, served.api_key)
    reached = sum(RULE in json.dumps(body) for body in customer.requests)
    print(f"\n{len(tested)} of {count} tasks were sealed.")
    print(f"The sealed test:                  {result.base:.1%} to {result.trained:.1%}")
    print(f"The customer outside the proxy:   {today:.1%} to {shipped:.1%}")
    print(f"The harness reached {reached} of the customer's {len(customer.requests)} calls.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--tasks", type=int, default=115, help="how many of the retail test tasks to use")
    arguments = parser.parse_args()
    main(arguments.checkout, arguments.tasks)
