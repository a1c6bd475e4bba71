"""A run that gained nothing says why, and what to do. Each step is then followed, from its own words."""

import json
import re
import shlex
import shutil
import tomllib

import pytest

from tests.support import endings
from tests.support.author import ADDER
from tests.support.projects import PLAIN_DRIVER, TASKS, run, toml, trinity, write_project
from tests.support.reader import Reader, draft, move, search_project
from tests.support.server import ModelServer, follower, schema_of
from trinity.cli.report import print_metrics
from trinity.core.errors import LimitReached
from trinity.flows.launch import Launch
from trinity.reports.diagnosis import diagnose
from trinity.reports.markdown import documents_of
from trinity.reports.metrics import measure, metrics_of
from trinity.reports.verified import verified_runs
from trinity.runtime.watchdog import Halted

FOUR_TESTED = [TASKS[0] | {"split": {"practice": 10, "gate": 10, "test": 4}}]


def diagnosis_of(folder, surface="terminal"):
    with verified_runs([folder]) as [source]:
        return diagnose(source, metrics_of([source]), surface)


def edit_as_told(project, how):
    """Make the settings that a step names."""
    tables = tomllib.loads((project / "trinity.toml").read_text())
    for of_task, name, value in re.findall(r"(task's )?`([\w.]+) = ([^`]+)`", how.partition(" Then ")[0]):
        table, (*path, key) = tables["tasks"][0] if of_task else tables, name.split(".")
        for part in path:
            table = table.setdefault(part, {})
        table[key] = json.loads(value)
    (project / "trinity.toml").write_text("".join(f"{key} = {toml(value)}\n" for key, value in tables.items()))


def run_as_told(project, how):
    edit_as_told(project, how)
    return measure([run(project, project.parent / re.search(r"`trinity run PROJECT --out ([^`]+)`", how)[1])])


def evaluate_as_told(project, trained, how):
    edit_as_told(project, how)
    out = project.parent / re.search(rf"`trinity evaluate {re.escape(str(trained))} PROJECT --out ([^`]+)`", how)[1]
    launch = Launch.of(project, "evaluate", out, export=trained)
    return measure([run(project, out, launch.stages, given={"export": launch.project.given.export})])


@pytest.mark.parametrize(
    ("name", "headline", "cause", "title", "mended", "verdict"),
    [
        ("no change", "No change was kept", "Then the budget ran out", "Search for longer", {}, "better"),
        ("unproven", "The gain is not proven", "Chance alone", "Train again, and test on", {}, "better"),
        ("harm", "The trained agent is worse", "and 12 worse", "Train again", {}, "unclear"),
        (
            "blind scorer",
            "The scorer passes no answer",
            "One answer was",
            "Check",
            {"score": endings.is_right},
            "better",
        ),
        ("raising scorer", "The scorer fails", "KeyError: 'expected'", "Mend", {"score": endings.is_right}, "better"),
    ],
)
def test_the_step_after_optimize_works_and_takes_no_second_look(
    ended, tmp_path, monkeypatch, name, headline, cause, title, mended, verdict
):
    before = ended(name)
    monkeypatch.chdir(shutil.copytree(before.folder, tmp_path / "copy"))
    found = diagnosis_of(tmp_path / "copy/run")
    [step] = [each for each in found.steps if each.title.startswith(title)]
    assert found.headline == headline and cause in found.cause and "trinity " not in step.how
    after = before.call.following(step.how, **mended).make(tmp_path / "copy")
    metrics = measure([after.run])
    assert after.verdict == verdict and after.gain >= 0
    assert not [text for text in metrics.warnings if "before" in text and "edited" not in text]
    if priced := re.match(r"About \$([\d.]+)", step.price):
        assert float(priced[1]) / 2 < metrics.monetary_cost < float(priced[1]) * 2


def test_python_the_terminal_and_the_artifact_say_the_same(ended, capsys):
    unproven = ended("unproven")
    print_metrics([unproven.run])
    lines, printed = diagnosis_of(unproven.run).lines(), capsys.readouterr().out
    assert len(lines) == 6 and str(unproven.result).startswith("\n".join(lines)) and printed.endswith(f"{lines[-1]}\n")
    artifact = re.sub(r"` (.*?) `", r"`\1`", documents_of(unproven.run)["scores"]).replace("**", "")
    assert all(line in printed and line.rstrip(":") in artifact for line in lines)


