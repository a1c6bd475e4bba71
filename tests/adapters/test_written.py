"""Model-written scorers and drivers: they run only in the sandbox, and their proof says what to repair."""

import asyncio
import contextlib
import json

import pytest

from tests.adapters.test_scorer_check import checked
from trinity.adapters.environment import Environments
from trinity.adapters.proof import prove, prove_task
from trinity.config.task import Task
from trinity.core.errors import BadInput, TechnicalFailure

SCORER = """
import re

def score(reply, answer, row):
    assert row["Size"] == len(answer)
    return sorted(map(int, reply.splitlines()[-1].split(","))) == answer

def reference(answer, row):
    return ", ".join(map(str, answer))
"""
GUESSING = """
import random

class Game:
    def __init__(self, seed, most):
        self.secret, self.tries = random.Random(seed).randrange(most), 0

def reset(settings, seed):
    schema = {"type": "integer", "minimum": 0, "maximum": settings["most"]}
    return {"text": "Guess.", "action_schema": schema, "state": Game(seed, settings["most"])}

def step(settings, state, action):
    state.tries += 1
    won = action == state.secret
    return {"text": f"Try {state.tries}.", "done": won or state.tries == 3, "success": won}

def routes(settings, seed):
    return {"solution": [Game(seed, settings["most"]).secret], "wrong": [settings["most"]]}
"""
MOUNTAIN_CAR = """
import gymnasium
import numpy

def reset(settings, seed):
    env = gymnasium.make("MountainCarContinuous-v0", render_mode="rgb_array")
    seen, _ = env.reset(seed=seed)
    schema = {"type": "number", "minimum": -1, "maximum": 1}
    return {"text": "Reach the flag.", "data": seen, "images": [env.render()], "action_schema": schema, "state": env}

def step(settings, state, action):
    for _ in range(10):
        seen, _, ended, _, _ = state.step(numpy.array([action]))
        if ended:
            break
    return {"data": seen, "done": ended, "success": ended}

def routes(settings, seed):
    env, actions, result = reset(settings, seed)["state"], [], {"data": [0, 0], "done": False}
    while not result["done"]:
        actions.append(1 if result["data"][1] > 0 else -1)
        result = step(settings, env, actions[-1])
    return {"solution": actions, "wrong": [0]}
"""


