import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

#: Made by make.py, and never made anew.
RELEASES = ["0.1.0"]


@pytest.fixture(params=RELEASES)
def released(request, tmp_path, server):
    """What a release wrote, in `folder`, and what it reported of that. Its projects now name the test's server."""
    shutil.unpack_archive(Path(__file__).with_name(f"{request.param}.tar.xz"), tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_text())
    for project, url in (("project", "url"), ("team-project", "team url")):
        file = tmp_path / project / "trinity.toml"
        file.write_text(file.read_text().replace(expected[url], server.url))
    return SimpleNamespace(folder=tmp_path, expected=expected)
