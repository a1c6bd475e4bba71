import json
import re
import shutil

import pytest

from tests.support.projects import COUNTDOWN, DRIVER, SEQUENTIAL, TASKS, rows, run, trinity, write_project
from tests.support.server import INPUT_TOKENS, Refusal, follower, nonsense, schema_of
from trinity.core.errors import BadInput, LimitReached, TrinityError
from trinity.ledger.run import WHOLE_RUN
from trinity.reports.metrics import measure


def tags(texts):
    return set(re.findall(r"Card #(\d+)", str(texts)))


def test_a_module_that_helps_is_kept_carries_to_an_unseen_task_and_claims_nothing_elsewhere(reference):
    metrics = measure([reference.run])
    delivered = {(each.harness, *each.tasks) for each in metrics.runs[0].search.deliveries}
    assert delivered == {("calculator", "sums"), ("bare", "riddles")}
    verdicts = {score.task_id: (score.verdict, score.modules_heard) for score in metrics.scores}
    helped = ("better", {"calculator": 12})
    assert verdicts == {"sums": helped, "riddles": ("unclear", {}), "big sums": helped}
    assert metrics.overall.verdict == "better"


def test_the_accounts_equal_the_servers_tally(reference):
    usage = measure([reference.run]).model_usage
    assert (usage.calls, usage.input_tokens) == (len(reference.requests), len(reference.requests) * INPUT_TOKENS)
    assert set(usage.by_role) == {"actor", "author", "reviewer"}


def test_test_instances_and_unseen_tasks_reach_no_prompt_before_the_route_stage(reference):
    secret = tags(rows(reference.run, "SELECT trajectory FROM episodes WHERE pool = 'test'"))
    early = rows(reference.run, "SELECT text FROM prompts WHERE address NOT LIKE 'route/%'")
    assert len(secret) == 36 and tags(early) and not secret & tags(early)
    assert "big sums" not in str(early)


def test_authors_and_the_router_read_no_gate_or_test_instance(reference):
    secret = tags(rows(reference.run, "SELECT trajectory FROM episodes WHERE pool IN ('gate', 'test')"))
    read = tags(rows(reference.run, "SELECT text FROM prompts WHERE address NOT LIKE '%role=actor%'"))
    assert read and not read & secret


def test_every_choice_is_recorded_before_any_test_episode_is_paid_for(reference):
    [(last_choice, first_call)] = rows(
        reference.run,
        "SELECT max(seq) FILTER (kind = 'choice'), min(seq) FILTER (kind = 'call' AND (payload->>'role') = 'actor' "
        "AND (payload->>'address') NOT LIKE '%/tryout=%') FROM events WHERE stage = 'route'",
    )
    assert last_choice < first_call


def test_a_proposal_quotes_what_really_happened(server, tmp_path):
    project = write_project(tmp_path / "p", server.url, tasks=TASKS[:1], training=SEQUENTIAL)
    out = run(project, tmp_path / "run", WHOLE_RUN[:4])
    [change, *_] = json.loads((out / "train/training-complete.json").read_text())["changes"]
    played = dict(rows(out, "SELECT address, trajectory FROM episodes"))
    assert change["evidence"]
    for quote in change["evidence"]:
        assert json.loads(played[quote["episode"]])[quote["step"] - 1]["observation"]["text"] in quote["text"]


def test_a_driver_with_only_reset_and_step_runs_through_all_stages(server, tmp_path):
    tasks = [{"id": "down"}, {"id": "again", "cohort": "unseen"}]
    project = write_project(tmp_path / "p", server.url, driver=COUNTDOWN, tasks=tasks, training=SEQUENTIAL)
    metrics = measure([run(project, tmp_path / "run")])
    assert [score.instances for score in metrics.scores] == [2, 2]
    assert "only 2 distinct test cases" in str(metrics.warnings) and "down has 1 gate cases" in str(metrics.warnings)


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_valid_nonsense_completes_the_run_and_no_gain_is_claimed(server, tmp_path, provider):
    server.policy = nonsense
    metrics = measure([run(write_project(tmp_path / "p", server.url, model={"provider": provider}), tmp_path / "run")])
    assert [score.verdict for score in [*metrics.scores, metrics.overall]] == ["unclear"] * 4


