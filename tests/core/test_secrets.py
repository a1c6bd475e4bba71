"""A key reaches no ledger, report or prompt, whatever its variable is called and whoever repeats it."""

import asyncio
import contextlib
import json
import os

import pytest

from tests.support.projects import DRIVER, TASKS, rows, run, write_project
from trinity.adapters.environment import Environments
from trinity.config.task import Task
from trinity.core.errors import TechnicalFailure
from trinity.core.secrets import protect_keys, without_keys
from trinity.reports.metrics import measure
from trinity.reports.page import page_of
from trinity.reports.spreadsheet import as_csv

KEY = "sk-4f9a1c7e2b8d5036aa91fe07c3"
STEP = "    def step(self, session, action):\n"
SLIPS = {
    "an exception": "raise RuntimeError(f'401 for the key {key}')",
    "the first part of the key": "raise RuntimeError(f'401 for {key[:20]}...')",
    "its last words": "print(key, flush=True); os._exit(1)",
    "feedback": "return Receipt(observation=Observation(text=key), done=True, feedback=f'401 for {key}')",
}


def slipping(line):
    return DRIVER.replace(STEP, f'{STEP}        import os; key = os.environ["MY_LLM"]\n        {line}\n')


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("MY_LLM", KEY)


@pytest.mark.parametrize("slip", SLIPS)
def test_the_key_is_taken_out_of_whatever_a_driver_says(tmp_path, slip):
    async def step():
        async with contextlib.aclosing(Environments(tmp_path, 60)) as environments:
            task = Task(driver="./driver.py", **TASKS[0])
            async with environments.of(task).session(task.options, {"seed": 0}) as session:
                return await session.step(0)

    (tmp_path / "driver.py").write_text(slipping(SLIPS[slip]))
    protect_keys(["MY_LLM"])
    try:
        said = str(asyncio.run(step()))
    except TechnicalFailure as failure:
        said = str(failure)
    assert KEY[:12] not in said and "[MY_LLM]" in said


def test_a_key_that_a_driver_repeats_is_not_stored_or_shown(server, tmp_path):
    driver = slipping(f"if session.state % 3 == 0: {SLIPS['feedback']}")
    tables = {"model": {"api_key_env": "MY_LLM"}, "evaluation": {"instances": 3}}
    folder = run(write_project(tmp_path / "p", server.url, driver=driver, tasks=TASKS[:1], **tables), tmp_path / "run")
    stored = rows(folder, "SELECT payload FROM events UNION ALL SELECT data::VARCHAR FROM artifacts")
    shown = f"{stored} {as_csv(measure([folder]))} {page_of([folder])} {server.requests}"
    assert KEY[:12] not in shown and "[MY_LLM]" in shown


def test_each_run_reads_the_keys_and_credentials_afresh(monkeypatch):
    for number in "12":
        monkeypatch.setenv("MY_LLM", f'key-"{number}"-quoted')
        monkeypatch.setenv("SHOP_TOKEN", f"tok-{number * 16}")
        protect_keys(["MY_LLM"])
        text = json.dumps([os.environ["MY_LLM"], os.environ["SHOP_TOKEN"], "short"])
        assert json.loads(without_keys(text.encode())) == ["[MY_LLM]", "[SHOP_TOKEN]", "short"]
