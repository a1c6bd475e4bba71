import asyncio
import contextlib

import pytest

from tests.support.projects import COUNTDOWN
from trinity.adapters.check import check_tasks
from trinity.adapters.environment import Environments
from trinity.config.project import Task

STEP = "    def step(self, session, action):\n"


def check(tmp_path, source, **settings):
    async def go():
        async with contextlib.aclosing(Environments(tmp_path, seconds=3)) as environments:
            return await check_tasks(environments, [Task(id="t", **{"driver": "./driver.py"} | settings)])

    (tmp_path / "driver.py").write_text(source)
    return asyncio.run(go())["t"]


def in_step(line):
    return COUNTDOWN.replace(STEP, f"{STEP}        {line}\n")


UNSEEDED = "import random\n" + COUNTDOWN.replace('"{left} left."', '"{random.random()} left."')


def test_a_driver_may_print_and_import_its_sibling(tmp_path):
    (tmp_path / "words.py").write_text("NOISE = 'x' * 200_000")
    assert check(tmp_path, "import words\n" + in_step("print(words.NOISE)")) is None


@pytest.mark.parametrize(
    ("source", "finding"),
    [
        (UNSEEDED, "plays differently in two processes: step 1.observation.text"),
        (in_step("1 / 0"), "in step: ZeroDivisionError: division by zero (driver.py, line 14)"),
        (in_step("import time; time.sleep(60)"), "in step: its process gave no answer within 3 s"),
        (in_step("import os; print('bye', flush=True); os._exit(1)"), "its process died, after printing: bye"),
        (in_step("return None"), "step must give a Receipt, and gave a NoneType"),
        (COUNTDOWN.replace("cost=1.0", "cost=float('nan')"), "Receipt: cost: Input should be a finite number"),
        (COUNTDOWN.replace("success=left == 0", "success=True"), "success=True needs done=True"),
        (COUNTDOWN.replace('"type": "string"', '"type": "word"'), "action_schema is not a JSON Schema"),
        (COUNTDOWN.replace("def create_driver", "def make"), "must define create_driver(options)"),
        (COUNTDOWN.replace("def step", "def stop"), "must define step(self, session, action)"),
        ("def (", "SyntaxError"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_broken_driver_is_named(tmp_path, source, finding):
    assert finding in check(tmp_path, source)


def test_a_task_may_say_that_it_does_not_replay(tmp_path):
    assert check(tmp_path, UNSEEDED, replayable=False) is None


def test_an_unknown_driver_lists_the_known_ones(tmp_path):
    assert "use one of minigrid, textarena, reasoning-gym" in check(tmp_path, "", driver="minigird")


def test_a_key_in_a_drivers_error_is_blanked(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "tok-123456789")
    finding = check(tmp_path, in_step("import os; raise OSError('refused ' + os.environ['SHOP_TOKEN'])"))
    assert "refused [SHOP_TOKEN]" in finding