def test_an_invalid_choice_falls_back_to_the_bare_agent(finished, project, server, tmp_path):
    # An actor that is always wrong lets no tryout settle the choice.
    server.policy = lambda body: (
        '{"harness": "magic"}' if "harness" in schema_of(body)["properties"] else '{"answer": 0}'
    )
    metrics = measure([run(project, tmp_path / "new", ["route"], source=finished)])
    # Practice has settled `sums`, so the router is not asked about it.
    assert [score.harness for score in metrics.scores] == ["calculator", "bare", "bare"]
    assert any("no usable choice for big sums" in warning for warning in metrics.warnings)


def test_stages_one_by_one_in_separate_folders_give_the_same_results_and_are_counted_once(reference, project, tmp_path):
    source = None
    for name in WHOLE_RUN:
        source = run(project, tmp_path / name, [name], source=source)
    together, whole = measure([tmp_path / name for name in WHOLE_RUN]), measure([reference.run])
    assert (together.scores, together.model_usage) == (whole.scores, whole.model_usage)


@pytest.mark.parametrize("name", ["route", "explore-unseen"])
def test_unseen_tasks_wait_for_sealed_training(finished, project, name):
    for stage in ("route", "train"):
        shutil.rmtree(finished / stage)
    with pytest.raises(BadInput, match="needs a sealed train stage"):
        run(project, finished, [name])


def test_a_longer_test_keeps_the_first_cases_and_adds_unused_ones(finished, server, tmp_path):
    project = write_project(tmp_path / "p", server.url, evaluation={"instances": 20})
    run(project, tmp_path / "new", ["route"], source=finished)
    tested = "SELECT DISTINCT case_id FROM episodes WHERE pool = 'test'"
    old, new = set(rows(finished, tested)), set(rows(tmp_path / "new", tested))
    assert old < new and len(new) == 60
    assert not new & set(rows(finished, "SELECT case_id FROM episodes WHERE pool <> 'test'"))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"model": {"model": "other"}}, 'actor.model was "m" and is now "other"'),
        ({"driver": DRIVER + "# edited"}, "tasks.sums.driver code was"),
        ({"agent": {"max_tokens": 20, "system_prompt": "New."}}, "agent.sums.system_prompt was null"),
        ({"training": {"max_episodes": 30, "world_attempts": 2}}, "training.world_attempts was 5 and is now 2"),
    ],
)
def test_a_single_stage_refuses_a_changed_project_by_name(finished, server, tmp_path, change, named):
    with pytest.raises(BadInput, match=named):
        run(write_project(tmp_path / "p", server.url, **change), finished, ["route"])
    assert server.requests == [] and measure([finished]).overall


def test_a_mistake_that_cost_nothing_can_be_fixed_in_place(server, tmp_path):
    def policy(body):
        if body["model"] == "typo":
            raise Refusal(404, "no such model")
        return follower(body)

    server.policy = policy
    with pytest.raises(TrinityError, match="no such model"):
        run(write_project(tmp_path / "p", server.url, tasks=TASKS[:1], model={"model": "typo"}), tmp_path / "run")
    out = run(write_project(tmp_path / "p", server.url, tasks=TASKS[:1]), tmp_path / "run")
    assert measure([out]).overall.verdict == "better"


def test_a_moved_run_replays_without_its_project_or_its_model(server, tmp_path):
    project = write_project(tmp_path / "p", server.url, driver="from quiz import *", tasks=TASKS[::2])
    (project / "quiz.py").write_text(DRIVER)
    moved = shutil.move(run(project, tmp_path / "run"), tmp_path / "elsewhere")
    shutil.rmtree(project)
    paid = len(server.requests)
    result = trinity("verify", moved, "--replay")
    assert (result.returncode, len(server.requests)) == (0, paid), result.stderr
    assert "the results are the same" in result.stdout


def test_a_run_that_was_finished_early_replays(server, tmp_path):
    project = write_project(tmp_path / "p", server.url, limits={"max_calls": 105})
    with pytest.raises(LimitReached):
        run(project, tmp_path / "run")
    run(project, tmp_path / "run", finish=True)
    assert trinity("verify", tmp_path / "run", "--replay").returncode == 0


def test_replay_fails_where_the_environment_now_judges_otherwise(server, tmp_path):
    driver = DRIVER.replace("success=action == session.state", "success=open('mood').read() == 'kind'")
    project = write_project(tmp_path / "p", server.url, driver=driver, tasks=TASKS[:1])
    (project / "mood").write_text("kind")
    run(project, tmp_path / "run", ["discover", "explore"])
    (project / "mood").write_text("harsh")
    result = trinity("verify", tmp_path / "run", "--replay")
    assert result.returncode == 1 and 'outcome was "won" and is now "lost"' in result.stderr
