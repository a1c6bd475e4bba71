"""No case that an author has seen is tested, however the split is made."""

import json
import re

import pytest

from tests.support.projects import DRIVER, SEQUENTIAL, TASKS, rows, run, write_project
from tests.support.server import follower, last_text
from trinity.harness.export import read_export, write_export
from trinity.ledger.run import WHOLE_RUN
from trinity.reports.metrics import measure
from trinity.stages.pipeline.exports import export_of

QUESTIONS = [f"Who keeps the key of room {number}?" for number in range(120)]
#: Its pools are small. The search would take every case, and leave none for a longer test.
TRAINING = SEQUENTIAL | {"gate_pairs": 6, "world_attempts": 0}


def quiz(folder, server, instances, seed=0, repeats=1, tasks=({},)):
    own = {"id": "quiz", "driver": "dataset", "options": {"path": "quiz.csv"}, "action_budget": 1}
    tables = {"seed": seed, "training": TRAINING, "evaluation": {"instances": instances}}
    write_project(folder, server.url, tasks=[own | task for task in tasks], **tables)
    lines = [f"{question},nobody\n" for question in QUESTIONS[: len(QUESTIONS) // repeats] * repeats]
    (folder / "quiz.csv").write_text("question,answer\n" + "".join(lines))
    return folder


def write_logs(folder, by):
    """Of every other case, which a log names by its opening or by its instance."""
    logs = [
        {
            "messages": [
                {"role": "user", "content": question if by == "opening" else f"In other words, room {row - 1}?"},
                {"role": "assistant", "content": "I do."},
            ],
            "success": False,
        }
        | ({"instance": {"row": row}} if by == "instance" else {})
        for row, question in [*enumerate(QUESTIONS, 1)][::2]
    ]
    (folder / "logs.jsonl").write_text("\n".join(map(json.dumps, logs)))


def rooms(text):
    return set(re.findall(r"room (\d+)\?", str(text)))


def evidence(folder):
    logs = json.loads((folder / "discover/handoff.json").read_text())["logs"]
    return rooms([logs, rows(folder, "SELECT trajectory FROM episodes WHERE pool <> 'test'")])


def in_test(folder):
    return rooms(rows(folder, "SELECT trajectory FROM episodes WHERE pool = 'test'"))


def evaluate(export, project, out):
    return run(project, out, ["discover", "evaluate"], given={"export": export.as_json()})


@pytest.mark.parametrize("by", ["opening", "instance"])
def test_logged_cases_stay_out_of_a_longer_test_and_of_one_with_a_new_seed(server, tmp_path, by):
    write_logs(quiz(tmp_path / "p", server, 10, tasks=[{"logs": "logs.jsonl"}]), by)
    seen = evidence(run(tmp_path / "p", tmp_path / "run", WHOLE_RUN[:4]))
    longer = run(quiz(tmp_path / "p", server, 40, tasks=[{"logs": "logs.jsonl"}]), tmp_path / "run", ["route"])
    # The new project knows nothing of the logs.
    other = evaluate(export_of(longer), quiz(tmp_path / "q", server, 40, seed=1), tmp_path / "other")
    assert len(seen) > 40
    assert len(in_test(longer)) == 40 < len(in_test(other)) and not (in_test(longer) | in_test(other)) & seen


def test_an_export_that_does_not_list_its_logs_is_taken_to_have_read_all_of_the_projects(server, tmp_path):
    write_logs(quiz(tmp_path / "p", server, 10, tasks=[{"logs": "logs.jsonl"}]), "opening")
    write_export(export_of(run(tmp_path / "p", tmp_path / "run")), tmp_path / "export")
    saved = json.loads((file := tmp_path / "export/export.json").read_text())
    file.write_text(json.dumps({key: value for key, value in saved.items() if key != "logged"} | {"version": 1}))
    project = quiz(tmp_path / "p", server, 30, seed=1, tasks=[{"logs": "logs.jsonl"}])
    tested = in_test(evaluate(read_export(tmp_path / "export"), project, tmp_path / "other"))
    assert len(tested) > 30 and not tested & evidence(tmp_path / "run")


def test_one_tasks_logs_hold_no_test_case_of_another(server, tmp_path):
    tasks = [{"logs": "logs.jsonl"}, {"id": "same file", "cohort": "unseen"}]
    write_logs(quiz(tmp_path / "p", server, 20, tasks=tasks), "opening")
    folder = run(tmp_path / "p", tmp_path / "run")
    assert len(in_test(folder)) > 30 and not in_test(folder) & evidence(folder)


def test_repeated_rows_are_one_case_where_the_task_does_not_replay(server, tmp_path):
    live = {"repeats": 3, "tasks": [{"replayable": False}]}
    folder = run(quiz(tmp_path / "p", server, 10, **live), tmp_path / "run", WHOLE_RUN[:4])
    pools = json.loads((folder / "discover/handoff.json").read_text())["pools"]["quiz"]
    trained = {str((case["instance"]["row"] - 1) % 40) for case in pools["practice"] + pools["gate"]}
    run(quiz(tmp_path / "p", server, 20, **live), folder, ["route"])
    other = evaluate(export_of(folder), quiz(tmp_path / "q", server, 20, seed=1, **live), tmp_path / "other")
    assert (len(in_test(folder)), in_test(folder) & trained) == (20, set())
    assert in_test(other) == {*map(str, range(40))} - trained
    assert f"{len(trained)} of the 40 cases of quiz are left out" in str(measure([other]).warnings)


def test_a_live_task_that_hides_what_tells_its_cases_apart_keeps_them_all(server, tmp_path):
    driver = DRIVER.replace('f"Card #{tag}: {text}"', '"Hello."').replace("state=a + b", "state=object()")
    tasks = [TASKS[0] | {"replayable": False, "logs": "logs.jsonl"}]
    project = write_project(tmp_path / "p", server.url, driver=driver, tasks=tasks, training=TRAINING)
    messages = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "1"}]
    (project / "logs.jsonl").write_text(json.dumps({"messages": messages, "success": False}))
    metrics = measure([run(project, tmp_path / "run")])
    assert metrics.overall.instances == 12 and "so they may be of test cases" in str(metrics.warnings)


def test_the_cases_of_a_refused_world_are_on_record(server, tmp_path):
    server.policy = lambda body: '{"answer": 0}' if last_text(body).startswith("Reply with only") else follower(body)
    project = write_project(tmp_path / "p", server.url, tasks=TASKS[:1], training=SEQUENTIAL | {"worlds_first": True})
    folder = run(project, tmp_path / "run", WHOLE_RUN[:4])
    screened = {case for (case,) in rows(folder, "SELECT case_id FROM episodes WHERE pool = 'world'")}
    assert rows(folder, "SELECT count(*) > 0 FROM worlds WHERE screening_wins = 0") == [(True,)]
    assert screened <= set(json.loads((folder / "train/training-complete.json").read_text())["world_cases"])
