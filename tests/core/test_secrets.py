"""A key reaches no ledger, report or prompt, whatever its variable is called and whoever repeats it."""

import contextlib

import pytest

from tests.support.projects import DRIVER, rows, run, write_project
from trinity.core.errors import TrinityError
from trinity.reports.metrics import measure
from trinity.reports.page.page import page_of
from trinity.reports.spreadsheet import as_csv

KEY = "sk-4f9a1c7e2b8d5036aa91fe07c3"
STEP = "    def step(self, session, action):\n"
SLIPS = {
    "an exception": "raise RuntimeError(f'401 for the key {key}')",
    "the first part of the key": "raise RuntimeError(f'401 for {key[:20]}...')",
    "its last words": "print(key, flush=True); os._exit(1)",
    "feedback": "return Receipt(observation=Observation(text=key), done=True, feedback=f'401 for {key}')",
}


@pytest.mark.parametrize("slip", SLIPS)
def test_a_driver_that_repeats_the_key_does_not_get_it_stored(server, tmp_path, monkeypatch, slip):
    monkeypatch.setenv("MY_LLM", KEY)
    faulty = f"""        import os
        if os.path.exists("slip") and session.state % 3 == 0:
            key = os.environ["MY_LLM"]
            {SLIPS[slip]}
"""
    tables = {"model": {"api_key_env": "MY_LLM"}, "driver": DRIVER.replace(STEP, STEP + faulty)}
    project = write_project(
        tmp_path / "p", server.url, training={"iterations": 0}, evaluation={"instances": 3}, **tables
    )
    folder = run(project, tmp_path / "run", ["discover"])
    (project / "slip").touch()
    with contextlib.suppress(TrinityError):
        run(project, folder)
    stored = rows(folder, "SELECT payload FROM events UNION ALL SELECT data::VARCHAR FROM artifacts")
    shown = f"{stored} {as_csv(measure([folder]))} {page_of([folder])} {server.requests}"
    assert KEY[:12] not in shown and "[MY_LLM]" in shown
