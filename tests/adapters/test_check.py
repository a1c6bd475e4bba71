import asyncio
import contextlib
import os
import subprocess
import sys

import pytest

from tests.support.projects import COUNTDOWN, DRIVER
from trinity.adapters.check import check_tasks
from trinity.adapters.environment import Environments
from trinity.config.task import Task
from trinity.testing import check_driver, check_project

STEP = "    def step(self, session, action):\n"


def check_all(folder, source, tasks):
    async def go():
        async with contextlib.aclosing(Environments(folder, seconds=3)) as environments:
            return await check_tasks(environments, tasks)

    (folder / "driver.py").write_text(source)
    return asyncio.run(go())


def check(folder, source, **settings):
    return check_all(folder, source, [Task(id="t", **{"driver": "./driver.py"} | settings)])["t"]


def in_step(line, source=COUNTDOWN):
    return source.replace(STEP, f"{STEP}        {line}\n")


def member(head, body, source=COUNTDOWN):
    return source.replace("def create_driver", f"    def {head}:\n        {body}\n\ndef create_driver")


def schema(text):
    return COUNTDOWN.replace('{"type": "string", "enum": ["minus 1", "minus 2"]}', text)


UNSEEDED = "import random\n" + COUNTDOWN.replace('"{left} left."', '"{random.random()} left."')
ON_SELF = COUNTDOWN.replace('session.state["left"]', "self.left").replace("left = 3 +", "self.left = left = 30 +")
BROKEN = {
    "unseeded": (UNSEEDED, "in two processes: step 1.observation.text", "from the instance's seed"),
    "raises": (in_step("1 / 0"), "ZeroDivisionError: division by zero (driver.py, line 14)", "Give a Receipt"),
    "hangs": (in_step("import time; time.sleep(60)"), "in step: its process gave no answer within 3 s", "endless loop"),
    "segfault": (
        in_step("import ctypes; print('bye', flush=True); ctypes.string_at(0)"),
        "died, after printing: bye",
        "native",
    ),
    "no receipt": (in_step("return None"), "step must give a Receipt, and gave a NoneType", "Return that type"),
    "nan cost": (COUNTDOWN.replace("cost=1.0", "cost=float('nan')"), "cost: Input should be a finite", "Give a finite"),
    "negative cost": (COUNTDOWN.replace("cost=1.0", "cost=-1"), "cost: Input should be greater", "not a negative"),
    "early success": (COUNTDOWN.replace("success=left == 0", "success=True"), "needs done=True", "ends the episode"),
    "no schema": (schema('{"type": "word"}'), "action_schema is not a JSON Schema", "Use JSON Schema"),
    "no action": (schema('{"enum": []}'), "allows no action", "done=True"),
    "far reference": (schema('{"$ref": "#/$defs/none"}'), "points outside", "$defs"),
    "twin tools": (schema('None, tools=[{"name": "a"}] * 2'), "two have the same name", "give each its own"),
    "odd tools": (schema("None, tools=5"), "failed in reset", "tools cannot be read"),
    "no factory": (COUNTDOWN.replace("def create_driver", "def make"), "must define", "create_driver(options)"),
    "no step": (COUNTDOWN.replace("def step", "def stop"), "must define", "step(self, session, action)"),
    "syntax": ("def (", "SyntaxError", "Fix that line"),
    "import": ("import no_such_package", "No module named 'no_such_package'", "Install that package"),
    "cut image": (
        COUNTDOWN.replace('left."),', 'left.", images=[b"\\xff\\xd8\\xff"]),'),
        "cannot be decoded",
        "whole file",
    ),
    "not json": (COUNTDOWN.replace('left."),', 'left.", data={1j}),'), "Observation: data", "plain dicts"),
    "clock": (
        member("fingerprint(self)", "import time; return str(time.time())"),
        "fingerprint() differs",
        "not the clock",
    ),
    "no cases": (member("load_benchmark(self, world)", "return []"), "has no instance", "at least one"),
    "unstable manifest": (
        member("instance_manifest(self, world, count, seed)", "return [{'seed': count - n} for n in range(count)]"),
        "changes its first instances",
        "cut at count",
    ),
    "shared state": (
        COUNTDOWN.replace("left = 3 +", "self.options.setdefault('n', []).append(1); left = len(self.options['n']) +"),
        "after other episodes",
        "fresh copy",
    ),
    "state on self": (
        ON_SELF.replace("(Driver):", "(Driver):\n    shares_process = True"),
        "while another is open",
        "in the session",
    ),
}


