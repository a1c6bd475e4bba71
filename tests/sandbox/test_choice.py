"""Which sandbox is used, and what is particular to Docker."""

import os
import subprocess
import sys
from importlib.metadata import version

import pytest
from docker.errors import DockerException

from tests.support.cells import in_cells
from tests.support.processes import marked, wait_until
from tests.support.projects import TASKS, rows, trinity, write_project
from trinity.core.errors import TrinityError
from trinity.sandbox.docker import recipe

LOOPING = "from tests.support.cells import in_cells; in_cells('while True: pass', seconds=600)"


def without_bubblewrap(tmp_path):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    return f"{tmp_path}{os.pathsep}{os.environ['PATH']}"


def test_with_no_sandbox_both_reasons_and_the_fix_are_given(monkeypatch, tmp_path):
    for path, problem in (
        (without_bubblewrap(tmp_path), "Permission denied"),
        (str(tmp_path / "none"), "not installed"),
    ):
        monkeypatch.setenv("PATH", path)
        with pytest.raises(
            TrinityError, match=rf"(?s){problem}.*docker cannot start.*install bubblewrap.*user namespaces"
        ):
            in_cells("return 1, 0")


def test_where_bubblewrap_is_denied_a_run_trains_in_docker_and_leaves_no_container(engine, server, tmp_path):
    project = write_project(
        tmp_path / "p",
        server.url,
        tasks=TASKS[:1],
        limits={"concurrency": 2},
    )
    done = trinity("run", project, "--out", tmp_path / "run", env={"PATH": without_bubblewrap(tmp_path)})
    assert done.returncode == 0, done.stderr
    assert rows(tmp_path / "run", "SELECT modules FROM choices") == [("calculator",)]
    assert engine.containers.list(all=True) == []


@pytest.mark.parametrize("relay_too", [False, True], ids=["the host", "the host and its relay"])
def test_no_container_outlives_a_kill_in_mid_loop(engine, tmp_path, relay_too):
    variables = os.environ | {"TRINITY_SANDBOX": "docker", "MARK": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", LOOPING], env=variables) as host:
        wait_until(
            lambda: any(
                "R" in row[1]
                for each in engine.containers.list()
                for row in each.top(ps_args="-o pid,stat")["Processes"][1:]
            )
        )
        for process in marked(tmp_path, "python") if relay_too else [host.pid]:
            os.kill(process, 9)
    wait_until(lambda: not engine.api.containers(all=True))


def test_no_package_that_a_model_named_is_installed_in_the_image():
    with pytest.raises(DockerException, match=r"set TRINITY_SANDBOX_IMAGE to an image that has gymnasium$"):
        recipe(["numpy", "gymnasium"])


def test_the_image_has_the_hosts_own_releases():
    assert f"numpy=={version('numpy')} " in recipe([]) and "reasoning_gym==" in recipe(["reasoning_gym"]).replace(
        "-", "_"
    )
