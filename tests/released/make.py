"""Makes the archive of what a release writes. Run it once for each release, with that release's code:

    cd CHECKOUT_OF_THE_RELEASE && PYTHONPATH=. python PATH/TO/make.py ARCHIVE.tar.xz

The replies in it come from the scripted server of that release's tests.
"""

import contextlib
import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from surface import surface

import trinity
from tests.support import teams
from tests.support.projects import TASKS, close_loop, rows, run, write_project
from tests.support.projects import trinity as command
from tests.support.server import ModelServer
from trinity.core.errors import LimitReached

VIEWS = ("calls", "prompts", "episodes", "worlds", "proposals", "gates", "choices", "teamwork")
#: Two tasks of sums share their gates, so a change in how a gate goes through its tasks shows on a resume.
MORE_SUMS = {"id": "more sums", "options": {"kind": "sum", "top": 90}}
TABLES = {"tasks": [*TASKS, MORE_SUMS], "authoring": {"max_tokens": 50, "capabilities": 1, "code": False}}


def answers(folder):
    """What the release reports of a run."""
    queries = [f"SELECT * FROM {view} ORDER BY ALL" for view in VIEWS]
    return {
        "metrics": json.loads(command("metrics", folder, "--json", check=True).stdout),
        "sql": {query: json.loads(command("sql", folder, query, "--json", check=True).stdout) for query in queries},
    }


def make_runs():
    with ModelServer() as server:
        project = write_project(Path("project"), server.url, **TABLES)
        run(project, Path("sealed"))
        command("export", "sealed", "--out", "export", check=True)
        server.requests.clear()
        with trinity.load("export", model={"provider": "openai", "model": "m", "base_url": server.url}) as agent:
            agent.start("sums").act("What is 20 + 22?", {"type": "integer"})
        sent_by_export = [*server.requests]

        # The cap falls after the first gate has been decided, and leaves the sealed test its share.
        [(calls,)] = rows(Path("sealed"), "SELECT count(*) FROM calls WHERE stage <> 'route'")
        server.requests.clear()
        write_project(project, server.url, limits={"max_calls": calls - 4 + 4 * (2 + 2 * 12)}, **TABLES)
        with contextlib.suppress(LimitReached):
            run(project, Path("stopped"))
        assert rows(Path("stopped"), "SELECT kept FROM gates") and not Path("stopped/route").exists()
        write_project(project, server.url, **TABLES)
        return {"url": server.url, "sent by the export": sent_by_export, "sent by the stopped run": server.requests}


def make_teams():
    with ModelServer(teams.pool) as server, teams.word_counts_as_states():
        project = teams.write_team_project(Path("team-project"), server.url)
        run(project, Path("teams"), ["discover", "profile", "coordinator", "conductor"])
        return {"team url": server.url}


if __name__ == "__main__":
    archive, home = Path(sys.argv[1]).resolve(), Path(tempfile.gettempdir(), "trinity-release")
    home.mkdir()
    with contextlib.chdir(home):
        expected = make_runs() | make_teams() | {"surface": surface()}
        expected |= {name: answers(name) for name in ("sealed", "stopped", "teams")}
        Path("expected.json").write_text(json.dumps(expected))
        close_loop()
    with tarfile.open(archive, "w:xz") as packed:
        packed.add(home, ".")
    shutil.rmtree(home)
