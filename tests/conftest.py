import gc
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from tests.support.projects import close_loop, run, write_project
from tests.support.server import ModelServer
from tests.support.site import Site
from trinity.cli.doctor import try_sandbox
from trinity.config.model import SERVICES
from trinity.core.errors import TrinityError

#: The tests that take longest: those with servers, browsers, containers or a real model, and then whole runs.
LONG = [f"tests/{start}" for start in ("flows/", "reports/", "test_", "sandbox/", "adapters/", "stages/", "agents/")]
#: Folders whose files share expensive session fixtures. Elsewhere only the tests of one file stay together.
SHARING = ("tests/reports/", "tests/sandbox/")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Fail any test that is skipped.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"It was skipped: {report.longrepr[-1]}"
    return report


def pytest_sessionstart():
    # The tests start hundreds of processes, which must not each compile what they import.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    own = {name for service in SERVICES.values() for name in (service.url_variable, *service.key_variables)}
    for name in list(os.environ):
        if name.startswith(("TRINITY_", "PREFECT_", "ANTHROPIC_", "AWS_")) or name in own:
            del os.environ[name]
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    # No test speaks to the machine's own Docker engine.
    os.environ["DOCKER_HOST"] = f"unix://{Path(__file__).with_name('no-engine')}"
    try:
        try_sandbox()
    except TrinityError as error:
        pytest.exit(str(error), returncode=1)


def pytest_collection_modifyitems(items):
    """Keep tests that share fixtures on one worker. Put the long ones first, so that all workers end together."""
    for item in items:
        file = item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(next(filter(file.startswith, SHARING), file)))
    items.sort(key=lambda item: next((n for n, start in enumerate(LONG) if item.nodeid.startswith(start)), len(LONG)))
    # Or else the garbage collector would search the imported libraries again and again.
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_sessionfinish():
    close_loop()


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture
def site():
    with Site() as site:
        yield site


@pytest.fixture
def project(tmp_path, server):
    return write_project(tmp_path / "project", server.url)


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """An uninterrupted run of the usual test project. Tests must not change it."""
    folder = tmp_path_factory.mktemp("reference")
    with ModelServer() as server:
        project = write_project(folder / "project", server.url)
        return SimpleNamespace(project=project, run=run(project, folder / "run"), requests=server.requests)


@pytest.fixture
def finished(reference, tmp_path):
    """A moved copy of the reference run."""
    return shutil.copytree(reference.run, tmp_path / "moved")
