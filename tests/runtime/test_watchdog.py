"""A set-up that cannot work stops the run early, with its cause, and the same command goes on once it is mended."""

import asyncio
import json
import time

import pytest

from tests.support.author import Author, coding_project
from tests.support.projects import RESULTS, rows, run, write_project
from tests.support.server import Raw, Refusal, completion, follower, schema_of
from trinity.core.errors import BadInput, TrinityError
from trinity.core.progress import Progress
from trinity.ledger.run import stages_in, verified
from trinity.reports.metrics import measure
from trinity.stages.pipeline.replay import replay

REFUSAL = json.dumps({"choices": [{"message": {"content": None, "refusal": "Not with this policy."}}]})


def fail(error):
    raise error


FAULTS = {
    "Not with this policy": lambda: fail(Raw(REFUSAL)),
    "the prompt is too long": lambda: fail(Refusal(400, "the prompt is too long")),
    "timeout_seconds": lambda: time.sleep(3),
    "cut off at max_tokens": lambda: fail(Raw(completion("Let me think", "length"))),
    "I would rather not": lambda: "I would rather not.",
}


def fields_of(body):
    return schema_of(body)["properties"].keys()


@pytest.mark.parametrize("cause", FAULTS)
def test_an_author_that_never_answers_stops_the_run_before_training(reference, server, tmp_path, cause):
    server.policy = lambda body: follower(body) if fields_of(body) & {"answer", "ok"} else FAULTS[cause]()
    project = write_project(tmp_path / "p", server.url, model={"retries": 0, "timeout_seconds": 2})
    with pytest.raises(TrinityError, match=f"(?s)The author gave no usable answer.*{cause}.*same command"):
        run(project, tmp_path / "run")
    assert stages_in(tmp_path / "run")[-1] == "analyse" and cause in str(measure([tmp_path / "run"]).warnings)

    server.policy = follower
    metrics = measure([run(write_project(project, server.url), tmp_path / "run")])
    for file in RESULTS:
        assert (tmp_path / "run" / file).read_text() == (reference.run / file).read_text()
    assert metrics.model_usage.calls == len(server.requests) and "usable answer" not in str(metrics.warnings)


def writes_fail_below(tokens, author):
    """A server with a small context, which only the request for a module is too large for."""

    def policy(body):
        if "looks" in fields_of(body) and body["max_tokens"] > tokens:
            raise Refusal(400, "that would exceed the context")
        return author(body)

    return policy


@pytest.mark.parametrize("iterations", [1, 9])
def test_training_stops_when_no_module_can_be_written_and_goes_on_with_other_settings(server, tmp_path, iterations):
    server.policy = writes_fail_below(40, Author())
    training = {"iterations": iterations, "world_attempts": 0}
    project, out = coding_project(tmp_path / "p", server.url, training=training), tmp_path / "run"
    with pytest.raises(TrinityError, match=r"asked to change the harness.*exceed the context"):
        run(project, out)
    assert rows(out, "SELECT count(*) FROM calls WHERE outcome = 'refused'") == [(min(iterations, 3),)]

    with pytest.raises(BadInput, match="seed was 0"):
        run(coding_project(project, server.url, training=training, seed=1), out, ["train"])
    coding_project(project, server.url, training=training, authoring={"max_tokens": 40})
    run(project, out, ["train"])
    assert measure([run(project, out)]).overall.verdict == "better"
    assert rows(out, "SELECT count(*) FROM calls WHERE stage = 'analyse' AND attempt > 1") == [(0,)]
    asyncio.run(replay(verified(out), Progress()))
    with pytest.raises(BadInput, match="max_tokens was 40"):
        run(coding_project(project, server.url, training=training, authoring={"max_tokens": 30}), out, ["train"])


def test_what_a_halted_stage_paid_for_is_not_bought_again(server, tmp_path):
    server.policy = writes_fail_below(0, author := Author())
    project = coding_project(tmp_path / "p", server.url, limits={"concurrency": 1})
    with pytest.raises(TrinityError, match="asked to change the harness"):
        run(project, tmp_path / "run")
    server.policy = author
    assert measure([run(project, tmp_path / "run")]).overall.verdict == "better"
    twice = "SELECT address FROM calls WHERE outcome = 'replied' GROUP BY 1 HAVING count(*) > 1"
    assert rows(tmp_path / "run", twice) == [] and len(author.asked["trial"]) == 1
    assert rows(tmp_path / "run", "SELECT count(*) FROM worlds") == [(1,)]
    asyncio.run(replay(verified(tmp_path / "run"), Progress()))


def test_a_halted_training_can_be_finished_as_it_is(server, tmp_path):
    server.policy = writes_fail_below(0, Author())
    project = coding_project(tmp_path / "p", server.url, training={"world_attempts": 0})
    with pytest.raises(TrinityError, match="asked to change the harness"):
        run(project, tmp_path / "run")
    metrics = measure([run(project, tmp_path / "run", finish=True)])
    assert metrics.runs[0].unhelped_tasks == [] and "exceed the context" in str(metrics.warnings)


def test_a_router_that_is_down_stops_the_run_before_any_test_case(finished, project, server, tmp_path):
    # An actor that is always wrong lets no tryout settle the choice.
    server.policy = lambda body: fail(Refusal(400)) if "harness" in fields_of(body) else '{"answer": 0}'
    with pytest.raises(TrinityError, match="The author gave no usable answer"):
        run(project, tmp_path / "new", ["route"], source=finished)
    assert rows(tmp_path / "new", "SELECT DISTINCT pool FROM episodes WHERE stage = 'route'") == [("practice",)]
    server.policy = follower
    again = measure([run(project, tmp_path / "new", ["route"], source=finished)])
    assert (again.scores, again.warnings) == (measure([finished]).scores, [])


@pytest.mark.parametrize("episodes", [5, 200])
def test_an_actor_that_is_always_cut_off_stops_exploration_and_goes_on_with_more_tokens(server, tmp_path, episodes):
    def policy(body):
        short = "answer" in fields_of(body) and body["max_tokens"] < 30
        return FAULTS["cut off at max_tokens"]() if short else follower(body)

    server.policy, tables = policy, {"exploration": {"episodes": episodes}, "limits": {"concurrency": 4}}
    with pytest.raises(TrinityError, match=r"The actor finished none.*cut off at max_tokens"):
        run(write_project(tmp_path / "p", server.url, **tables), tmp_path / "run")
    assert len(server.requests) <= 3 * min(2 * episodes, 24)
    metrics = measure([run(write_project(tmp_path / "p", server.url, agent={"max_tokens": 30}), tmp_path / "run")])
    assert metrics.overall.verdict == "better" and metrics.model_usage.calls == len(server.requests)
    asyncio.run(replay(verified(tmp_path / "run"), Progress()))