#: These are about how a file loads, or need workers of their own. The others share two workers.
ALONE = ("no factory", "syntax", "import", "state on self", "hangs")
FROM_OPTIONS = """
def create_driver(options):
    exec(compile(options["source"], "driver.py", "exec"), names := {})
    return names["create_driver"](options)
"""


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    tasks = [
        Task(id=name, driver="./driver.py", options={"source": source})
        for name, (source, *_) in BROKEN.items()
        if name not in ALONE
    ]
    return check_all(tmp_path_factory.mktemp("broken"), FROM_OPTIONS, tasks)


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_driver_is_named_with_its_fix(tmp_path, findings, name):
    source, finding, fix = BROKEN[name]
    said = check(tmp_path, source) if name in ALONE else findings[name]
    assert finding in said and fix in said


def test_flaws_that_leave_scores_sound_are_warnings(tmp_path, monkeypatch):
    monkeypatch.setattr("trinity.adapters.check.SLOW_SECONDS", 0)
    source = DRIVER.replace('instance["seed"]', 'instance["seed"] % 4').replace(
        "actions=[right]", "actions=[right + 1]"
    )
    source = in_step("self.options.setdefault('files', []).append(open(__file__))", source)
    source = member("materialize(self, world, design)", "return world", member("close(self, session)", "1 / 0", source))
    source = member("initial_state(self, world, instance)", "return instance['seed'] % 4", source)
    (file := tmp_path / "driver.py").write_text(source)
    with pytest.raises(pytest.fail.Exception) as failed:
        check_driver(file, options={"kind": "sum", "top": 50}, strict=True)
    flaws = [
        "only 4 distinct",
        "failed in close",
        "leaves open files",
        "a call takes",
        "does not win",
        "top changes nothing",
    ]
    assert [flaw for flaw in flaws if flaw not in str(failed.value)] == [], failed.value
    assert "FAIL" not in str(failed.value)


def test_the_pytest_helper_passes_a_sound_project_and_fails_a_broken_one(project):
    check_project(project, strict=True)
    (project / "driver.py").write_text(UNSEEDED)
    with pytest.raises(pytest.fail.Exception, match="plays differently"):
        check_driver(project / "driver.py")


@pytest.mark.parametrize("name", ["./driver.py:Countdown", "shop.env", "shop.env:Countdown", "by-entry-point"])
def test_a_driver_loads_in_each_way_and_may_print_and_import_its_sibling(tmp_path, monkeypatch, name):
    source = "import words\n" + in_step("print(words.NOISE)")
    files = {
        "words.py": "NOISE = 'x' * 200_000",
        "shop/env.py": source,
        "shop-1.dist-info/METADATA": "Name: shop\nVersion: 1\n",
        "shop-1.dist-info/entry_points.txt": "[trinity.drivers]\nby-entry-point = shop.env:create_driver\n",
    }
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text)
    if name == "by-entry-point":
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert check(tmp_path, source, driver=name) is None


@pytest.mark.parametrize("driver", ["builtin.dataset", "builtin.agent"])
def test_a_worker_starts_without_the_libraries_that_are_slow_to_import(driver):
    code = f"import sys, trinity.adapters.worker, trinity.adapters.{driver}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"duckdb", "jinja2", "jsonschema", "numpy", "PIL", "unittest"}.isdisjoint(loaded) and "pydantic" in loaded


def test_a_task_may_say_that_it_does_not_replay(tmp_path):
    assert check(tmp_path, UNSEEDED, replayable=False) is None


def test_an_unknown_driver_lists_the_known_ones(tmp_path):
    assert "use one of minigrid, textarena, reasoning-gym" in check(tmp_path, "", driver="minigird")


def test_a_key_in_a_drivers_error_is_blanked(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "tok-123456789")
    finding = check(tmp_path, in_step("import os; raise OSError('refused ' + os.environ['SHOP_TOKEN'])"))
    assert "refused [SHOP_TOKEN]" in finding
