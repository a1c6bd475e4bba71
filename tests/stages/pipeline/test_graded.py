"""Graded scores as the objective, and repeated trials."""

import asyncio
import collections
import json

import pytest

from tests.support.projects import PLAIN_DRIVER, SEARCH, SEQUENTIAL, TASKS, Heard, rows, run, write_project
from tests.support.server import follower, last_text
from trinity.core.errors import BadInput, Outage
from trinity.core.progress import Progress
from trinity.ledger.run import verified
from trinity.reports.markdown import documents_of
from trinity.reports.metrics import measure
from trinity.reports.page import page_of
from trinity.reports.spreadsheet import as_csv
from trinity.stages.pipeline.replay import replay


def never_right_alone(body):
    return (
        '{"answer": 0}'
        if "Card #" in last_text(body)
        and "Note:" not in last_text(body)
        and ("answer" in body["response_format"]["json_schema"]["schema"]["properties"])
        else follower(body)
    )


def graded(folder, server, low=0.2, high=0.9, training=None, **task):
    """Never won. A right answer scores `high`, and any other `low`."""
    server.policy = never_right_alone
    driver = PLAIN_DRIVER.replace(
        "success=action == session.state", f"score={high} if action == session.state else {low}"
    )
    return write_project(folder, server.url, driver=driver, tasks=[TASKS[0] | task], training=training or SEARCH)


@pytest.mark.parametrize(
    ("low", "high", "ends", "said"),
    [(0.2, 0.9, [0, 1], "+0.7 on a scale of 0 to 1"), (-3, 4, [-5, 5], "+7 on a scale of -5 to 5")],
)
def test_a_module_that_lifts_every_score_is_kept_and_reported_on_the_tasks_scale(
    server, tmp_path, low, high, ends, said
):
    out = run(graded(tmp_path / "p", server, low, high, objective="score", score_range=ends), tmp_path / "run")
    metrics = measure([out])
    overall = metrics.overall
    assert (overall.base, overall.trained, overall.gain) == pytest.approx((low, high, high - low))
    assert overall.verdict == "better" and 0 < overall.interval[0] < high - low < overall.interval[1]
    assert rows(out, "SELECT modules FROM choices") == [("calculator",)] and metrics.warnings == []
    assert said in page_of([out]) and said in documents_of(out)["scores"]
    assert f"scoreRangeHigh,{float(ends[1])}" in as_csv(metrics)
    asyncio.run(replay(verified(out), Progress()))


def test_a_rise_that_does_not_count_is_pointed_out(server, tmp_path):
    out = run(graded(tmp_path / "p", server, training=SEQUENTIAL), tmp_path / "run", progress=(heard := Heard()))
    [warning] = [each for each in measure([out]).warnings if each.startswith("calculator")]
    assert "from 0.2 to 0.9" in warning and 'objective = "score"' in warning and warning in heard.warnings


@pytest.mark.parametrize(
    ("task", "low", "told"),
    [
        ({"objective": "score"}, 3, r"the score 3 lies outside score_range = \[0, 1\]"),
        ({"objective": "score"}, None, "needs a Receipt with a score"),
        ({"objective": "score", "score_range": [1, 0]}, 0, "lowest score and then the highest"),
        ({"score_range": [0, 10]}, 0, 'add objective = "score"'),
    ],
)
def test_a_range_that_does_not_fit_is_refused_before_any_call(server, tmp_path, task, low, told):
    with pytest.raises(BadInput, match=told):
        run(graded(tmp_path / "p", server, low, **task), tmp_path / "run")
    assert server.requests == []


def test_trials_are_separate_calls_that_add_no_cases_and_give_pass_k(server, tmp_path):
    """With its note the actor fails the third time that it sees a card, if the card's number is even."""
    seen = collections.Counter()

    def policy(body):
        seen[text := last_text(body)] += 1
        slips = "Note:" in text and seen[text] == 3 and int(text.partition("#")[2].partition(":")[0]) % 2 == 0
        return '{"answer": 0}' if slips else follower(body)

    project = write_project(tmp_path / "p", server.url, tasks=TASKS[:1])
    run(project, tmp_path / "run", ["discover", "explore", "analyse", "train"])
    server.policy = policy
    out = run(write_project(project, server.url, tasks=[TASKS[0] | {"trials": 3}]), tmp_path / "run")
    [score] = measure([out]).scores
    by_case = (
        "SELECT avg((outcome = 'won')::INT) FROM episodes WHERE pool = 'test' AND harness <> 'bare' GROUP BY case_id"
    )
    means = [mean for (mean,) in rows(out, by_case)]
    assert rows(out, "SELECT trial, count(*) FROM episodes WHERE pool = 'test' GROUP BY 1 ORDER BY 1") == [
        (trial, 24) for trial in (1, 2, 3)
    ]
    assert (score.instances, score.trained) == (12, pytest.approx(sum(means) / 12))
    assert score.pass_k.trained == means.count(1) / 12 and 0 < score.pass_k.trained < score.trained < 1
    assert "pass^3" in page_of([out]) and json.loads(score.model_dump_json())["passK"]["trials"] == 3
    asyncio.run(replay(verified(out), Progress()))


def test_a_test_in_which_every_case_lost_a_trial_to_a_fault_stays_open(server, tmp_path):
    twice = """        import os
        if os.path.exists("flaky"):
            self.seen = [*getattr(self, "seen", []), session.observation.text]
            assert self.seen.count(session.observation.text) == 1
"""
    step = "    def step(self, session, action):\n"
    tables = {"tasks": [TASKS[0] | {"trials": 2}], "training": {"max_episodes": 5}}
    project = write_project(tmp_path / "p", server.url, driver=PLAIN_DRIVER.replace(step, step + twice), **tables)
    run(project, tmp_path / "run", ["discover", "explore", "analyse", "train"])
    (project / "flaky").touch()
    with pytest.raises(Outage, match="No test case"):
        run(project, tmp_path / "run")
    (project / "flaky").unlink()
    assert measure([run(project, tmp_path / "run")]).overall.instances == 12
