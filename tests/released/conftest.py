import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

#: Made by make.py, and never made anew.
RELEASES = ["0.1.0", "0.2.0"]


def unpack(release, folder, server):
    """What a release wrote, in `folder`, and what it reported of that. Its projects now name the test's server."""
    shutil.unpack_archive(Path(__file__).with_name(f"{release}.tar.xz"), folder, filter="data")
    for file in folder.glob("*/trinity.toml"):
        file.write_text(re.sub(r"http://127\.0\.0\.1:\d+[^\"]*", server.url, file.read_text()))
    return SimpleNamespace(release=release, folder=folder, expected=json.loads((folder / "expected.json").read_text()))


@pytest.fixture(params=RELEASES)
def released(request, tmp_path, server):
    return unpack(request.param, tmp_path, server)


@pytest.fixture(params=RELEASES[1:])
def searched(request, tmp_path, server):
    """As `released`, for the releases that have the `search` protocol and `trinity.optimize`."""
    return unpack(request.param, tmp_path, server)
