"""Runs on workers in network namespaces of their own. test_dask.py runs this file, in a new namespace."""

import contextlib
import json
import os
import re
import signal
import subprocess
import threading

import pytest

from tests.support.cluster import Cluster, bring_up_own_network
from tests.support.commands import real_command, trinity
from tests.support.holding import HeldModel, tally
from tests.support.processes import marked, wait_until
from tests.support.projects import DRIVER, RESULTS, TASKS, rows, write_project
from tests.support.server import follower, last_text, schema_of
from trinity.reports.metrics import measure

STEP = "    def step(self, session, action):\n"
#: Notes where each step is taken, and needs a data file of the project's.
TELLING = DRIVER.replace(
    STEP,
    STEP + "        import os\n        with open(open('data/where').read(), 'a') as log:\n"
    "            print(os.environ.get('WORKER', 'host'), os.getcwd(), file=log)\n",
)


@pytest.fixture(scope="session", autouse=True)
def network():
    bring_up_own_network()


@pytest.fixture
def cluster(tmp_path):
    with contextlib.closing(Cluster(tmp_path / "cluster", os.environ | {"MARK": str(tmp_path)})) as cluster:
        yield cluster


def on(cluster, folder, server, driver=TELLING, **tables):
    tables |= {"dask": {"scheduler": cluster.address}} if cluster else {}
    project = write_project(folder / "p", server.url, driver=driver, **tables)
    (project / "data").mkdir(exist_ok=True)
    (project / "data/where").write_text(str(folder / "steps"))
    return project


def adder(body):
    """The model m is always right, and any other is wrong where the first number is 7."""
    if "answer" not in schema_of(body)["properties"]:
        return follower(body)
    first, second = map(int, re.search(r"(\d+) \+ (\d+)", last_text(body)).groups())
    return json.dumps({"answer": 0 if first == 7 and body["model"] != "m" else first + second})


def assert_a_pool_and_a_comparison_match_local_ones(cluster, server, folder):
    def model(name, price):
        prices = {"input": price, "output": price}
        return {"provider": "openai", "model": name, "base_url": server.url, "usd_per_mtok": prices}

    server.policy, found = adder, []
    tables = {"tasks": [TASKS[0] | {"split": {"practice": 8, "gate": 12, "test": 12}}], "roles": {"actor": "big"}}
    tables |= {"models": {"big": model("m", 10), "small": model("s", 1)}, "training": {"goal": "cost", "margin": 0.5}}
    for place in ("local", "dask"):
        (home := folder / place).mkdir()
        project = on(cluster if place == "dask" else None, home, server, **tables)
        for arguments in (["run", project], ["compare", f"big={project}", "small"]):
            result = trinity(*arguments, "--out", home / arguments[0])
            assert result.returncode == 0, result.stderr
            assert ("worker-2" in (home / "steps").read_text()) == (place == "dask")
            (home / "steps").unlink()
        [cost], [comparison] = (measure([home / name]).runs for name in ("run", "compare"))
        assert cost.overall.cost_ratio < 0.5
        played = "SELECT address, outcome FROM episodes ORDER BY ALL"
        found.append([cost.overall, comparison.versions[1].gain, *(rows(home / n, played) for n in ("run", "compare"))])
    assert found[0] == found[1]


def test_the_results_are_one_machines_under_one_cap_whatever_is_killed_or_cut(reference, cluster, server, tmp_path):
    homes, out, model = [cluster.add_worker(), cluster.add_worker()], tmp_path / "run", HeldModel(server)
    arguments = ["run", tmp_path / "p", "--out", out]
    cluster.wait_for_workers()

    def copies():
        return [each for home in homes for each in home.glob("trinity-worker-*")]

    def after(count, harm):
        """Do the harm while the model answers, once `count` more calls have come."""
        limit = len(server.requests) + count
        server.policy = lambda body: (len(server.requests) >= limit and harm(), follower(body))[1]

    # A worker whose driver differs stops the run, and scores nothing.
    differing = "    def fingerprint(self):\n        import os\n        return os.environ.get('WORKER', '')\n\n"
    project = on(cluster, tmp_path, server, DRIVER.replace(STEP, differing + STEP))
    result = trinity("explore", project, "--out", tmp_path / "differs")
    assert (result.returncode, server.requests) == (1, []) and "another fingerprint" in result.stderr
    assert rows(tmp_path / "differs", "SELECT * FROM episodes") == []

    on(cluster, tmp_path, server, limits={"max_calls": 6})
    assert (trinity(*arguments).returncode, len(server.requests)) == (3, 6)

    # A killed host leaves neither its Prefect server nor anything on the workers.
    on(cluster, tmp_path, server)
    model.hold(when=(out / "train").exists)
    with subprocess.Popen(real_command(*arguments), env=os.environ | {"MARK": str(tmp_path)}) as host:
        try:
            model.wait_for_a_call()
        finally:
            host.kill()
    model.release()
    wait_until(lambda: not copies())
    own = {each.pid for each in (cluster.scheduler, *cluster.workers)}
    wait_until(lambda: set(marked(tmp_path, "")) == own)
    places = dict(line.split() for line in (tmp_path / "steps").read_text().splitlines())
    assert all(places[home.name].startswith(str(home)) for home in homes)

    # A killed worker loses nothing: the stage ends, and only the host's kill has left calls unrecorded.
    def unrecorded():
        return len(server.requests) - rows(out, "SELECT count(*) FROM calls WHERE outcome = 'replied'")[0][0]

    lost = unrecorded()
    after(4, cluster.workers[0].kill)
    assert trinity("train", *arguments[1:]).returncode == 0
    assert (cluster.workers[0].wait(60), unrecorded()) == (-signal.SIGKILL, lost)
    wait_until(lambda: not [*homes[1].glob("trinity-worker-*")])
    wait_until(lambda: set(marked(tmp_path, "python")) == {cluster.scheduler.pid, cluster.workers[1].pid})

    # The only worker's link is cut in the sealed test, while it waits for a reply. A new worker finishes the run.
    once = threading.Lock()
    after(10, lambda: once.acquire(blocking=False) and (cluster.cut_link(1), cluster.add_worker()))
    assert (trinity(*arguments).returncode, unrecorded()) == (0, lost)
    assert "worker-2" in (tmp_path / "steps").read_text()
    assert all((out / file).read_text() == (reference.run / file).read_text() for file in RESULTS)
    assert (tally(server.requests) - tally(reference.requests)).total() == lost
    wait_until(lambda: not [*homes[1].glob("trinity-worker-*")])

    assert_a_pool_and_a_comparison_match_local_ones(cluster, server, tmp_path)

    # A run whose scheduler dies goes on without one.
    arguments = ["explore", project, "--out", tmp_path / "alone"]
    after(3, cluster.scheduler.kill)
    result = trinity(*arguments)
    assert result.returncode == 1 and "was lost" in result.stderr, result.stderr
    on(None, tmp_path, server)
    assert trinity(*arguments).returncode == 0
    assert (tmp_path / "alone/explore/runs.json").read_text() == (reference.run / "explore/runs.json").read_text()
