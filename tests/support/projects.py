"""Small projects for tests, and ways to run them."""

import asyncio
import functools
import json
import textwrap
from unittest import mock

from tests.support.commands import command, trinity  # noqa: F401
from trinity.adapters.check import check_tasks
from trinity.config.loading import load_project
from trinity.core.progress import Progress
from trinity.ledger import query
from trinity.ledger.run import WHOLE_RUN, stages_in
from trinity.runtime.host import open_host
from trinity.sandbox.cells import LocalSandbox
from trinity.stages.pipeline.run import open_run, run_pending

#: Sums that a calculator helps with and riddles that nothing helps with, on one difficulty axis.
DRIVER = """
import random
from trinity import Axis, Driver, Observation, Receipt, Route, Session

class Quiz(Driver):
    shares_process = True

    def reset(self, world, instance=None):
        chance = random.Random(instance["seed"])
        tag, a, b = chance.randrange(10**9), chance.randrange(world["top"]), chance.randrange(world["top"])
        text = f"What is {a} + {b}?" if world["kind"] == "sum" else "Say what I think of."
        schema = {"type": "integer", "minimum": 0, "maximum": 2 * world["top"] - 2}
        return Session(observation=Observation(text=f"Card #{tag}: {text}"), action_schema=schema, state=a + b)

    def step(self, session, action):
        return Receipt(observation=Observation(text="Over."), done=True, success=action == session.state)

    def design_contract(self, world):
        return [Axis(name="top", levels=[2, 8, 50])]

    def creator_audit_plan(self, world, instance):
        right = self.reset(world, instance).state
        return [Route(kind="solution", actions=[right]), Route(kind="wrong", actions=[int(right == 0)])]

def create_driver(options):
    return Quiz(options)
"""

#: The driver of the manual: only `reset` and `step`, and only four distinct cases.
COUNTDOWN = """
from trinity import Driver, Observation, Receipt, Session

class Countdown(Driver):
    def reset(self, world, instance=None):
        left = 3 + (instance or {"seed": 0})["seed"] % 4
        return Session(
            observation=Observation(text=f"Reach exactly 0 from {left}."),
            action_schema={"type": "string", "enum": ["minus 1", "minus 2"]},
            state={"left": left},
        )

    def step(self, session, action):
        session.state["left"] -= int(action[-1])
        left = session.state["left"]
        return Receipt(observation=Observation(text=f"{left} left."), done=left <= 0, success=left == 0, cost=1.0)

def create_driver(options):
    return Countdown(options)
"""

#: The same quiz, with nothing but `reset` and `step`.
PLAIN_DRIVER = DRIVER.replace("def design_contract", "def unused").replace("def creator_audit_plan", "def idle")

TASKS = [
    {"id": "sums", "options": {"kind": "sum", "top": 50}},
    {"id": "riddles", "options": {"kind": "riddle", "top": 50}},
    {"id": "big sums", "options": {"kind": "sum", "top": 500}, "cohort": "unseen"},
]

#: The default protocol, with a budget for one proposal and its race.
#: A scripted author makes its moves one after another, and its long prompts would soon price it out.
IN_TURN = {"drafts": 0, "budget_price": 0}
SEARCH = {"max_episodes": 30}
#: For the few tests that are about this protocol. All others run the default one.
SEQUENTIAL = {"protocol": "sequential", "iterations": 1, "gate_pairs": 12}

#: The files that hold all that a run decided and measured.
RESULTS = ("train/training-complete.json", "route/test-results.json")


def toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()) + " }"
    return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value)


def write_project(folder, url, *, driver=DRIVER, tasks=TASKS, model=None, **tables):
    folder.mkdir(exist_ok=True)
    (folder / "driver.py").write_text(textwrap.dedent(driver))
    server = {"provider": "openai", "model": "m", "base_url": url, "usd_per_mtok": {"input": 1, "output": 5}}
    project = {
        "models": {"server": server | (model or {})},
        "agent": {"max_tokens": 20},
        "authoring": {"max_tokens": 50, "proposers": 1, "review_rounds": 0, "code": False},
        "training": SEARCH,
        "evaluation": {"instances": 12},
        "tasks": [{"driver": "./driver.py"} | task for task in tasks],
    } | tables
    (folder / "trinity.toml").write_text("".join(f"{key} = {toml(value)}\n" for key, value in project.items()))
    return folder


class Heard(Progress):
    def __init__(self):
        self.lines, self.warnings = [], []

    def say(self, text):
        self.lines.append(str(text))

    def warn(self, text):
        self.warnings.append(str(text))


# With a factory, it leaves the thread's current loop alone.
LOOP, CLEAN_UP = asyncio.Runner(loop_factory=asyncio.new_event_loop), []


@functools.cache
def _warm_sandbox(seconds):
    sandbox = LocalSandbox(seconds)
    CLEAN_UP.append(sandbox.close)
    return sandbox


async def _check_once(environments, tasks):
    """The quiz keeps the contract, as the tests of whole commands show each time."""
    usual = (file := environments.folder / "driver.py").exists() and file.read_text() in (DRIVER, PLAIN_DRIVER)
    return {} if usual else await check_tasks(environments, tasks)


def run(project, out, names=WHOLE_RUN, progress=None, given=None, **options):
    """The stages in this process, without Prefect. To be quick, all such runs share their warm sandbox workers."""

    async def go():
        loaded, folder = load_project(project, trains="evaluate" not in names)
        async with open_host(loaded.with_given(**given or {}), folder, progress) as host:
            host.sandbox = _warm_sandbox(loaded.limits.module_seconds)
            async with open_run(host, names, out, **options) as pending:
                await run_pending(host, pending)

    with mock.patch("trinity.stages.discover.stage.check_tasks", _check_once):
        LOOP.run(go())
    return out


def close_loop():
    while CLEAN_UP:
        LOOP.run(CLEAN_UP.pop()())
    LOOP.close()


def rows(run, text):
    with query.over(run / stage for stage in stages_in(run)) as connection:
        return connection.execute(text).fetchall()
