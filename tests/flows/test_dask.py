"""Runs on a real Dask scheduler with two worker processes."""

import collections
import contextlib
import json
import os
import shutil
import signal
import subprocess
import threading
import zipfile
from io import BytesIO

import pytest

from tests.support.cluster import Cluster
from tests.support.processes import marked, wait_until
from tests.support.projects import DRIVER, RESULTS, command, rows, trinity, write_project
from tests.support.server import follower
from trinity.config.loading import load_project
from trinity.core.errors import BadInput
from trinity.runtime import remote as project_archive

STEP = "    def step(self, session, action):\n"
#: Notes where each step is taken, and needs a data file of the project's.
TELLING = DRIVER.replace(
    STEP,
    STEP + "        import os\n        with open(open('data/where').read(), 'a') as log:\n"
    "            print(os.environ.get('WORKER', 'host'), os.getcwd(), file=log)\n",
)


@pytest.fixture
def cluster(tmp_path):
    with contextlib.closing(Cluster(tmp_path / "cluster", os.environ | {"MARK": str(tmp_path)})) as cluster:
        yield cluster


def on(cluster, folder, server, driver=TELLING, **tables):
    project = write_project(folder / "p", server.url, driver=driver, dask={"scheduler": cluster.address}, **tables)
    (project / "data").mkdir(exist_ok=True)
    (project / "data/where").write_text(str(folder / "steps"))
    return project


def test_the_results_equal_one_machines_and_a_killed_worker_loses_nothing(
    reference, cluster, server, prefect, tmp_path
):
    homes = [cluster.add_worker(), cluster.add_worker()]
    cluster.wait_for_workers()

    def policy(body):
        if len(server.requests) >= 0.7 * len(reference.requests):
            cluster.workers[0].kill()
        return follower(body)

    server.policy = policy
    result = trinity("run", on(cluster, tmp_path, server), "--out", tmp_path / "run", env=prefect)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert cluster.workers[0].poll() == -signal.SIGKILL

    for file in RESULTS:
        assert (tmp_path / "run" / file).read_text() == (reference.run / file).read_text()
    sent, needed = (collections.Counter(map(json.dumps, each.requests)) for each in (server, reference))
    assert sent == needed
    places = dict(line.split() for line in (tmp_path / "steps").read_text().splitlines())
    assert all(places[home.name].startswith(str(home)) for home in homes)
    wait_until(lambda: not [*homes[1].glob("trinity-worker-*")])
    wait_until(lambda: set(marked(tmp_path, "python")) == {cluster.scheduler.pid, cluster.workers[1].pid})


def test_one_cap_holds_all_workers_and_a_killed_host_or_scheduler_leaves_the_run_resumable(
    reference, cluster, server, prefect, tmp_path
):
    homes, arguments = [cluster.add_worker(), cluster.add_worker()], ["run", tmp_path / "p", "--out", tmp_path / "run"]
    on(cluster, tmp_path, server, limits={"max_calls": 6})
    assert (trinity(*arguments, env=prefect).returncode, len(server.requests)) == (3, 6)

    def killing(victim):
        reached, limit = threading.Event(), len(server.requests) + 20

        def policy(body):
            if len(server.requests) >= limit:
                reached.set()
            return follower(body)

        server.policy = policy
        with subprocess.Popen(command(*arguments), env=prefect, stderr=subprocess.PIPE, text=True) as host:
            assert reached.wait(200)
            (victim or host).kill()
            return host.communicate(timeout=200)[1], host.returncode

    on(cluster, tmp_path, server)
    killing(None)
    wait_until(lambda: not [each for home in homes for each in home.glob("trinity-worker-*")])
    said, status = killing(cluster.scheduler)
    assert (status, "Traceback" in said) == (1, False) and "was lost" in said, said

    write_project(tmp_path / "p", server.url, driver=TELLING)
    assert trinity(*arguments, env=prefect).returncode == 0
    assert all((tmp_path / "run" / file).read_text() == (reference.run / file).read_text() for file in RESULTS)


def test_a_worker_whose_driver_differs_stops_the_run_and_scores_nothing(cluster, server, prefect, tmp_path):
    cluster.add_worker()
    differing = "    def fingerprint(self):\n        import os\n        return os.environ.get('WORKER', '')\n\n"
    project = on(cluster, tmp_path, server, DRIVER.replace(STEP, differing + STEP))
    result = trinity("explore", project, "--out", tmp_path / "run", env=prefect)
    assert (result.returncode, server.requests) == (1, []) and "another fingerprint" in result.stderr
    assert rows(tmp_path / "run", "SELECT * FROM episodes") == []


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
