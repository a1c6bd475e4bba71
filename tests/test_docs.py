"""Every code block of the manual works, and what the manual names exists."""

import re
import shlex
import shutil
import sys
import tomllib

import pytest
import typer

from scripts.reference import commands_of
from tests.support.manual import ROOT, TRINITY, Reader, blocks_of, cashier
from tests.support.projects import TASKS, write_project
from tests.support.recordings import call, feedback
from tests.support.researcher import Researcher, search_project
from tests.support.server import ModelServer
from trinity.cli.app import app
from trinity.config.loading import load_project
from trinity.harness.recording import Recorder
from trinity.harness.starters import starters
from trinity.testing import check_project

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", *ROOT.glob("examples/*/README.md"), *ROOT.glob("benchmarks/*/README.md")]
#: The commands in results.md are benchmarks, which take hours.
GUIDES = [page for page in MANUAL if blocks_of(page) and page.name not in ("tutorial.md", "results.md")]


def installed_clone(folder, server):
    """A clone whose environment is this one. Its quickstart project exists already, and is a small one."""
    shutil.copytree(ROOT / "scripts", folder / "scripts")
    (folder / "examples").symlink_to(ROOT / "examples")
    (programs := folder / ".venv/bin").mkdir(parents=True)
    for name in ("pyproject.toml", ".venv/.installed-envs", ".venv/.installed-local,envs"):
        shutil.copy(ROOT / "pyproject.toml", folder / name)
    for name, command in {"python": [sys.executable], "trinity": TRINITY}.items():
        (programs / name).write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        (programs / name).chmod(0o755)
    write_project(folder / "quickstart", server.url, tasks=TASKS[:1])


def recorded_traffic(folder, _):
    recorder = Recorder(folder / "traffic")
    for number in range(40):
        recorder.write(call(f"c{number}", f"What is {number} * 37 + 12?", "The total is 1."))
        recorder.write(feedback(f"c{number}", score=0, answer=f"The total is {number * 37 + 12}."))


def documents(folder, server):
    """The scripted author knows only its own documents, and their driver."""
    server.policy = Researcher()
    tables = tomllib.loads((search_project(folder / "mine", server.url) / "trinity.toml").read_text())
    return {name: tables[name] for name in ("discover", "authoring", "exploration", "evaluation")}


#: What a page's reader has beside the tutorial's folder. Each may return settings that go with it.
BROUGHT = {"README.md": installed_clone, "traffic.md": recorded_traffic, "discover.md": documents}


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    with ModelServer(cashier) as server:
        # With fewer test cases than its own, `doctor` would say something else.
        return Reader(tmp_path_factory.mktemp("tutorial"), server, settings={"evaluation": {}}).follow(
            ROOT / "docs/tutorial.md"
        )


def test_the_tutorial_leads_from_an_agent_to_a_served_gain(tutorial):
    assert tutorial.printed.endswith("The total is 2565.\n")


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_guide_works_as_written(page, tutorial, server, tmp_path):
    server.policy, folder = cashier, shutil.copytree(tutorial.folder, tmp_path / "till")
    settings = BROUGHT[page.name](folder, server) if page.name in BROUGHT else None
    Reader(folder, server, tutorial.printed, settings).follow(page)


@pytest.mark.parametrize(
    "block",
    [
        "```yaml\nrun: trinity\n```",
        "```\ntrinity --version\n```",
        "```toml\nseed = 1\n```",
        "```python\n# unused.py\nprint(1)\n```",
        "```python\nassert 1 > 2\n```",
        "```sh\ntrinity doctor --dead\n```",
        "```sh\npip install something\n```",
        "```text\nAll is well.\n```",
    ],
)
def test_a_block_that_is_wrong_or_that_nothing_runs_fails(block, server, tmp_path):
    (page := tmp_path / "page.md").write_text(f"Some text.\n\n{block}\n")
    with pytest.raises(AssertionError):
        Reader(tmp_path, server).follow(page)


def test_every_command_and_flag_in_the_text_exists():
    known = dict(commands_of(typer.main.get_command(app), "trinity"))
    known["trinity discover"] = known["trinity discover search"]
    known["trinity conductor"] = known["trinity conductor train"]
    quoted = [each for page in MANUAL for each in re.findall(r"`(trinity [a-z][^`\n]*)`", page.read_text())]
    assert quoted
    for line in quoted:
        command = known.get(" ".join(line.split()[:3])) or known[" ".join(line.split()[:2])]
        assert {*re.findall(r"--[a-z-]+", line)} <= {flag for each in command.params for flag in each.opts}, line


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor and target.exists() else [""]
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            if not target.exists() or anchor not in anchors:
                broken.append(f"{page.relative_to(ROOT)}: {file}#{anchor}")
    assert broken == []


def test_every_extra_and_starter_is_named():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    install, modules = ((ROOT / "docs" / name).read_text() for name in ("install.md", "modules.md"))
    assert [extra for extra in extras if f"`{extra}`" not in install] == ["dev"]
    assert [each.module.id for each in starters() if f"`{each.module.id}`" not in modules] == []


@pytest.mark.parametrize(
    "folder",
    [
        "examples/pixels",
        "examples/support",
        *(f"trinity/cli/templates/{name}" for name in ("agent", "gymnasium", "dataset")),
    ],
)
def test_the_shipped_drivers_and_options_pass_the_check(folder):
    check_project(ROOT / folder, strict=True)


@pytest.mark.parametrize(
    "file",
    [*ROOT.glob("examples/*/trinity.toml"), *ROOT.glob("trinity/cli/templates/*/trinity.toml")],
    ids=lambda file: file.parent.name,
)
def test_every_shipped_project_loads(file):
    project, _ = load_project(file)
    assert project.cohort("train") or project.discover
