"""Whole commands under Prefect, as a user runs them."""

import asyncio
import collections
import contextlib
import json
import os
import re
import signal
import subprocess
import threading
import time
from pathlib import Path

import httpx2
import pytest

from tests.support.projects import TASKS, command, rows, trinity, write_project
from tests.support.server import follower
from trinity.flows.server import Server
from trinity.ledger.run import STAGES, stages_in
from trinity.reports.metrics import measure

CONCURRENCY = 4


def processes_marked(mark):
    found = []
    for file in Path("/proc").glob("[0-9]*/environ"):
        try:
            found += [file.parent.name] * (mark.encode() in file.read_bytes())
        except OSError:
            continue
    return found


def signal_at(server, count, arguments, environment, number):
    """Start a command, and signal it while the server's `count`-th distinct request is in flight."""
    reached, signalled = threading.Event(), threading.Event()

    def policy(body):
        if len(set(map(json.dumps, list(server.requests)))) >= count:
            reached.set()
            signalled.wait(60)
        return follower(body)

    server.policy = policy
    with subprocess.Popen(command(*arguments), env=environment, stderr=subprocess.PIPE, text=True) as process:
        arrived = reached.wait(200)
        process.send_signal(number if arrived else signal.SIGKILL)
        next((line for line in process.stderr if line.startswith("Stopping")), None)
        signalled.set()
        said = process.stderr.read()
    server.policy = follower
    assert arrived, said
    return process.returncode, said


def test_a_run_killed_in_every_stage_ends_the_same_and_pays_again_only_for_calls_in_flight(
    reference, server, prefect, tmp_path
):
    project = write_project(tmp_path / "p", server.url, limits={"concurrency": CONCURRENCY})
    arguments = ["run", project, "--out", tmp_path / "run"]
    for stage, count in (("explore", 4), ("analyse", 1), ("train", 12), ("route", 30)):
        earlier = STAGES[: STAGES.index(stage)]
        [(before,)] = rows(reference.run, f"SELECT count(*) FROM calls WHERE stage IN {list(earlier)}")
        signal_at(server, before + count, arguments, prefect, signal.SIGKILL)
        assert stages_in(tmp_path / "run")[-1] == stage
    assert trinity("verify", tmp_path / "run").returncode == 3
    assert trinity(*arguments, env=prefect).returncode == 0

    for file in ("train/training-complete.json", "route/test-results.json"):
        assert (tmp_path / "run" / file).read_text() == (reference.run / file).read_text()
    again = collections.Counter(map(json.dumps, server.requests)) - collections.Counter(
        map(json.dumps, reference.requests)
    )
    unknown = measure([tmp_path / "run"]).model_usage.unknown_calls
    assert 4 <= again.total() <= unknown <= 4 * CONCURRENCY
    assert (
        rows(tmp_path / "run", "SELECT address FROM calls WHERE outcome = 'replied' GROUP BY 1 HAVING count(*) > 1")
        == []
    )


def test_with_its_own_server_a_killed_run_leaves_no_process_and_a_whole_one_prints_no_noise(project, server, tmp_path):
    environment, arguments = os.environ | {"MARK": str(tmp_path)}, ["run", project, "--out", tmp_path / "run"]
    signal_at(server, 30, arguments, environment, signal.SIGKILL)
    deadline = time.monotonic() + 30
    while processes_marked(f"MARK={tmp_path}") and time.monotonic() < deadline:
        time.sleep(0.1)
    assert processes_marked(f"MARK={tmp_path}") == []

    result = trinity(*arguments, env=environment)
    assert result.returncode == 0 and "The trained agent is better" in result.stdout
    assert " calls, $0.0" in result.stderr and not re.search("Error|Traceback|INFO|WARNING", result.stderr)
    assert processes_marked(f"MARK={tmp_path}") == []


def test_sigterm_records_the_calls_in_flight_and_stops_with_one_line(project, server, prefect, tmp_path):
    status, said = signal_at(server, 40, ["run", project, "--out", tmp_path / "run"], prefect, signal.SIGTERM)
    assert (status, "Traceback" in said) == (130, False), said
    assert said.splitlines()[-1] == "Interrupted. Run the same command to go on."
    usage = measure([tmp_path / "run"]).model_usage
    assert (usage.calls, usage.unknown_calls) == (len(server.requests), 0)


def test_a_cap_exits_3_and_a_raised_one_goes_on(server, prefect, tmp_path):
    arguments = ["run", tmp_path / "p", "--out", tmp_path / "run"]
    write_project(tmp_path / "p", server.url, limits={"max_calls": 6})
    result = trinity(*arguments, env=prefect)
    assert (result.returncode, len(server.requests), "Traceback" in result.stderr) == (3, 6, False)
    write_project(tmp_path / "p", server.url, limits={"max_calls": 600})
    assert trinity(*arguments, env=prefect).returncode == 0


def test_each_stage_runs_alone_as_a_flow_with_named_tasks(server, prefect, tmp_path):
    project = write_project(tmp_path / "p", server.url, tasks=[TASKS[0] | {"id": "{odd} [b]name"}, TASKS[2]])
    a, b, c = (tmp_path / name for name in "abc")
    for arguments in (
        ["explore", project, "--out", a],
        ["analyse", project, "--runs", a / "explore/runs.json", "--out", b],
        ["train", project, "--out", b],
        [
            "explore",
            project,
            "--handoff",
            a / "discover/handoff.json",
            "--cohort",
            "unseen",
            "--training-run",
            b,
            "--out",
            c,
        ],
        ["route", project, "--training-run", b, "--out", c],
    ):
        result = trinity(*arguments, env=prefect)
        assert result.returncode == 0, result.stderr
    assert "{odd} [b]name" in result.stdout
    assert rows(c, "SELECT DISTINCT task FROM episodes WHERE stage = 'explore-unseen'") == [("big sums",)]

    api, password = prefect["PREFECT_API_URL"], tuple(prefect["PREFECT_API_AUTH_STRING"].split(":"))
    flows = {flow["name"] for flow in httpx2.post(f"{api}/flows/filter", auth=password).json()}
    assert flows >= {"trinity-explore", "trinity-analyse", "trinity-train", "trinity-route"}
    tasks = httpx2.post(f"{api}/task_runs/filter", auth=password).json()
    assert "explore {odd} [b]name" in {task["name"] for task in tasks}
    assert httpx2.post(f"{api}/flows/filter").status_code == 401


def test_a_prefect_server_that_dies_stops_the_run_clearly_and_loses_no_call(project, server, tmp_path):
    with contextlib.closing(Server()) as own:
        asyncio.run(own.ready())
        server.policy = lambda body: (own.close(), follower(body))[1]
        impatient = os.environ | own.settings | {"PREFECT_CLIENT_MAX_RETRIES": "0"}
        result = trinity("run", project, "--out", tmp_path / "run", env=impatient)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False), result.stderr
    assert "The Prefect server failed" in result.stderr
    assert rows(tmp_path / "run", "SELECT count(*) FROM calls WHERE outcome = 'replied'") == [(len(server.requests),)]


@pytest.mark.parametrize("command_name", ["run", "doctor"])
def test_without_bubblewrap_nothing_is_spent_and_the_fix_is_given(project, server, prefect, tmp_path, command_name):
    out = ["--out", tmp_path / "run"] if command_name == "run" else []
    result = trinity(command_name, project, *out, env=prefect | {"PATH": str(tmp_path)})
    assert (result.returncode, server.requests) == (1, [])
    assert "apt-get install bubblewrap" in result.stdout + result.stderr
