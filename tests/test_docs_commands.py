"""The commands that the manual shows exist, are complete, and run."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.support.commands import trinity
from tests.support.projects import TASKS, write_project
from tests.support.recordings import call
from tests.support.researcher import Researcher, search_project
from tests.support.server import follower
from tests.support.teams import pool, write_team_project
from trinity.harness.export import write_export
from trinity.harness.recording import LiveTrial, Recorder
from trinity.stages.pipeline.exports import export_of

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]
#: Their commands need a real model, a cluster, a browser or a proxy. Other tests run them.
ELSEWHERE = ("results.md", "dask.md", "prefect.md", "tutorial.md")
VALUES = {"RUN...": "RUN", "QUERY": "FROM gates", "TEAM": "RUN", "QUESTION": "Say zero.", "TASK": "flat-maze"}
VALUES |= {"VERSION...": "EXPORT"}


def sessions():
    """Each block and each table of commands, without what is optional."""
    for page in (each for each in PAGES if each.name not in ELSEWHERE and "examples" not in each.parts):
        parts = re.findall(r"(?ms)^```sh\n.*?^```|(?:^\|[^\n]*\n)+", page.read_text())
        found = [re.findall(r"(?m)^(?:\| `)?trinity ((?!serve|proxy)[^`\n]*)", part) for part in parts]
        for number, lines in enumerate(filter(None, found), 1):
            words = [shlex.split(re.sub(r" \[[-A-Z].*", "", line), comments=True) for line in lines]
            yield pytest.param(page.name, words, id=f"{page.stem}-{number}")


@pytest.mark.parametrize(("page", "commands"), [*sessions()])
def test_the_commands_run_in_the_order_shown(page, commands, reference, server, tmp_path):
    server.policy = {"teams.md": pool, "cost.md": pool, "discover.md": Researcher()}.get(page, follower)
    small = {
        "team": {"instances": 2},
        "coordinator": {"generations": 2, "population": 4},
        "evaluation": {"instances": 2},
    }
    if page == "teams.md":
        write_team_project(tmp_path / "PROJECT", server.url, **small)
    elif page == "cost.md":
        priced = {"provider": "openai", "base_url": server.url, "usd_per_mtok": {"input": 1, "output": 1}}
        models = {"today": priced | {"model": "adder"}, "other": priced | {"model": "parrot"}}
        tables = {"models": models, "roles": {"actor": "today"}, "evaluation": {"instances": 2}}
        write_project(tmp_path / "PROJECT", server.url, tasks=TASKS[:1], **tables)
    else:
        (search_project if page == "discover.md" else write_project)(tmp_path / "PROJECT", server.url)
    here = tmp_path / "PROJECT" if "." in commands[0] else tmp_path
    made = any(each[-2:] == ["--out", "RUN"] for each in commands[: 2 if page == "cost.md" else 1])
    for name in ["OLD", "runs/formula", *["RUN"] * (not made)]:
        shutil.copytree(reference.run, tmp_path / name)
    write_export(export_of(reference.run), tmp_path / "EXPORT")
    for name in ("traffic", "DIR") if page == "production.md" else ():
        Recorder(tmp_path / name).write(call("a", trial=LiveTrial(current="bare", new="v2", share=0.1)))
    variables = {"TRINITY_PROVIDER": "openai", "TRINITY_MODEL": "m", "TRINITY_BASE_URL": server.url}

    for words in commands:
        words = [*words[:-1], "NEW"] if words[0] == "evaluate" else [VALUES.get(word, word) for word in words]
        done = trinity(*words, cwd=here, env=variables)
        assert done.returncode == 0 and done.stdout, (words, done.stderr)
        if words[0] == "init" and words[-1] == "discover":
            # The scripted model knows only its own documents.
            shutil.rmtree(here / words[1])
            search_project(here / words[1], server.url)
            server.policy = Researcher()
        elif words[0] == "init":
            # One episode at a time spares the start of a worker process for each.
            file = here / words[1] / "trinity.toml"
            file.write_text(file.read_text().replace("[limits]", "[limits]\nconcurrency = 1"))
