"""Faulty worlds are each refused by a named audit, and sound ones pass."""

import asyncio
import contextlib

import pytest

from tests.support.author import DOTS, WORLD
from tests.support.one_stage import Unsandboxed
from tests.support.projects import DRIVER, TASKS
from trinity import Axis
from trinity.adapters.coded import CodedWorld
from trinity.adapters.environment import Environments
from trinity.config.task import Task
from trinity.core.tools import with_tools
from trinity.ledger.records.training import PlayedRoute, RouteStep
from trinity.sandbox.cells import LocalSandbox
from trinity.stages.train.worlds.audits import Auditor, audit_tools
from trinity.stages.train.worlds.evolver import Design

CORRIDOR = """
import random

def reset(settings, seed):
    chance = random.Random(seed)
    at = chance.randrange(100)
    state = {"at": at, "goal": at + chance.choice([-1, 1]) * chance.randint(3, settings["top"] // 5), "left": 9}
    return {"text": tell(state), "action_schema": {"enum": ["up", "down", "stop", "wait"]}, "state": state}

def tell(state):
    return f"Floor {state['at']}. Get out at {state['goal']}."

def step(settings, state, action):
    state["at"] += {"up": 1, "down": -1}.get(action, 0)
    done = action == "stop"
    return {"text": tell(state), "state": state, "done": done, "success": done and state["at"] == state["goal"]}

def routes(settings, seed):
    state = reset(settings, seed)["state"]
    way = ["up" if state["goal"] > state["at"] else "down"] * abs(state["goal"] - state["at"]) + ["stop"]
    return {"solution": way, "wrong": ["stop"], "detour": ["wait", *way]}
"""

LARGEST = """
import random

def reset(settings, seed):
    boxes = random.Random(seed).sample(range(settings["top"]), 6)
    text = "Name the largest: " + ", ".join(f"box {box}" for box in boxes)
    return {"text": text, "action_schema": {"enum": boxes}, "state": max(boxes)}

def step(settings, state, action):
    return {"text": "Over.", "done": True, "success": action == state}

def routes(settings, seed):
    boxes = reset(settings, seed)["action_schema"]["enum"]
    return {"solution": [max(boxes)], "wrong": [min(boxes)]}
"""

JUDGED, ASKED = '"success": action == state', '{b}?"'


def changed(source, old, new):
    assert old in source
    return source.replace(old, new)


FAULTY = {
    "unwinnable": (changed(WORLD, JUDGED, '"success": False'), "solution wins"),
    "too long": (changed(CORRIDOR, "way = [", 'way = ["wait"] * 20 + ['), "solution wins"),
    "always won": (changed(WORLD, JUDGED, '"success": True'), "wrong route loses"),
    "punishes a detour": (changed(CORRIDOR, 'action == "stop"', 'action in ("stop", "wait")'), "detour wins"),
    "offers no detour": (changed(CORRIDOR, '["wait", *way]', "[]"), "detour wins"),
    "passes off its solution as a detour": (changed(CORRIDOR, '["wait", *way]', "way"), "detour wins"),
    "offers no wrong route": (changed(WORLD, ', "wrong": [right + 1]', ""), "routes"),
    "illegal route": (changed(WORLD, "[right + 1]", '["seven"]'), "legal routes"),
    "leaks in its text": (changed(WORLD, ASKED, '{b}? (debug {a + b})"'), "no leak"),
    "leaks after a label": (
        changed(WORLD, ASKED, """{b}? {'so ' * (seed % 5)} key: {a + b} {'on ' * (seed % 7)}" """),
        "no leak",
    ),
    "leaks in its data": (changed(WORLD, '"state": a + b', '"state": a + b, "data": {"x": a + b}'), "no leak"),
    "leaks in its schema": (changed(WORLD, '"integer"', '"integer", "default": a + b'), "no leak"),
    "leaks its whole solution": (
        changed(
            CORRIDOR,
            '{"text": tell(state), "action_schema"',
            '{"text": "Plan: " + ("up " if state["goal"] > at else "down ") * abs(state["goal"] - at) + "stop", '
            '"action_schema"',
        ),
        "no leak",
    ),
    "not replayable": (changed(WORLD, '"Over."', "str(random.random())"), "same seed replays"),
    "reads the clock": ("import time" + changed(WORLD, "Drill:", "{time.time_ns()}"), "same seed replays"),
    "ignores its seed": (changed(WORLD, "Random(seed)", "Random(1)"), "different seeds differ"),
    "won by luck": (changed(WORLD, JUDGED, '"success": action != state + 1'), "random policy rarely wins"),
    "won by a constant": (
        changed(WORLD, "    return chance", "    if seed % 4: return seed % 99, 500 - seed % 99\n    return chance"),
        "constant policy rarely wins",
    ),
    "won by the first choice": (
        changed(LARGEST, '{"enum": boxes}', '{"enum": sorted(boxes, reverse=True)}'),
        "constant policy rarely wins",
    ),
    "ignores its axis": (changed(WORLD, 'settings["top"]', "40"), "one axis at a time"),
    "broken when easier": (changed(WORLD, JUDGED, f'{JUDGED} and settings["top"] > 20'), "easier control"),
    "success without an end": (changed(WORLD, '"done": True', '"done": False'), "valid receipts"),
    "NaN cost": (changed(WORLD, '"done"', '"cost": float("nan"), "done"'), "valid receipts"),
    "negative cost": (changed(WORLD, '"done"', '"cost": -1, "done"'), "valid receipts"),
    "bad schema": (changed(WORLD, '"integer"', '"whole"'), "valid receipts"),
    "bad image": (changed(DOTS, "[image]", "[3]"), "valid receipts"),
    "hanging": (
        changed(WORLD, '    return {"text": "Over."', '    while 1: pass\n    return {"text": ""'),
        "answers in time",
    ),
    "no Python": ("def reset(:", "runs"),
    "no step": (changed(WORLD, "def step", "def move"), "runs"),
    "raises on a blind action": (changed(WORLD, JUDGED, '"success": {state: True, state + 1: False}[action]'), "runs"),
    "exhausts memory": ("hoard = bytearray(2 << 30)" + WORLD, "runs"),
    "reads a file": (f"open({__file__!r})" + WORLD, "runs"),
}


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    """Names the failed audits of a coded world, or with no source those of the driver's own tuned one."""

    async def audit(source, driver, level, published):
        if driver not in drivers:
            (folder := tmp_path_factory.mktemp("audits")).joinpath("driver.py").write_text(driver)
            drivers[driver] = await stack.enter_async_context(contextlib.aclosing(Environments(folder, 10)))
        real = drivers[driver].of(Task(driver="./driver.py", **TASKS[0]))
        axes = [Axis(name="top", levels=[20, 40])] if source else await real.axes()
        world = CodedWorld(source, sandboxes.get(source, Unsandboxed())) if source else real
        design = Design(axes, {axis.name: axis.levels[level] for axis in axes})
        return [
            each.name for each in (await Auditor(world, real, 0, not published).audit(design)).audits if each.problem
        ]

    drivers, stack, hasty, patient = {}, contextlib.AsyncExitStack(), LocalSandbox(1), LocalSandbox(30)
    # Only the faults that the sandbox itself has to catch need the real one.
    sandboxes = {FAULTY[name][0]: patient for name in ("no Python", "exhausts memory", "reads a file", "NaN cost")}
    sandboxes[FAULTY["hanging"][0]] = hasty
    stack.push_async_callback(hasty.close)
    stack.push_async_callback(patient.close)
    with asyncio.Runner() as loop:
        yield lambda source, driver=DRIVER, level=-1, published=False: loop.run(audit(source, driver, level, published))
        loop.run(stack.aclose())