def test_wins_are_given_in_percent_and_one_agent_gets_no_interval(ended, capsys):
    print_metrics([ended("harm").run])
    assert re.search(r"\nagent +train +12 +100% +0% +-100 .*\nroute .* 50%\n", capsys.readouterr().out, re.DOTALL)
    print_metrics([ended("no change").run])
    said = capsys.readouterr().out + documents_of(ended("no change").run)["scores"] + str(ended("no change").result)
    assert len(re.findall(r"No change was kept: the agent as it is scores \d+% on 8 sealed cases\.", said)) == 3
    assert not re.search(r"-\d+ to \+\d+", said)


def test_an_unproven_harness_is_proven_by_the_command_or_the_form_that_is_offered(server, tmp_path):
    server.policy = Reader(move(modules=[draft()]))
    project = search_project(tmp_path / "p", server.url, tasks=FOUR_TESTED, training={"max_episodes": 30})
    out = run(project, tmp_path / "a run")
    step, in_form = (diagnosis_of(out, surface).steps[0] for surface in ("terminal", "form"))
    edit_as_told(project, step.how)
    command = shlex.split(re.search("`trinity (evaluate [^`]+)`", step.how)[1].replace("PROJECT", str(project)))
    done = trinity(*command)
    assert "The trained agent is better" in done.stdout and "Warning" not in done.stdout, done.stderr
    assert "Ship it. Run `trinity export" in done.stdout
    assert measure([tmp_path / "a run-2"]).model_usage.calls == int(re.search(r"in (\d+) calls", step.price)[1])

    fields = dict(re.findall("`(export|out) = ([^`]+)`", in_form.how))
    assert fields == {"export": command[1], "out": command[-1]} and "trinity " not in in_form.how
    assert Launch.of(project, "evaluate", tmp_path / "new", export=out).project.given.export
    assert "the `evaluate` form" in in_form.how and in_form.price == step.price


def test_a_gain_from_a_second_look_is_sent_to_a_fresh_test_first(server, tmp_path):
    project = write_project(tmp_path / "p", server.url, tasks=TASKS[:1], evaluation={"instances": 4})
    run(project, tmp_path / "run")
    edit_as_told(project, "`evaluation.instances = 12`")
    found = diagnosis_of(out := run(project, tmp_path / "run"))
    assert "an earlier test had used 4 of its cases" in found.cause
    metrics = evaluate_as_told(project, out, found.steps[0].how)
    assert (metrics.overall.verdict, metrics.warnings) == ("better", [])


