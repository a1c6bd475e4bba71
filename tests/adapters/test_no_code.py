"""The drivers for Gymnasium, for MiniWoB++ and for programs."""

import asyncio
import contextlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.processes import marked, wait_until
from tests.support.projects import command, write_project
from trinity.adapters.builtin import gym, program
from trinity.adapters.check import check_tasks
from trinity.adapters.environment import Environments
from trinity.config.task import Task
from trinity.core.errors import TrinityError
from trinity.core.schemas import violation
from trinity.testing import check_project

EXAMPLES = Path(__file__).parents[2] / "examples"
LAKE = {"env_id": "FrozenLake-v1", "is_slippery": False, "actions": ["left", "down", "right", "up"]}
needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")


def played(world, actions):
    driver = gym.Gymnasium(world)
    session = driver.reset(world, {"seed": 1})
    return [driver.step(session, action) for action in actions][-1]


def test_gymnasium_wins_by_its_threshold_with_named_and_repeated_actions():
    assert played(LAKE, ["down", "down", "right", "down", "right", "right"]).success
    hole = played(LAKE | {"repeat": 3}, ["down"])
    assert (hole.done, hole.success, hole.observation.text) == (True, False, "Observation: 12")
    idle = played({"env_id": "MountainCar-v0", "max_episode_steps": 5, "repeat": 5}, ["1"])
    assert (idle.done, idle.success, idle.score) == (True, False, -5)
    assert len(played(LAKE | {"observe": "image"}, ["down"]).observation.images) == 1


def test_seeds_are_one_case_unless_they_change_how_an_episode_goes():
    for slippery, distinct in ((False, False), (True, True)):
        driver = gym.Gymnasium(world := LAKE | {"is_slippery": slippery})
        assert (len({driver.initial_state(world, {"seed": seed}) for seed in range(5)}) > 1) == distinct


@pytest.mark.parametrize(
    ("world", "message"),
    [
        ({"env_id": "Pendulum-v1"}, "Box, not Discrete"),
        ({"env_id": "Blackjack-v1"}, "set options.success_threshold"),
        ({"env_id": "FrozenLake-v1", "actions": ["a", "b"]}, "4 different names"),
        ({"env_id": "FrozenLak-v1"}, "Did you mean"),
        ({}, "options.env_id: is missing"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_gymnasium_option_that_cannot_work_is_named(world, message):
    with pytest.raises(TrinityError, match=message):
        played(world, [])


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_the_javascript_example_passes_the_check():
    check_project(EXAMPLES / "javascript", strict=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("print('Starting up')", "wrote 'Starting up'.*log to standard error"),
        ("exit(3)", "ended with status 3"),
        ("""print('{"error": "no licence"}')""", "says: no licence"),
        ("print('{}'); input(); print('{}')", 'has no "observation"'),
    ],
    ids=["chatter", "exit", "error", "empty"],
)
def test_a_program_that_breaks_the_protocol_is_told_how(line, message):
    with pytest.raises(TrinityError, match=message):
        program.Program({"command": [sys.executable, "-uc", f"input(); {line}"]}).reset({}, {})


def solve(task, page):
    """Choose the next action from the page's text, as a person would."""

    def ref(pattern):
        return (found := re.search(rf"\[(\d+)\] {pattern}", page)) and int(found[1])

    if quoted := re.search('"(.*)"', task):
        if task.startswith("Click"):
            return {"click": ref(f'(button|span) "{re.escape(quoted[1])}"')}
        if "value=" not in page:
            return {"type": ref("input_text"), "text": quoted[1]}
    elif choice := re.match("Select (.*) from the list", task):
        if f'value="{choice[1]}"' not in page:
            return {"select": ref("select"), "option": choice[1]}
    else:
        for name in re.match("Select (.*) and click", task)[1].split(", "):
            if box := ref(f'.*value=false\ntext "{name}"'):
                return {"click": box}
    return {"click": ref('button "Submit"')}


def web_task(name):
    return Task(id=name, driver="miniwob", options={"task": name}, action_budget=8)


async def solved(environment):
    async with environment.session(environment.task.options, {"seed": 1}) as session:
        task, receipts = session.observation.text.partition("\n")[0], []
        while len(receipts) < 8 and not (receipts and receipts[-1].done):
            action = solve(task, session.observation.text)
            assert violation(action, session.action_schema) is None
            receipts.append(await session.step(action))
        return receipts


@needs_chromium
def test_five_web_tasks_are_won_and_replayed_and_leave_no_browser(tmp_path, monkeypatch):
    monkeypatch.setenv("MARK", str(tmp_path))
    monkeypatch.setattr("trinity.adapters.check.INSTANCES", 1)
    tasks = [*map(web_task, ["click-button", "click-link", "click-checkboxes", "enter-text", "choose-list"])]

    async def play():
        async with contextlib.aclosing(Environments(tmp_path, 60)) as environments:
            assert await check_tasks(environments, tasks[:1]) == {"click-button": None}
            return [[await solved(environments.of(task)) for task in tasks] for _ in range(2)]

    first, again = asyncio.run(play())
    assert [receipts[-1].success for receipts in first] == [True] * 5 and first == again
    wait_until(lambda: not marked(tmp_path, "chromium"))


@needs_chromium
def test_no_browser_outlives_a_killed_command(tmp_path, server, monkeypatch):
    monkeypatch.setenv("MARK", str(tmp_path))
    project = write_project(tmp_path / "p", server.url, tasks=[web_task("click-button").model_dump(exclude_unset=True)])
    with subprocess.Popen(command("check", project)) as process:
        wait_until(lambda: marked(tmp_path, "chromium"))
        process.kill()
    wait_until(lambda: not marked(tmp_path, "chromium"))
