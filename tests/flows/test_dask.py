"""Runs on a real Dask scheduler."""

import asyncio
import shutil
import subprocess
import sys
import zipfile
from io import BytesIO
from pathlib import Path

import pytest
from distributed import LocalCluster

from tests.support.projects import write_project
from trinity.config.loading import load_project
from trinity.core.errors import BadInput
from trinity.core.progress import Progress
from trinity.flows.dask import dask_cluster
from trinity.runtime import remote as project_archive


def test_a_cluster_across_network_namespaces_gives_one_machines_results(tmp_path):
    """As root of a new user namespace, any user may make links, and the machine's own network is out of reach."""
    file = Path(__file__).with_name("across_namespaces.py")
    inner = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "inner", file]
    ended = subprocess.run(["unshare", "--map-root-user", "--net", *inner], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr


def test_calls_that_an_agent_makes_at_once_each_get_their_own_reply(monkeypatch):
    class Agent:
        def __init__(self, job):
            pass

        async def run(self, job, ask):
            return await asyncio.gather(ask({"call": "first"}), ask({"call": "second"}))

        async def aclose(self):
            pass

    async def play(address):
        both_in_flight = asyncio.Barrier(2)

        async def answer(question):
            await both_in_flight.wait()
            return question["call"].upper()

        job = project_archive.Job(release="", driver_seconds=1, module_seconds=1, key_variables=())
        async with dask_cluster(address, Progress()) as cluster, asyncio.timeout(60):
            return await cluster.run(job, answer)

    # The worker is a thread of this process, so it sees the patch.
    monkeypatch.setattr("trinity.flows.dask_worker.RemoteWorker", Agent)
    loopback = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **loopback) as local:
        assert asyncio.run(play(local.scheduler_address)) == ["FIRST", "SECOND"]


def test_workers_get_the_projects_files_without_hidden_ones_runs_or_mailboxes(reference, tmp_path, monkeypatch):
    for name in ("driver.py", "data/a.csv", ".env", ".git/config", "venv/pyvenv.cfg", "mailbox/a.request.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("12345")
    shutil.copytree(reference.run, tmp_path / "runs/first")
    assert sorted(zipfile.ZipFile(BytesIO(project_archive.pack(tmp_path, [tmp_path / "mailbox"]))).namelist()) == [
        "data/a.csv",
        "driver.py",
    ]
    monkeypatch.setattr(project_archive, "MAX_BYTES", 9)
    with pytest.raises(BadInput, match="too large to send"):
        project_archive.pack(tmp_path, [])


@pytest.mark.parametrize("address", ["", "local", "http://a:1", "tcp://user:word@a:1"])
def test_a_scheduler_that_is_no_address_is_refused(tmp_path, address):
    with pytest.raises(BadInput, match=r"dask\.scheduler.*must be an address"):
        load_project(write_project(tmp_path / "p", "http://127.0.0.1:1/v1", dask={"scheduler": address}))
