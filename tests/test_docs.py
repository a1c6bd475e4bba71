"""The manual's examples work, and it leaves nothing out."""

import json
import re
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.projects import TASKS, rows, run, write_project
from trinity import __version__
from trinity.config.loading import load_project
from trinity.harness.export import write_export
from trinity.stages.pipeline.exports import export_of
from trinity.testing import check_project

ROOT = Path(__file__).parents[1]
MANUAL = "\n".join(page.read_text() for page in ROOT.glob("docs/*.md"))


def block(page, language, number=0):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[number]


def test_the_example_project_file_loads(tmp_path):
    (tmp_path / "trinity.toml").write_text(block("project-file.md", "toml"))
    assert load_project(tmp_path)[0].model_name("reviewer") == "server"


def test_the_example_driver_runs_through_all_stages(server, tmp_path):
    project = write_project(
        tmp_path / "p", server.url, driver=block("writing-a-driver.md", "python"), tasks=[{"id": "t"}]
    )
    assert rows(run(project, tmp_path / "run"), "SELECT count(DISTINCT case_id) FROM episodes WHERE pool = 'test'") == [
        (12,)
    ]


@pytest.mark.parametrize("number", [0, 2])
def test_the_guides_drivers_pass_the_guides_test(tmp_path, monkeypatch, number):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "driver.py").write_text(block("writing-a-driver.md", "python", number))
    (tmp_path / "trinity.toml").write_text(block("writing-a-driver.md", "toml"))
    assert load_project(tmp_path)[0].tasks[0].driver == "./driver.py"
    exec(block("writing-a-driver.md", "python", 1), names := {})
    names["test_the_driver_keeps_the_contract"]()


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


def test_the_example_agent_plays_through_the_command_provider(tmp_path):
    models = {"mine": {"provider": "command", "command": [sys.executable, "agent.py"]}}
    project = write_project(tmp_path / "p", "", models=models, tasks=TASKS[:1])
    (project / "agent.py").write_text(block("providers.md", "python"))
    played = rows(run(project, tmp_path / "run", ["discover", "explore"]), "SELECT trajectory->0 FROM episodes")
    steps = [json.loads(step) for (step,) in played]
    assert len(steps) == 5 and all(
        each["observation"]["text"].endswith(f" {each['decision']['action']}?") for each in steps
    )


def test_the_example_program_acts_with_an_export(reference, server, tmp_path, monkeypatch):
    write_export(export_of(reference.run), tmp_path / "export")
    monkeypatch.chdir(tmp_path)
    exec(block("exports.md", "python"), names := {"URL": server.url})
    assert names["action"] == 42


def test_the_readmes_agent_is_optimized_and_served(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server.policy = lambda _: "Hello."
    cases = [{"question": f"Greet guest {number}.", "answer": "Hello."} for number in range(30)]
    model = {"provider": "openai", "model": "m", "base_url": server.url, "usd_per_mtok": {"input": 1, "output": 1}}
    program = block("../README.md", "python") + block("../README.md", "python", 1)
    for _ in range(2):
        exec(program, names := {"CASES": cases, "MODEL": model})
    assert (names["result"].base, names["answer"]) == (1, "Hello.")
    names |= {"edited": lambda case, llm: names["agent"](case, llm).lower()}
    names |= {"CHEAPER": [model | {"model": "small", "usd_per_mtok": {"input": 0.1, "output": 0.1}}]}
    exec(block("../README.md", "python", 2) + block("../README.md", "python", 3), names)
    assert names["found"]["edit"].verdict == "worse" and names["result"].cost_ratio <= 1


def test_the_install_page_names_this_releases_wheel_and_every_extra():
    page, project = (ROOT / "docs/install.md").read_text(), tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert f"dist/trinity_rsi-{__version__}-py3-none-any.whl" in page
    assert [extra for extra in project["project"]["optional-dependencies"] if f"`{extra}`" not in page] == ["dev"]


def test_every_link_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
                page.name,
                anchor,
            )


def test_the_example_queries_run(reference):
    queries = re.findall(r'trinity sql RUN "(.*)"', MANUAL)
    assert queries and all(rows(reference.run, query) for query in queries)


@pytest.mark.parametrize(
    "file",
    [*ROOT.glob("examples/*/trinity.toml"), *ROOT.glob("trinity/cli/templates/*/trinity.toml")],
    ids=lambda file: file.parent.name,
)
def test_every_shipped_project_loads(file):
    project, _ = load_project(file)
    assert project.cohort("train") or project.discover
