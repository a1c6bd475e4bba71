"""Second looks at the test."""

import json
import shutil

import pytest

from tests.support.projects import rows, run, write_project
from trinity.config.plan import load_plan
from trinity.reports.metrics import measure
from trinity.stages.pipeline.exports import export_of

BRIEF = {"max_episodes": 10}


@pytest.fixture
def looked(reference, project):
    """A project whose folder knows of the reference run's test."""
    shutil.copy(reference.project / "test-looks.jsonl", project)
    return project


def planned(reference, folder, task=(), **changes):
    plan = json.loads((reference.run / "route/routing-plan-train.json").read_text())
    plan["tasks"][0] |= dict(task)
    (folder / "plan.json").write_text(json.dumps(plan | changes))
    return {"plan": load_plan(folder / "plan.json")}


def is_second_look(folder, first):
    """Does the run say so, and does a report over both?"""
    own, both = (str(measure(runs).warnings) for runs in ([folder], [first, folder]))
    return "were looked at before" in own, "of the same cases" in both


def test_the_very_same_test_is_no_second_look(reference, looked, tmp_path):
    assert measure([run(looked, tmp_path / "same", ["route"], source=reference.run)]).warnings == []


def test_other_training_is_one(reference, looked, server, tmp_path):
    write_project(looked, server.url, training=BRIEF)
    more = run(looked, tmp_path / "more", ["train", "route"], source=reference.run)
    assert "36 of the 36 test cases were looked at before" in measure([more]).warnings[0]
    assert any("on 36 of the same cases" in warning for warning in measure([reference.run, more]).warnings)
    assert len((looked / "test-looks.jsonl").read_text().splitlines()) == 2


def test_an_edited_skill_is_one(reference, project, tmp_path):
    [(harness,)] = rows(reference.run, "SELECT harness FROM choices WHERE task = 'sums'")
    (tmp_path / "skills").mkdir()
    for name in ("first", "second"):
        (tmp_path / f"skills/sums.{harness}.md").write_text(f"The {name} wording.")
        given = planned(reference, tmp_path, skillDirectory="skills")
        run(project, tmp_path / name, ["route"], source=reference.run, given=given)
    assert is_second_look(tmp_path / "second", tmp_path / "first") == (True, True)


@pytest.mark.parametrize("change", [{"candidates": ["bare"]}, {"task": {"budget": 1}}], ids=str)
def test_another_plan_is_one(reference, looked, tmp_path, change):
    again = run(looked, tmp_path / "run", ["route"], source=reference.run, given=planned(reference, tmp_path, **change))
    assert is_second_look(again, reference.run) == (True, True)


def test_a_longer_test_is_one(reference, looked, server, tmp_path):
    write_project(looked, server.url, evaluation={"instances": 13})
    assert is_second_look(run(looked, tmp_path / "run", ["route"], source=reference.run), reference.run) == (True, True)


@pytest.mark.parametrize("stages", [["discover", "explore", "analyse", "train", "route"], ["discover", "evaluate"]])
def test_another_prompt_is_one(reference, looked, server, tmp_path, stages):
    write_project(looked, server.url, agent={"max_tokens": 20, "system_prompt": "Be careful."}, training=BRIEF)
    given = {"export": export_of(reference.run).as_json()} if "evaluate" in stages else {}
    assert is_second_look(run(looked, tmp_path / "run", stages, given=given), reference.run) == (True, True)
