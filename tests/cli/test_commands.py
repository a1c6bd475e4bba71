import json
import socket
import subprocess
import sys

import pytest

from tests.support.commands import trinity
from tests.support.projects import DRIVER, TASKS, rows, write_project


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [(["--help"], {"pydantic", "rich", "duckdb"}), (["metrics", "RUN"], set()), (["verify", "RUN"], set())],
)
def test_light_commands_import_nothing_heavy(reference, arguments, unwanted):
    arguments = [str(reference.run) if each == "RUN" else each for each in arguments]
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "trinity", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "typer" in imported
    assert not imported & {"prefect", "torch", "anthropic", *unwanted}


def test_metrics_json_has_the_fixed_keys(reference):
    metrics = json.loads(trinity("metrics", reference.run, "--json").stdout)
    assert (metrics["version"], metrics["accountingComplete"], metrics["warnings"]) == (1, True, [])
    assert metrics["monetaryCost"] == pytest.approx(len(reference.requests) * 150 / 1e6)
    assert metrics["modelUsage"].keys() >= {"calls", "inputTokens", "outputTokens", "byRole", "byStage", "byModel"}
    assert metrics["overall"].keys() >= {"base", "trained", "gain", "interval", "verdict"}
    assert metrics["scores"][0].keys() >= {"taskId", "cohort", "instances", *metrics["overall"]}


def test_the_table_says_which_task_no_module_helps(reference):
    table = trinity("metrics", reference.run).stdout
    assert "No module that helps was found for: riddles\n" in table and "none (routed bare)" in table


def test_sql_spans_all_stages_and_prints_control_characters_as_text(reference):
    counted = trinity("sql", reference.run, "SELECT count(*) AS n FROM calls", "--json")
    assert json.loads(counted.stdout) == [{"n": len(reference.requests)}]
    assert "\\x1b[2J[red]" in trinity("sql", reference.run, "SELECT chr(27) || '[2J[red]' AS t").stdout


@pytest.mark.parametrize("query", ["DELETE FROM events", "SELEC 1", "SELECT 1; SELECT 2", "FROM read_text('{file}')"])
def test_sql_only_reads_and_only_the_run(reference, query):
    result = trinity("sql", reference.run, query.format(file=reference.project / "driver.py"))
    assert (result.returncode, result.stdout) == (2, "")


@pytest.mark.parametrize(
    "arguments",
    [["metrics", "."], ["verify", "."], ["check", "."], ["run", ".", "--out", "run"], ["init", "p", "--template", "x"]],
)
def test_a_mistake_exits_2_with_one_message(tmp_path, arguments):
    result = trinity(*arguments, cwd=tmp_path)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert list(tmp_path.iterdir()) == []


def test_init_makes_a_project_that_passes_check_and_never_overwrites(tmp_path):
    assert trinity("init", tmp_path, "--template", "driver").returncode == 0
    assert trinity("check", tmp_path).stdout.startswith("ok    invoice: cases: 100 practice, 200 gate, 16 test;")
    (tmp_path / "trinity.toml").write_text("mine")
    assert trinity("init", tmp_path).returncode == 2 and (tmp_path / "trinity.toml").read_text() == "mine"


def test_check_exits_1_for_a_broken_driver_and_calls_no_model(server, tmp_path):
    result = trinity("check", write_project(tmp_path, server.url, driver=DRIVER.replace("done=True", "done=1 / 0")))
    assert (result.returncode, "ZeroDivisionError" in result.stdout, server.requests) == (1, True, [])


def test_doctor_names_a_missing_key(project, server):
    assert trinity("doctor", project).returncode == 0
    result = trinity("doctor", write_project(project, server.url, model={"api_key_env": "UNSET_KEY"}))
    assert (result.returncode, "Set the environment variable UNSET_KEY" in result.stdout) == (1, True)


def test_doctor_names_a_server_that_is_not_running(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = trinity("doctor", write_project(tmp_path, f"http://127.0.0.1:{unused.getsockname()[1]}/v1"))
    assert (result.returncode, "Start the server" in result.stdout) == (1, True)


def test_prepare_writes_the_tree_to_a_new_file_only(reference, tmp_path):
    arguments = ["prepare", reference.project, "--from", reference.run, "--out", tmp_path / "training.json"]
    assert trinity(*arguments).returncode == 0
    configuration = json.loads((tmp_path / "training.json").read_text())
    assert configuration["pools"]["sums"] == {"practice": 100, "gate": 200, "test": 12}
    assert configuration["analysis"]["nodes"][0]["id"] == "root"
    assert trinity(*arguments).returncode == 2


@pytest.mark.parametrize("name", ["run", "doctor"])
def test_without_bubblewrap_nothing_is_spent_and_the_fix_is_given(project, server, tmp_path, name):
    out = ["--out", tmp_path / "run"] if name == "run" else []
    result = trinity(name, project, *out, env={"PATH": str(tmp_path)})
    assert (result.returncode, server.requests) == (1, [])
    assert "apt-get install bubblewrap" in result.stdout + result.stderr


def test_each_stage_runs_alone_on_what_another_run_sealed_and_a_cap_exits_3(server, tmp_path):
    tasks = [TASKS[0] | {"id": "{odd} [b]name"}, TASKS[2]]
    project, (a, b, c) = tmp_path / "p", (tmp_path / name for name in "abc")
    write_project(project, server.url, tasks=tasks, limits={"max_calls": 3})
    assert (trinity("explore", project, "--out", a).returncode, len(server.requests)) == (3, 3)

    write_project(project, server.url, tasks=tasks)
    unseen = ["--handoff", a / "discover/handoff.json", "--cohort", "unseen", "--training-run", b]
    for arguments in (
        ["explore", project, "--out", a],
        ["analyse", project, "--runs", a / "explore/runs.json", "--out", b],
        ["train", project, "--out", b],
        ["explore", project, *unseen, "--out", c],
        ["route", project, "--training-run", b, "--out", c],
    ):
        result = trinity(*arguments)
        assert result.returncode == 0, result.stderr
    assert "{odd} [b]name" in result.stdout
    assert rows(c, "SELECT DISTINCT task FROM episodes WHERE stage = 'explore-unseen'") == [("big sums",)]


@pytest.mark.parametrize(("password", "said"), [("", "set the variable TRINITY_PASSWORD"), ("short", "at least 12")])
def test_serving_beyond_loopback_needs_a_password(tmp_path, password, said):
    result = trinity("serve", "--host", "0.0.0.0", cwd=tmp_path, env={"TRINITY_PASSWORD": password})
    assert result.returncode == 2 and said in result.stderr and not [*tmp_path.iterdir()]


def test_a_mistyped_discover_command_is_not_taken_for_a_project(tmp_path):
    assert "Did you mean 'status'?" in trinity("discover", "stauts", "run", cwd=tmp_path).stderr
    (tmp_path / "stauts").mkdir()
    assert "Missing option '--out'" in trinity("discover", "stauts", cwd=tmp_path).stderr


def test_a_command_that_has_imported_pytorchs_compiler_ends_quietly():
    code = "import gc, torch._dynamo; from trinity.cli.app import main; gc.freeze(); main(['--help'])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stderr == ""
