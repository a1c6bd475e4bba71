"""Whose fault a failure is, and what it does to a verdict."""

import asyncio
import json
import re

import pytest

from tests.support import teams
from tests.support.projects import PLAIN_DRIVER, TASKS, rows, run, write_project
from tests.support.server import Refusal, follower, last_text, schema_of
from trinity.core.errors import TrinityError
from trinity.core.progress import Progress
from trinity.ledger.run import WHOLE_RUN, verified
from trinity.reports.metrics import measure
from trinity.stages.pipeline.replay import replay

STEP = "    def step(self, session, action):\n"
TOO_LONG = Refusal(400, "the prompt is longer than the context")


def sum_on(body):
    """The card's number and its answer, if the actor is asked for a sum."""
    card = "answer" in schema_of(body)["properties"] and re.search(r"#(\d+): What is (\d+) . (\d+)", last_text(body))
    return (int(card[1]), int(card[2]) + int(card[3])) if card else (None, None)


def harmful_notes(failure):
    """The bare agent wins five cards in eight. A note wins the others, and brings on `failure` on those five."""

    def policy(body):
        card, answer = sum_on(body)
        if card is not None and card % 8 < 5:
            if "Note:" in last_text(body):
                raise failure
            return json.dumps({"answer": answer})
        return follower(body)

    return policy


def sums(folder, server, instances=40, **tables):
    training = {"iterations": 1, "gate_pairs": 40, "world_attempts": 0}
    own = {"driver": PLAIN_DRIVER, "tasks": TASKS[:1], "training": training, "model": {"retries": 0}}
    return write_project(folder, server.url, evaluation={"instances": instances}, **own | tables)


def trained_then_tested(server, tmp_path, policy):
    run(project := sums(tmp_path / "p", server), tmp_path / "run", WHOLE_RUN[:4])
    server.policy = policy
    return measure([run(project, tmp_path / "run")])


def test_notes_that_overflow_the_context_lose_those_cases_in_the_test(server, tmp_path):
    metrics = trained_then_tested(server, tmp_path, harmful_notes(TOO_LONG))
    [(long,)] = rows(tmp_path / "run", "SELECT count(*) FROM calls WHERE outcome = 'refused'")
    assert (metrics.overall.instances, metrics.overall.trained) == (40, (40 - long) / 40)
    assert metrics.overall.gain < 0 and metrics.overall.verdict != "better"
    assert any("count as lost" in text and "longer than the context" in text for text in metrics.warnings)
    asyncio.run(replay(verified(tmp_path / "run"), Progress()))


@pytest.mark.parametrize("failure", [TOO_LONG, Refusal(500)], ids=["overflow", "server error"])
def test_and_at_the_gate(server, tmp_path, failure):
    server.policy = harmful_notes(failure)
    run(sums(tmp_path / "p", server, exploration={"episodes": 10}), tmp_path / "run", WHOLE_RUN[:4])
    [(kept, losses)] = rows(tmp_path / "run", "SELECT kept, losses FROM gates")
    assert not kept and losses > 0


def test_no_gain_is_claimed_that_the_pairs_left_out_could_overturn(server, tmp_path):
    metrics = trained_then_tested(server, tmp_path, harmful_notes(Refusal(500)))
    [score] = metrics.scores
    assert score.left_out > 20 and score.gain > 0.9
    assert (score.verdict, metrics.overall.verdict) == ("unclear", "unclear") and score.interval[0] < 0


def test_a_bare_agent_that_overflows_on_most_cases_is_scored_on_all(server, tmp_path):
    def policy(body):
        card, answer = sum_on(body)
        if card is not None and card % 5:
            raise TOO_LONG
        return follower(body) if card is None else json.dumps({"answer": answer})

    server.policy = policy
    project = sums(tmp_path / "p", server, 20, exploration={"episodes": 20}, training={"iterations": 0})
    overall = measure([run(project, tmp_path / "run")]).overall
    [(short,)] = rows(tmp_path / "run", "SELECT count(*) FROM episodes WHERE pool = 'test' AND outcome = 'won'")
    assert (overall.instances, overall.base) == (20, short / 20) and 0 < short < 10


@pytest.mark.parametrize("mended", [True, False], ids=["mended", "finished"])
def test_a_task_that_drops_out_of_the_test_keeps_it_open(server, tmp_path, mended):
    down = "        import os\n        assert session.observation.text[-1] == '?' or not os.path.exists('down')\n"
    project = sums(tmp_path / "p", server, 12, tasks=TASKS[:2], driver=PLAIN_DRIVER.replace(STEP, STEP + down))
    run(project, tmp_path / "run", WHOLE_RUN[:4])
    (project / "down").touch()
    with pytest.raises(TrinityError, match="No test case of riddles could be played"):
        run(project, tmp_path / "run")
    paid = len(server.requests)
    if mended:
        (project / "down").unlink()
    metrics = measure([run(project, tmp_path / "run", finish=not mended)])
    assert len(server.requests) == paid
    assert (metrics.overall.instances, metrics.overall.verdict) == ((24, "better") if mended else (12, "unclear"))
    if not mended:
        (project / "down").unlink()
        asyncio.run(replay(verified(tmp_path / "run"), Progress()))


def test_a_member_that_overflows_loses_the_case_and_takes_it_from_nobody_else(server, tmp_path):
    def policy(body):
        if body["model"] == "parrot" and "What is" in last_text(body):
            raise TOO_LONG
        return teams.pool(body)

    server.policy = policy
    project = teams.write_team_project(tmp_path / "p", server.url, conductor={"rounds": 0})
    [test] = measure([run(project, tmp_path / "run", ["discover", "profile", "conductor"])]).runs[0].teams
    on_sums = {arm.name: arm.by_task["sum"] for arm in test.arms}
    assert (test.left_out, on_sums["parrot alone"], on_sums["adder alone"]) == (0, 0, 1)