@pytest.mark.parametrize("fault", FAULTY)
def test_a_faulty_coded_world_is_refused_by_a_named_audit(failed, fault):
    source, audit = FAULTY[fault]
    assert audit in failed(source)


@pytest.mark.parametrize("source", [WORLD, CORRIDOR, DOTS, LARGEST], ids=["sums", "corridor", "dots", "largest"])
def test_a_sound_coded_world_passes(failed, source):
    assert failed(source) == []


def test_the_published_audits_do_not_look_for_shortcuts(failed):
    assert failed(FAULTY["leaks in its text"][0], published=True) == []
    assert failed(FAULTY["always won"][0], published=True) == ["wrong route loses"]


def member(text):
    return DRIVER.replace("    def design_contract", f"    def {text}\n\n    def design_contract")


@pytest.mark.parametrize(
    ("driver", "audit"),
    [
        (changed(DRIVER, "action == session.state", "False"), "solution wins"),
        (changed(DRIVER, "action == session.state", "True"), "wrong route loses"),
        (
            changed(DRIVER, "[right]), ", '[right]), Route(kind="detour", actions=[int(right == 0), right]), '),
            "detour wins",
        ),
        (changed(DRIVER, '"Over."', "str(random.SystemRandom().random())"), "same seed replays"),
        (member("fingerprint(self): return str(random.SystemRandom().random())"), "stable fingerprint"),
        (changed(DRIVER, "def creator_audit_plan", "def unused"), "routes"),
        (changed(DRIVER, "actions=[right]", "actions=[-1]"), "legal routes"),
        (changed(DRIVER, "{text}", "{text} {a + b}"), "no leak"),
        (member("materialize(self, world, design): return world"), "one axis at a time"),
        (member("validate_design(self, world, design): return ['no']"), "valid design"),
        (member("inspect(self, world, plays): return ['no']"), "driver's inspection"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_faulty_tuned_world_is_refused_by_a_named_audit(failed, driver, audit):
    assert audit in failed(None, driver, published=audit != "no leak")


def test_a_sound_tuned_world_passes_but_the_easiest_has_no_control(failed):
    assert failed(None) == []
    assert "easier control" in failed(None, level=0)


def test_a_driver_inspects_the_plays_of_a_coded_world(failed):
    driver = member("inspect(self, world, plays): return [] if '+' in plays[0]['steps'][0]['text'] else ['no sum']")
    assert (failed(WORLD, driver), failed(LARGEST, driver)) == ([], ["driver's inspection"])


@pytest.mark.parametrize(("offered", "passes"), [(["look"], True), ([], False), (["look", "teleport"], False)])
def test_a_world_for_a_task_with_tools_offers_some_of_them_and_no_others(offered, passes):
    def schema(names):
        return with_tools({"type": "string"}, [{"name": name} for name in names])

    step = RouteStep(text="", data=None, images=0, action_schema=schema(offered), action="")
    [audit] = audit_tools(schema(["look", "pay"]), [PlayedRoute(kind="solution", instance={}, steps=[step], won=True)])
    assert (audit.problem is None) == passes
