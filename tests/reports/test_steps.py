"""The facts of real runs, and next steps that are followed from their own words."""

import json
import re
import shlex
import shutil
import tomllib

import pytest

from tests.support import endings
from tests.support.commands import trinity
from tests.support.projects import PLAIN_DRIVER, TASKS, run, toml, write_project
from tests.support.reader import Reader, draft, move, search_project
from tests.support.server import follower, schema_of
from trinity.core.errors import LimitReached
from trinity.reports.diagnosis import diagnose
from trinity.reports.facts import facts_of
from trinity.reports.markdown import documents_of
from trinity.reports.metrics import measure, metrics_of
from trinity.reports.verified import verified_runs
from trinity.runtime.watchdog import Halted


def diagnosis_of(folder):
    with verified_runs([folder]) as [verified]:
        return diagnose(verified, metrics_of([verified]))


def edit_as_told(project, how):
    """Make the settings that a step names."""
    tables = tomllib.loads((project / "trinity.toml").read_text())
    for of_task, name, value in re.findall(r"(task's )?`([\w.]+) = ([^`]+)`", how):
        table, (*path, key) = tables["tasks"][0] if of_task else tables, name.split(".")
        for part in path:
            table = table.setdefault(part, {})
        table[key] = json.loads(value)
    (project / "trinity.toml").write_text("".join(f"{key} = {toml(value)}\n" for key, value in tables.items()))


def do_as_told(project, how, **options):
    """Make a step's settings, and give its command."""
    edit_as_told(project, how)
    done = trinity(*shlex.split(re.search("`trinity ([^`]+)`", how)[1].replace("PROJECT", str(project))), **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("name", "title", "fixed"),
    [
        ("no change", "Search for longer", {}),
        ("unproven", "Train again, and test on", {}),
        ("raising scorer", "Fix the scorer", {"score": endings.is_right}),
    ],
)
def test_the_step_after_optimize_works_and_takes_no_second_look(ended, tmp_path, monkeypatch, name, title, fixed):
    before = ended(name)
    monkeypatch.chdir(shutil.copytree(before.folder, tmp_path / "copy"))
    step = diagnosis_of(tmp_path / "copy/run").steps[0]
    assert step.title.startswith(title) and "trinity " not in step.how
    after = before.call.following(step.how, **fixed).make(tmp_path / "copy")
    metrics = measure([after.run])
    assert after.verdict == "better"
    assert not [text for text in metrics.warnings if "before" in text and "edited" not in text]
    if priced := re.match(r"About \$([\d.]+)", step.price):
        assert float(priced[1]) / 2 < metrics.monetary_cost < float(priced[1]) * 2


def test_python_the_terminal_and_the_artifact_say_the_same(ended):
    unproven = ended("unproven")
    lines, printed = diagnosis_of(unproven.run).lines(), trinity("metrics", unproven.run).stdout
    assert len(lines) == 6 and str(unproven.result).startswith("\n".join(lines)) and printed.endswith(f"{lines[-1]}\n")
    artifact = re.sub(r"` (.*?) `", r"`\1`", documents_of(unproven.run)["scores"]).replace("**", "")
    assert all(line in printed and line.rstrip(":") in artifact for line in lines)


def test_wins_are_given_in_percent_and_one_agent_gets_no_interval(ended):
    printed = trinity("metrics", ended("harm").run).stdout
    assert re.search(r"\nagent +train +12 +100% +0% +-100 .*\nroute .* 50%\n", printed, re.DOTALL)
    same = ended("no change")
    said = trinity("metrics", same.run).stdout + documents_of(same.run)["scores"] + str(same.result)
    assert len(re.findall(r"No change was kept: the agent as it is scores \d+% on 8 sealed cases\.", said)) == 3
    assert not re.search(r"-\d+ to \+\d+", said)


def test_an_export_of_no_change_says_so(ended, tmp_path):
    assert "kept no change" in trinity("export", ended("no change").run, "--out", tmp_path / "export").stdout


def test_a_gain_from_a_second_look_is_tested_on_fresh_cases_and_then_shipped(server, tmp_path):
    project = write_project(tmp_path / "p", server.url, tasks=TASKS[:1], evaluation={"instances": 4})
    run(project, tmp_path / "a run")
    edit_as_told(project, "`evaluation.instances = 12`")
    found = diagnosis_of(run(project, tmp_path / "a run"))
    assert "an earlier test had used 4 of its cases" in found.cause
    printed = do_as_told(project, found.steps[0].how)
    assert "The trained agent is better" in printed and "Warning" not in printed
    assert measure([tmp_path / "a run-2"]).model_usage.calls == int(re.search(r"(\d+) calls", found.steps[0].price)[1])
    assert len(found.steps) == 1
    do_as_told(project, diagnosis_of(tmp_path / "a run-2").steps[0].how, cwd=tmp_path)
    assert (tmp_path / "export-2/export.json").is_file()


def test_a_list_of_cases_is_tested_again_only_on_rows_that_are_new(server, tmp_path):
    def write(numbers, split):
        lines = ({"question": f"What is {n} + 1?", "answer": n + 1, "split": split(n)} for n in numbers)
        (project / "cases.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))

    def copies_a_note(body):
        return json.dumps({"answer": (re.findall(r"It is (\d+)", json.dumps(body)) or ["none"])[-1]})

    server.policy = Reader(move(modules=[draft()]), actor=copies_a_note)
    tasks = [{"id": "sums", "driver": "dataset", "options": {"path": "cases.jsonl"}, "split": "split"}]
    project = search_project(tmp_path / "p", server.url, tasks=tasks, evaluation={"instances": 4})
    write(range(20), lambda number: "test" if number < 4 else "train")
    how = diagnosis_of(run(project, tmp_path / "run")).steps[0].how
    added = int(re.match(r"Add (\d+) new cases with the key `split`", how)[1])
    write(range(20 + added), lambda number: "train" if number < 20 else "test")
    printed = do_as_told(project, how)
    assert "The trained agent is better" in printed and "Warning" not in printed


def test_the_facts_hold_the_halt_the_scores_the_losses_and_a_driver_that_has_run_out_of_cases(server, tmp_path):
    server.policy = lambda body: follower(body) if "answer" in schema_of(body)["properties"] else "Sorry."
    driver = PLAIN_DRIVER.replace("success=action == session.state", "score=5 * (session.state % 2)")
    project = write_project(
        tmp_path / "p", server.url, driver=driver.replace('["seed"])', '["seed"] % 10)'), tasks=TASKS[:1]
    )
    with pytest.raises(Halted):
        run(project, tmp_path / "run")
    with verified_runs([tmp_path / "run"]) as [verified]:
        facts = facts_of(verified, verified.project, metrics_of([verified]))
    [outcomes] = facts.outcomes
    assert "gave no usable answer" in facts.stop.text and facts.supplies == {"sums": "scarce"}
    assert (outcomes.won, outcomes.lowest, outcomes.highest) == (0, 0, 5)
    assert facts.lost_in_practice == outcomes.episodes > 0 and "What is" in facts.sample.observation.text


def test_an_error_of_optimize_gives_its_advice_in_the_words_of_python(tmp_path):
    with pytest.raises(LimitReached, match="Raise the cap and make the same call to go on") as stopped:
        endings.Call(endings.USUAL, arguments={"max_calls": 3}).make(tmp_path)
    assert "trinity " not in str(stopped.value)
