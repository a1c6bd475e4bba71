"""`trinity run` as a user runs it, with the Prefect server that it starts for itself."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

from tests.support.commands import real_command
from tests.support.holding import HeldModel, assert_every_call_is_recorded, tally
from tests.support.processes import marked
from tests.support.projects import RESULTS
from tests.support.server import ModelServer
from trinity.core.errors import TrinityError
from trinity.flows.server import PrefectServer


def private_server(mark):
    """The process id and the API's address of the server that the marked command started."""
    [pid] = [each for each in marked(mark, "") if b"server_process" in Path(f"/proc/{each}/cmdline").read_bytes()]
    return pid, re.search("PREFECT_API_URL=([^\0]+)", Path(f"/proc/{pid}/environ").read_text())[1]


def test_a_run_stops_clearly_if_its_server_dies_and_then_completes_quietly_behind_a_proxy(
    reference, project, server, tmp_path
):
    out, model = tmp_path / "run", HeldModel(server)
    arguments = real_command("run", project, "--out", out)
    variables = {name: value for name, value in os.environ.items() if name.lower() != "no_proxy"}
    variables["MARK"] = str(tmp_path)

    model.hold()
    impatient = variables | {"PREFECT_CLIENT_MAX_RETRIES": "0"}
    with subprocess.Popen(arguments, env=impatient, stderr=subprocess.PIPE, text=True) as process:
        try:
            model.wait_for_a_call()
            pid, api = private_server(tmp_path)
            assert httpx2.post(f"{api}/flows/filter").status_code == 401
            os.kill(pid, signal.SIGKILL)
        finally:
            model.release()
        said = process.stderr.read()
    assert (process.returncode, "Traceback" in said) == (1, False) and "The Prefect server failed" in said, said
    assert_every_call_is_recorded(out, server)

    with ModelServer() as proxy:
        connections, answer = [], proxy.finish_request
        proxy.finish_request = lambda *connection: (connections.append(1), answer(*connection))
        names = [name for kind in ("http", "https", "all") for name in (f"{kind}_proxy", f"{kind.upper()}_PROXY")]
        variables |= dict.fromkeys(names, proxy.url.removesuffix("/v1"))
        done = subprocess.run(arguments, env=variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "The trained agent is better" in done.stdout, done.stderr
    assert " calls, $0.0" in done.stderr and not re.search("Error|Traceback|INFO|WARNING", done.stderr)
    assert marked(tmp_path, "") == []
    # The proxy got the model's traffic, and none of Prefect's.
    assert len(connections) == len(proxy.requests) > 0
    assert tally(server.requests + proxy.requests) == tally(reference.requests)
    assert all((out / file).read_text() == (reference.run / file).read_text() for file in RESULTS)


def test_a_server_that_does_not_start_is_reported_with_its_last_words(monkeypatch, tmp_path):
    (python := tmp_path / "python").write_text("#!/bin/sh\necho No module named prefect >&2\n")
    python.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(python))
    with contextlib.closing(PrefectServer()) as server, pytest.raises(TrinityError, match="not start: No module named"):
        asyncio.run(server.ready())