def test_a_list_of_cases_is_tested_again_only_on_rows_that_are_new(server, tmp_path):
    def write(numbers, split):
        lines = ({"question": f"What is {n} + 1?", "answer": n + 1, "split": split(n)} for n in numbers)
        (project / "cases.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))

    server.policy = Reader(move(modules=[draft()]), actor=lambda body: copies_a_note(json.dumps(body)))
    tasks = [{"id": "sums", "driver": "dataset", "options": {"path": "cases.jsonl"}, "split": "split"}]
    project = search_project(tmp_path / "p", server.url, tasks=tasks, evaluation={"instances": 4})
    write(range(20), lambda number: "test" if number < 4 else "train")
    how = diagnosis_of(out := run(project, tmp_path / "run")).steps[0].how
    added = int(re.match(r"Add (\d+) new cases with the key `split`", how)[1])
    write(range(20 + added), lambda number: "train" if number < 20 else "test")
    metrics = evaluate_as_told(project, out, how)
    assert (metrics.overall.verdict, metrics.warnings) == ("better", [])


def copies_a_note(said):
    return json.dumps({"answer": (re.findall(r"It is (\d+)", said) or ["none"])[-1]})


def test_after_proposals_that_all_crash_a_stronger_author_is_offered_first_and_helps(server, tmp_path):
    server.policy = Reader(*[move(modules=[draft(ADDER.replace("import re", ""))])] * 40)
    tasks = [TASKS[0] | {"split": {"practice": 10, "gate": 10, "test": 8}}]
    project = search_project(tmp_path / "p", server.url, tasks=tasks, training={"max_episodes": 30})
    found = diagnosis_of(run(project, tmp_path / "run"))
    assert "rejected before it could play" in found.cause and "NameError" in found.cause
    assert "stronger model than `m` under `[models]`, and make it `roles.author`" in found.steps[0].how
    with ModelServer(Reader(move(modules=[draft()]))) as strong:
        table = json.dumps({"provider": "openai", "model": "big", "base_url": strong.url})
        edit_as_told(project, f'`models.big = {table}` `roles.author = "big"`')
        metrics = run_as_told(project, found.steps[0].how)
    assert metrics.overall.verdict == "better" and not [text for text in metrics.warnings if "before" in text]


def test_scores_that_do_not_count_are_named_and_then_trained_on(server, tmp_path):
    driver = PLAIN_DRIVER.replace(
        "success=action == session.state", "score=5 * (action == session.state) or action % 2"
    )
    project = write_project(tmp_path / "p", server.url, driver=driver, tasks=TASKS[:1], limits={"max_calls": 120})
    found = diagnosis_of(run(project, tmp_path / "run"))
    assert found.headline == "The scores are not counted" and "from 0 to 5" in found.cause
    assert run_as_told(project, found.steps[0].how).overall.verdict == "better"


def test_a_scorer_that_passes_everything_is_named_and_so_is_a_driver_with_too_few_cases(server, tmp_path):
    lenient = PLAIN_DRIVER.replace("action == session.state)", "True)").replace('["seed"])', '["seed"] % 10)')
    project = write_project(tmp_path / "p", server.url, driver=lenient, tasks=TASKS[:1])
    found = diagnosis_of(run(project, tmp_path / "run"))
    assert found.headline == "The scorer passes every answer"
    assert "Make `sums` generate many more distinct cases" in found.steps[0].how
    (project / "driver.py").write_text(PLAIN_DRIVER)
    metrics = run_as_told(project, found.steps[0].how)
    assert (metrics.overall.verdict, metrics.warnings) == ("better", [])


def test_a_halted_run_gives_its_cause_and_goes_on_as_told(server, tmp_path):
    server.policy = lambda body: follower(body) if "answer" in schema_of(body)["properties"] else "Sorry."
    project = write_project(tmp_path / "p", server.url, tasks=TASKS[:1])
    with pytest.raises(Halted):
        run(project, tmp_path / "run")
    found, server.policy = diagnosis_of(tmp_path / "run"), follower
    assert found.headline == "The run was halted" and "gave no usable answer" in found.cause
    assert run_as_told(project, found.steps[0].how).overall.verdict == "better"


def test_a_stopped_run_is_told_how_to_go_on_or_to_finish(server, tmp_path):
    with pytest.raises(LimitReached):
        run(write_project(tmp_path / "p", server.url, limits={"max_calls": 110}), tmp_path / "run")
    terminal, form = (diagnosis_of(tmp_path / "run", surface) for surface in ("terminal", "form"))
    assert terminal.headline == "No sealed test yet" and "`--finish`" in terminal.steps[1].how
    assert not re.search("trinity |--", " ".join(form.lines()))
    assert run_as_told(write_project(tmp_path / "p", server.url), terminal.steps[0].how).overall.verdict == "better"


def test_a_second_run_is_told_to_export_beside_the_first(reference, tmp_path):
    shutil.copytree(reference.run, second := tmp_path / "run-2")
    assert "--out export-2`" in diagnosis_of(second).steps[0].how
    assert 'export("export-2")' in diagnosis_of(second, "python").steps[0].how


def test_an_export_of_no_change_says_so(ended, tmp_path):
    assert "kept no change" in trinity("export", ended("no change").run, "--out", tmp_path / "export").stdout


def test_an_agent_that_loses_only_in_the_test_is_told_to_train_on_harder_cases(tmp_path):
    easy = [endings.case(number, 0, split="train") for number in range(12)]
    hard = [endings.case(500 + number, split="test") for number in range(4)]
    call = endings.Call(easy + hard, (), arguments={"settings": {"task": {"split": "split"}}})
    call.make(tmp_path)
    found = diagnosis_of(tmp_path / "run")
    assert "lost no episode in practice" in found.cause and found.steps[0].title == "Train on harder cases"


def test_a_proven_gain_is_told_how_to_ship(reference, tmp_path):
    found = diagnosis_of(reference.run)
    assert "kept `calculator`" in found.cause and found.caution == ""
    command = shlex.split(re.search("`trinity (export [^`]+)`", found.steps[0].how)[1])
    assert trinity(*command, cwd=tmp_path).returncode == 0 and (tmp_path / "export/export.json").is_file()
