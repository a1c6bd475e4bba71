import os
import shutil

import pytest

from tests.support.engine import private_engine


@pytest.fixture(scope="session")
def running_engine():
    if not shutil.which("dockerd") or os.geteuid():
        pytest.skip("needs dockerd, and root to start it")
    with private_engine() as engine:
        yield engine


@pytest.fixture
def engine(running_engine, monkeypatch):
    client, variables = running_engine
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return client