def data_set(folder, source, **options):
    rows = [{"question": f"Sort {n + 1}, {n}.", "answer": [n, n + 1], "Size": 2} for n in range(6)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return Task(id="t", driver="dataset", options={"path": "rows.jsonl", "scorer_source": source} | options)


def driver(source, **options):
    return Task(id="t", driver="written", options={"source": source, "most": 50} | options)


def with_environments(folder, work):
    async def main():
        async with contextlib.aclosing(Environments(folder, 60)) as environments:
            return await work(environments)

    return asyncio.run(main())


def proofs_of(folder, tasks):
    async def work(environments):
        return [await prove_task(environments, task) for task in tasks]

    return with_environments(folder, work)


async def reply_to(environment, action, instance):
    async with environment.session(environment.task.options, instance) as session:
        return await session.step(action)


def assert_findings(folder, expected):
    async def problem_of(environment):
        """Without the check of the driver's contract, which starts a second process for each task."""
        try:
            return await prove(environment, await environment.manifest(environment.task.options, 6, 0), strict=True)
        except (BadInput, TechnicalFailure) as problem:
            return problem

    async def work(environments):
        return [await problem_of(environments.of(task)) for task, _ in expected]

    problems = with_environments(folder, work)
    assert [problem for problem, (_, said) in zip(problems, expected, strict=True) if said not in str(problem)] == []


def test_a_scorers_crash_is_a_loss_only_if_the_reply_caused_it(tmp_path):
    async def work(environments):
        environment = environments.of(data_set(tmp_path, SCORER))
        assert (await reply_to(environment, "I think:\n1, 0", {"row": 1})).success
        lost = await reply_to(environment, "no idea", {"row": 1})
        assert lost.done and not lost.success and "ValueError" in lost.feedback
        # A case that the Creator writes has this form.
        whole = await environment.full_instance({"row": 2})
        assert (await reply_to(environment, "1, 2", whole)).success
        with pytest.raises(TechnicalFailure, match=r"AssertionError.*line 5.*even for the reference"):
            await reply_to(environment, "1, 2", whole | {"fields": {"Size": 3}})

    with_environments(tmp_path, work)


def test_a_broken_scorer_gets_a_finding(tmp_path):
    def scoring(expression, more=""):
        return data_set(tmp_path, f"{more}\ndef score(reply, answer, row):\n    return {expression}")

    assert_findings(
        tmp_path,
        [
            (scoring("True"), "win too"),
            (scoring("False"), 'the reference reply "['),
            (scoring("reply == str(answer)"), "only the answer's exact text wins"),
            (scoring("'[' in reply"), "another row's answer"),
            (scoring("100 * (str(answer) in reply)"), "returned 100 in place of"),
            (scoring("str(answer) in reply", "def reference(answer, row): pass"), "no reply was seen to win"),
            (scoring("("), "is not Python"),
        ],
    )


def test_a_broken_driver_gets_a_finding(tmp_path):
    def changed(old, new):
        assert old in GUESSING
        return driver(GUESSING.replace(old, new))

    assert_findings(
        tmp_path,
        [
            (changed('"success": won', '"success": False'), "does not win"),
            (changed("action == state.secret", "True"), "the wrong route"),
            (changed("action == state.secret", "action < 50"), "random actions win on all"),
            (changed('"solution"', '"detour"'), "no episode was seen to win"),
            (changed("Random(seed)", "Random(0)"), "all seeds give the same"),
            (changed("state.tries += 1", "state.trys += 1"), "(line 13, in step)"),
        ],
    )


def test_an_author_cannot_name_a_scorer_that_would_run_outside_the_sandbox(tmp_path):
    (tmp_path / "own.py").write_text("open('ran', 'w')")
    [proof] = proofs_of(tmp_path, [data_set(tmp_path, None, scorer="./own.py:score")])
    assert "options.scorer must be one of" in proof.problem and not (tmp_path / "ran").exists()


def test_a_missing_package_is_named_for_the_user(tmp_path):
    [proof] = proofs_of(tmp_path, [driver(f"from no_such_game.levels import make\n{GUESSING}")])
    assert proof.missing == ("no_such_game",) and "Trinity installs nothing" in proof.problem


def test_a_driver_plays_an_installed_package_with_pictures_and_sees_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up-for-this-test")
    (own := tmp_path / "own.txt").write_text("the user's")
    looks = f"""
import os
assert not os.path.exists({str(own)!r}) and "OPENAI_API_KEY" not in os.environ
assert os.statvfs(gymnasium.__file__).f_flag & os.ST_RDONLY
"""

    async def work(environments):
        environment = environments.of(driver(MOUNTAIN_CAR + looks))
        [solution, _] = await environment.routes({}, {"seed": 1})
        async with environment.session({}, {"seed": 1}) as session:
            assert len(session.observation.images) == 1
            return [(await session.step(action)).success for action in solution.actions]

    *before, last = with_environments(tmp_path, work)
    assert last and before and not any(before)


def test_check_proves_them_and_says_that_they_are_model_written(tmp_path):
    tasks = {"sort": data_set(tmp_path, SCORER), "guess": driver(GUESSING)}
    reports = checked(
        tmp_path, {name: task.model_dump(include={"driver", "options"}) for name, task in tasks.items()}, {}
    )
    assert all(lines[0].startswith("ok") and "model-written" in lines[0] for lines in reports.values())
    assert "another row's loses" in reports["sort"][-1] and "random play loses" in reports["guess"][-1]
