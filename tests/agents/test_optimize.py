"""Training the user's own agent."""

import asyncio
import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import trinity
from tests.support import shop_agents as agents
from tests.support.projects import rows
from tests.support.reader import Reader, move
from tests.support.shop_model import CASES, RULE, shopkeeper
from trinity.core.errors import BadInput, LimitReached
from trinity.ledger.run import verified
from trinity.reports.metrics import measure

SMALL = {"exploration": {"episodes": 3}, "evaluation": {"instances": 8}}
TWO_AT_ONCE = {"limits": {"concurrency": 2}}


@pytest.fixture
def optimize(shop, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(agent=agents.with_openai, cases=CASES, settings=None, **arguments):
        usual = {"model": shop.table(), "out": tmp_path / "run", "max_episodes": 20, "propose": agents.add_the_rule}
        return trinity.optimize(agent, cases, settings=SMALL | (settings or {}), **usual | arguments)

    return call


def ask(llm, text, system="Talk."):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    with agents.openai_client(llm) as client:
        return client.chat.completions.create(model=llm.model, messages=messages).choices[0].message.content


@pytest.mark.parametrize(
    ("agent", "provider"),
    [
        (agents.with_openai, "openai"),
        (agents.with_anthropic, "anthropic"),
        (agents.with_langgraph, "openai"),
        (agents.with_agents_sdk, "openai"),
    ],
)
def test_an_agent_is_improved_and_then_served(shop, optimize, tmp_path, agent, provider):
    result = optimize(agent, model=shop.table(provider))
    assert (result.gain, result.verdict, result.interval[0] > 0) == (1, "better", True)
    assert RULE in result.harness.system_prompt and "better: +100 points" in str(result)
    metrics = measure([result.run])
    assert metrics.warnings == [] and metrics.monetary_cost == pytest.approx(150e-6 * len(shop.requests))
    assert all(stage.sealed for stage in verified(result.run).values())
    with (
        trinity.load(result.export(tmp_path / "export"), model=shop.table(provider)) as trained,
        trained.serve() as llm,
    ):
        output = agent({"question": "What do item500 and item1 cost?"}, llm)
        assert (output if isinstance(output, str) else asyncio.run(output)) == "1510"
    paid = len(shop.requests)
    assert optimize(agent, model=shop.table(provider)) == result and len(shop.requests) == paid


def test_an_author_sees_the_agents_prompt_and_tools_and_no_sealed_case(optimize, server, shop):
    def agent(case, llm):
        ask(llm, "Is this safe?", system="Guard.")
        return agents.with_openai(case, llm)

    server.policy = author = Reader(move(prompt_edits=[{"old": "Use the tool.", "new": f"Use the tool. {RULE}"}]))
    result = optimize(agent, propose=None, author={"provider": "openai", "model": "a", "base_url": server.url})
    assert (result.verdict, result.harness.own_prompt) == ("better", agents.PROMPT)
    assert all(each in author.prompts[0] for each in (json.dumps(agents.PROMPT), "A price.", "Guard.", "The case was"))
    assert {body["messages"][0]["content"] for body in shop.requests if "tools" not in body} == {"Guard."}
    sealed = rows(result.run, "SELECT trajectory->>'$[1].observation.text' FROM episodes WHERE pool <> 'practice'")
    assert len(sealed) > 16 and not any(text in json.dumps(server.requests) for (text,) in sealed)


def test_it_runs_inside_an_event_loop_on_a_thread_with_a_function_as_model(optimize, tmp_path):
    async def model(request):
        return "7" if RULE in request["system"] else "0"

    async def score(case, output):
        return int(output) / 14, "Add the fee."

    async def notebook_cell():
        return optimize(
            lambda case, llm: ask(llm, case["q"]), tmp_path / "cases.csv", score=score, model=model, propose=propose
        )

    def propose(harness, episodes):
        return harness.model_copy(update={"system_prompt": episodes[0]["steps"][-1]["feedback"]})

    (tmp_path / "cases.csv").write_text("q;Unit_Name\r\n" + "".join(f"Sum, {n}?;\r\n" for n in range(30)), "utf-16")
    with ThreadPoolExecutor() as threads:
        result = threads.submit(asyncio.run, notebook_cell()).result()
    assert (result.base, result.trained, result.verdict) == (0, 0.5, "better")


def test_equal_calls_at_once_each_get_their_own_reply_and_each_episode_its_own_key(shop, optimize, monkeypatch):
    def agent(case, llm):
        keys.append(llm.api_key)
        with ThreadPoolExecutor() as threads:
            return len({*threads.map(ask, [llm] * 3, [case["question"]] * 3)})

    monkeypatch.setenv("OPENAI_API_KEY", "sk-real-key-123")
    keys, numbers = [], iter(range(999))
    shop.policy = lambda _: str(next(numbers))
    result = optimize(agent, score=lambda case, output: output == 3, model=shop.table(api_key_env="OPENAI_API_KEY"))
    assert result.base == 1 and len({*keys}) == len(keys) == len(shop.requests) / 3
    assert {each["authorization"] for each in shop.headers} == {"Bearer sk-real-key-123"}
    stored = b"".join(file.read_bytes() for file in result.run.rglob("*") if file.is_file())
    assert "sk-real-key-123" not in keys and not any(key.encode() in stored for key in ["sk-real-key-123", *keys])


def test_an_agent_that_hangs_crashes_or_never_calls_is_named(optimize):
    def agent(case, llm):
        kind = next(turns) % 4
        return [lambda: agents.with_openai(case, llm), lambda: over.wait(), lambda: 1 / 0, lambda: "0"][kind]()

    over, turns = threading.Event(), itertools.count()
    settings = {"limits": {"driver_seconds": 3}, "exploration": {"episodes": 6}, "evaluation": {"instances": 12}}
    result = optimize(agent, settings=settings, max_episodes=6)
    over.set()
    for named in (
        "lost: the agent hung",
        "crashed: ZeroDivisionError: division by zero (test_optimize.py",
        "never called",
    ):
        assert named in str(result)
    faulty = "SELECT DISTINCT outcome FROM episodes WHERE harness = 'bare' OR reason <> 'the agent returned'"
    assert rows(result.run, faulty) == [("lost",)]


def test_a_run_halts_if_the_agent_never_works_and_goes_on_once_it_does(optimize):
    def agent(case, llm):
        return agents.with_openai(case, llm) if fixed else "0"

    fixed = False
    with pytest.raises(
        trinity.TrinityError, match="worked in none of its 3 episodes: the agent never called the model"
    ):
        optimize(agent)
    fixed = True
    assert optimize(agent).verdict == "better"


def test_the_cap_and_the_action_budget_hold_against_an_agent_that_loops_and_hides_errors(shop, optimize):
    def agent(case, llm):
        threads.append(threading.current_thread())
        while not over.wait(0.01):
            with contextlib.suppress(Exception):
                ask(llm, "Again.")

    over, threads = threading.Event(), []
    try:
        with pytest.raises(LimitReached):
            optimize(agent, max_calls=10, settings={"task": {"action_budget": 5}})
        assert len(shop.requests) == 10
        with pytest.raises(LimitReached):
            optimize(agent, max_calls=16, settings={"task": {"action_budget": 5}})
    finally:
        over.set()
        # Their SDK is still retrying the run's closed port, which the next test's server may get.
        for thread in threads:
            thread.join()
    assert len(shop.requests) == 15


SCRIPT = """
import json, sys, trinity
from tests.support import shop_agents as agents
from tests.support.shop_model import CASES

model, settings = map(json.loads, sys.argv[1:])
arguments = {"max_episodes": 20, "propose": agents.add_the_rule}
trinity.optimize(agents.with_openai, CASES, model=model, settings=settings, **arguments)
"""


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_after_a_kill_the_same_call_pays_again_only_for_calls_in_flight(optimize, shop, tmp_path, how):
    def policy(body):
        if len(shop.requests) >= 25 and not stopped.is_set():
            with one_at_a_time:
                if not stopped.is_set():
                    time.sleep(0.5)  # For the replies that have come to reach the disk.
                    os.kill(first.pid, how)
                    time.sleep(0.5)
                    stopped.set()
        return shopkeeper(body)

    stopped, one_at_a_time, shop.policy = threading.Event(), threading.Lock(), policy
    where = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}}
    command = [sys.executable, "-c", SCRIPT, json.dumps(shop.table()), json.dumps(SMALL | TWO_AT_ONCE)]
    first = subprocess.Popen(command, **where, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    assert first.wait(200) == -how
    assert optimize(settings=TWO_AT_ONCE).gain == 1
    [(answered, needed)] = rows(tmp_path / "run", "SELECT count(reply), count(DISTINCT address) FROM calls")
    assert answered == needed and len(shop.requests) - needed in ((1, 2) if how == signal.SIGKILL else (0,))


def test_an_edited_agent_is_played_again_and_the_old_run_is_kept(optimize, shop):
    optimize(lambda case, llm: ask(llm, "One."), max_episodes=3)
    before = len(shop.requests)
    result = optimize(lambda case, llm: ask(llm, "Two."), max_episodes=3)
    assert len(shop.requests) == 2 * before and "Two." in json.dumps(shop.requests[-1])
    assert all(stage.sealed for stage in verified(result.run / "earlier-1").values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"agent": lambda case: 1}, r"agent must be a function that takes \(case, llm\)"),
        ({"cases": []}, "must hold from 1"),
        ({"cases": ["text"]}, r"cases\[0\]: must be a dict"),
        ({"cases": [{"answer": {1}}]}, "only JSON values"),
        ({"cases": [{"question": "?"}]}, 'has no "answer"'),
        ({"cases": CASES[:1]}, "too few distinct cases"),
        ({"max_usd": "5"}, "limits.max_usd"),
        ({"model": 5}, "A model is a name"),
        ({"settings": {"limits": {"concurency": 1}}}, "the nearest is concurrency"),
        ({"settings": {"models": {}}}, "cannot be set here"),
    ],
)
def test_bad_arguments_are_refused_before_any_call(shop, optimize, arguments, message):
    with pytest.raises(BadInput, match=message):
        optimize(**arguments)
    assert shop.requests == []


def test_a_score_out_of_range_scores_nothing(optimize):
    with pytest.raises(trinity.TrinityError, match="score must return a bool, a number from 0 to 1"):
        optimize(score=lambda case, output: 5)
