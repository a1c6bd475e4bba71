"""Pause, Resume and Delete, against a real Prefect server. The tests share it."""

import asyncio
import collections
import contextlib
import json
import os
import sqlite3
import subprocess
import threading
import uuid
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import anyio
import pytest

from tests.support.browser import CHROMIUM, browser_page
from tests.support.processes import marked, wait_until
from tests.support.projects import RESULTS, command, run
from tests.support.server import follower
from tests.support.serving import PATIENCE, api_of, ending, launch_by_api, serving
from trinity.reports.metrics import measure

#: The reference run is training by then.
HELD_FROM = 40


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pausing")
    with serving(folder, "--port", "0") as served, api_of(served.url) as api:
        yield SimpleNamespace(folder=folder, url=served.url, api=api, idle=set(marked(folder, "")))


@pytest.fixture
def held(ui, server, project, tmp_path, reference):
    """A project whose model keeps its replies back, once training is under way, until the run has begun to stop."""
    reached, released, log = threading.Event(), threading.Event(), ui.folder / "serve.log"
    stops, out = log.read_text().count("Stopping once"), tmp_path / "run"

    def policy(body):
        if len(server.requests) >= HELD_FROM:
            reached.set()
            released.wait(200)
        return follower(body)

    def launch():
        launched = launch_by_api(ui.api, "run", project=str(project), out=str(out))
        assert reached.wait(200)
        return launched

    def stopping():
        wait_until(lambda: log.read_text().count("Stopping once") > stops)

    def let_it_stop():
        """Answer the calls in flight. The process must record them, make no other, and end."""
        sent = len(server.requests)
        released.set()
        wait_until(lambda: set(marked(ui.folder, "")) <= ui.idle)
        usage = measure([out]).model_usage
        assert (len(server.requests), usage.calls, usage.unknown_calls) == (sent, sent, 0)

    def assert_paid_once():
        assert all((out / file).read_text() == (reference.run / file).read_text() for file in RESULTS)
        sent, needed = (collections.Counter(map(json.dumps, each.requests)) for each in (server, reference))
        assert sent == needed

    server.policy = policy
    yield SimpleNamespace(**locals())
    released.set()


def state_of(api, launched):
    return api.get(f"/flow_runs/{launched}").json()["state"]


def running(api):
    found = api.post("/flow_runs/filter", json={"flow_runs": {"state": {"type": {"any_": ["RUNNING"]}}}}).json()
    return {each["name"]: each["id"] for each in found}


def pause(api, launched, name="Suspended"):
    timeout = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
    details = {"pause_timeout": timeout, "pause_reschedule": name == "Suspended"}
    state = {"type": "PAUSED", "name": name, "state_details": details}
    api.post(f"/flow_runs/{launched}/set_state", json={"state": state, "force": True}).raise_for_status()


def choose(page, url, launched, item, button):
    page.goto(f"{url}/v2/runs/flow-run/{launched}")
    page.get_by_role("button", name="Open menu").first.click()
    page.get_by_role("menuitem", name=item).click()
    with page.expect_response(lambda response: response.url.endswith(("/set_state", "/resume"))):
        page.get_by_role("button", name=button).click()
    page.goto("about:blank")


@pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")
def test_pause_in_the_ui_stops_the_calls_and_resume_completes_the_launch(ui, held):
    with browser_page() as page:
        page.set_default_timeout(PATIENCE)
        choose(page, ui.url, launched := held.launch(), "Pause", "Pause Flow Run")
        held.stopping()
        held.let_it_stop()
        state = state_of(ui.api, launched)
        assert (state["name"], state["state_details"]["pause_timeout"], running(ui.api)) == ("Suspended", None, {})
        choose(page, ui.url, launched, "Resume", "Resume")
    assert ending(ui.api, launched)["type"] == "COMPLETED"
    held.assert_paid_once()
    assert "Traceback" not in held.log.read_text()


@pytest.mark.parametrize("name", ["Suspended", "Paused"])
def test_a_launch_that_is_resumed_before_it_has_stopped_goes_on(ui, held, name):
    pause(ui.api, launched := held.launch(), name)
    held.stopping()
    wait_until(lambda: state_of(ui.api, launched)["message"])
    assert ui.api.post(f"/flow_runs/{launched}/resume").json()["status"] == "ACCEPT"
    held.released.set()
    assert ending(ui.api, launched)["type"] == "COMPLETED"
    held.assert_paid_once()


@pytest.mark.parametrize("what", ["launch", "stage"])
def test_deleting_a_launch_or_its_running_stage_stops_it(ui, held, project, what):
    launched = held.launch()
    doomed = launched if what == "launch" else running(ui.api)["train"]
    # A running launch writes to the database all the time, and Delete has to wait for that.
    database = sqlite3.connect(ui.folder / ".trinity-serve/prefect.db", timeout=60, check_same_thread=False)
    with contextlib.closing(database):
        database.execute("BEGIN IMMEDIATE")
        (writing := threading.Timer(1, database.commit)).start()
        deleted = ui.api.delete(f"/flow_runs/{doomed}")
        writing.join()
    deleted.raise_for_status()
    held.stopping()
    held.let_it_stop()
    assert running(ui.api) == {} and "Traceback" not in held.log.read_text()
    run(project, held.out)
    held.assert_paid_once()


@pytest.mark.parametrize("how", ["delete", "pause"])
def test_a_command_that_shows_in_the_ui_is_stopped_from_there(ui, held, project, tmp_path, how):
    theirs = {"PREFECT_API_URL": f"{ui.url}/api", "PREFECT_HOME": str(tmp_path), "MARK": str(ui.folder)}
    arguments = command("run", project, "--out", held.out)
    with subprocess.Popen(arguments, env=os.environ | theirs, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert held.reached.wait(200)
            flow = running(ui.api)["run"]
            ui.api.delete(f"/flow_runs/{flow}") if how == "delete" else pause(ui.api, flow)
            assert any(line.startswith("Stopping once") for line in process.stderr)
            held.let_it_stop()
            said = process.stderr.read()
            process.wait(60)
        finally:
            process.kill()
    assert (process.returncode, said.splitlines()[-1]) == (130, "Interrupted. Run the same command to go on."), said
    assert running(ui.api) == {} and (how == "delete" or state_of(ui.api, flow)["type"] == "CANCELLED")


def test_a_cancelled_launch_is_not_killed_when_prefects_patience_ends():
    from prefect.runner._process_manager import ProcessHandle, ProcessManager

    import trinity.flows.deployments  # noqa: F401

    async def cancel():
        """The process stands for a launch that records a slow call after SIGTERM."""
        script = "trap 'sleep 0.2; exit 7' TERM; echo ready; while :; do sleep 0.05; done"
        async with await anyio.open_process(["sh", "-c", script]) as process, ProcessManager() as manager:
            await process.stdout.receive()
            await manager.add(launched := uuid.uuid4(), ProcessHandle(process))
            await manager.kill(launched, grace_seconds=0)
            return await process.wait()

    assert asyncio.run(cancel()) == 7
