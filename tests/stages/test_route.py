"""Plans, skills and arms."""

import json
import re

import pytest

from tests.support.author import Author, coding_project, prompt_of
from tests.support.projects import DRIVER, TASKS, rows, run, trinity, write_project
from tests.support.server import INPUT_TOKENS, Raw, completion, follower, schema_of
from trinity.config.plan import load_plan
from trinity.core.errors import BadInput
from trinity.ledger.run import WHOLE_RUN
from trinity.reports.metrics import measure
from trinity.stages.route.arms import held_out

ALL_ARMS = ["random", "oracle", "skills-only", "modules-only", "ablations", "equal-tokens"]


def with_plan(reference, project, tmp_path, task=None, **changes):
    """Routes the reference run's training by an edited copy of its own plan."""
    plan = json.loads((reference.run / "route/routing-plan-train.json").read_text())
    plan["tasks"] = [plan["tasks"][0] | (task or {})]
    (tmp_path / "plan.json").write_text(json.dumps(plan | changes))
    given = {"plan": load_plan(tmp_path / "plan.json")}
    return run(project, tmp_path / "run", ["route"], source=reference.run, given=given)


def test_a_generated_plan_can_be_handed_back_and_gives_the_same_scores(reference, project, tmp_path):
    [again], first = measure([with_plan(reference, project, tmp_path)]).scores, measure([reference.run]).scores[0]
    assert again.model_dump(exclude={"p_value"}) == first.model_dump(exclude={"p_value"})


def test_a_planned_task_may_have_a_world_and_a_description_of_its_own(reference, project, server, tmp_path):
    task = {"taskId": "huge", "world": {"kind": "sum", "top": 10**6}, "publicTask": "Huge sums."}
    folder = with_plan(reference, project, tmp_path, task)
    assert [(score.task_id, score.instances, score.trained) for score in measure([folder]).scores] == [("huge", 12, 1)]
    assert rows(folder, "SELECT count(*) FROM events WHERE kind = 'public-task' AND payload LIKE '%Huge sums.%'") == [
        (1,)
    ]
    assert '"maximum":1999998' in prompt_of(server.requests[-1])
    assert trinity("verify", folder, "--replay").returncode == 0


def test_the_model_call_budget_ends_an_episode_in_both_arms(reference, project, server, tmp_path):
    server.policy = lambda body: "junk" if "answer" in schema_of(body)["properties"] else follower(body)
    folder = with_plan(reference, project, tmp_path, {"modelCallBudget": 2})
    [(calls, reason, count)] = rows(
        folder, "SELECT calls, reason, count(*) FROM episodes WHERE pool = 'test' GROUP BY ALL"
    )
    assert (calls, count) == (2, 24) and "the budget of model calls ran out" in reason


@pytest.mark.parametrize(
    ("task", "changes", "told"),
    [
        ({"budget": 0}, {}, r"tasks.0.budget: Input should be greater than or equal to 1\.$"),
        ({"modelCallBudget": 1.5}, {}, "modelCallBudget: Input should be a valid integer"),
        ({"benchmarkId": "big sums"}, {}, "has no train task 'big sums'"),
        ({"preparationWorlds": [{"instance": {"seed": 1}}]}, {}, "at least 5 items"),
        ({}, {"candidates": ["0123456789ab"]}, "this training run has no harness '0123456789ab'"),
        ({}, {"format": "trinity-routing-plan-v2"}, "trinity-routing-plan-v1"),
        ({}, {"skillDirectory": "nowhere"}, "there is no folder"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_faulty_plan_is_refused_before_anything_is_written(reference, project, server, tmp_path, task, changes, told):
    with pytest.raises(BadInput, match=told):
        with_plan(reference, project, tmp_path, task, **changes)
    assert server.requests == [] and not (tmp_path / "run").exists()


def test_a_test_case_cannot_be_a_preparation_world(reference, project, server, tmp_path):
    cases = json.loads((reference.run / "discover/handoff.json").read_text())["pools"]["sums"]["test"]
    worlds = [{"instance": case["instance"]} for case in cases[:5]]
    with pytest.raises(BadInput, match="one is a test case"):
        with_plan(reference, project, tmp_path, {"preparationWorlds": worlds})
    assert server.requests == []


def test_a_supplied_skill_reaches_the_trained_arm_alone(reference, project, server, tmp_path):
    [(harness,)] = rows(reference.run, "SELECT harness FROM choices WHERE task = 'sums'")
    (tmp_path / "skills").mkdir()
    (tmp_path / f"skills/sums.{harness}.md").write_text("Trust the note.")
    with_plan(reference, project, tmp_path, skillDirectory="skills")
    acted = [str(body) for body in server.requests if "answer" in schema_of(body)["properties"]]
    assert len(acted) == 24 and all(("Trust the note." in text) == ("Note:" in text) for text in acted)


def wary(author):
    """An actor that follows a note on only two cards in three, unless a skill tells it to."""

    def policy(body):
        card = re.search(r"Card #(\d+)", prompt_of(body))
        if "answer" in schema_of(body)["properties"] and card and int(card[1]) % 3 == 0 and "Trust" not in str(body):
            return '{"answer": 0}'
        return author(body)

    return policy


def skilled_run(server, tmp_path, notes, **evaluation):
    server.policy = wary(author := Author(notes=lambda _: {"notes": notes}))
    training = {"world_attempts": 0, "gate_pairs": 30}
    project = coding_project(tmp_path / "p", server.url, training=training, evaluation={"instances": 20} | evaluation)
    return author, run(project, tmp_path / "run")


def test_a_skill_is_prepared_on_five_practice_cases_and_frozen_before_the_test(server, tmp_path):
    author, folder = skilled_run(server, tmp_path, "Trust the note.", arms=["skills-only", "modules-only"])
    success = {arm.name: arm.against_bare.overall.trained for arm in measure([folder]).arms}
    assert success["skills only"] < 0.1 < success["modules only"] < success["routed"] == 1
    assert [file.read_text() for file in folder.glob("route/skills/sums.*.md")] == ["Trust the note."]
    cards = set(re.findall(r"Card #\d+", author.asked["notes"][0]))
    assert cards == set(
        re.findall(r"Card #\d+", str(rows(folder, "SELECT trajectory FROM episodes WHERE stage = 'explore'")))
    )
    [(frozen, first)] = rows(
        folder,
        "SELECT max(seq) FILTER (kind IN ('plan', 'choice', 'skill')), "
        "min(seq) FILTER (kind = 'call' AND (payload->>'address') LIKE 'route/task=%role=actor%') "
        "FROM events WHERE stage = 'route'",
    )
    assert len(cards) == 5 and frozen < first


def test_a_skill_that_does_not_help_in_preparation_is_not_used(server, tmp_path):
    _, folder = skilled_run(server, tmp_path, "Smile.")
    assert rows(folder, "SELECT count(*) FROM prompts WHERE text LIKE '%Smile.%' AND address LIKE 'route/task=%'") == [
        (0,)
    ]


def test_a_skill_that_only_recites_its_own_cases_is_not_used(server, tmp_path):
    def policy(body):
        """The actor ignores two notes in three, unless its skill names the card."""
        card = "answer" in schema_of(body)["properties"] and re.search(r"#(\d+)", prompt_of(body))
        ignores = card and int(card[1]) % 3 and card[0] not in body["messages"][0]["content"]
        return '{"answer": 0}' if ignores else author(body)

    server.policy, author = policy, Author(notes=lambda text: {"notes": " ".join(re.findall(r"#\d+", text))})
    training = {"world_attempts": 0, "gate_pairs": 40}
    folder = run(coding_project(tmp_path / "p", server.url, training=training), tmp_path / "run")
    assert author.asked["notes"] and not [*folder.glob("route/skills/*")]


def test_every_arm_plays_the_same_cases_and_none_is_paid_for_twice(reference, server, tmp_path):
    def counted(body):
        """Tokens are the prompt's length, so a note costs some."""
        raise Raw(completion(follower(body)).replace(str(INPUT_TOKENS), str(len(str(body["messages"])))))

    server.policy = counted
    project = write_project(tmp_path / "p", server.url, evaluation={"instances": 12, "arms": ALL_ARMS})
    folder = run(project, tmp_path / "run", ["route"], source=reference.run)
    metrics = measure([folder])
    arms = {arm.name: arm for arm in metrics.arms}
    sums = {name: arm.against_bare.tasks["sums"] for name, arm in arms.items()}
    assert {score.instances for score in sums.values()} == {12}
    assert {name for name, score in sums.items() if score.trained == 1} == {
        *("routed", "modules only", "oracle (hindsight)", "oracle (held out)")
    }
    assert sums["without calculator"].gain == sums["skills only"].gain == 0 < sums["random routing"].gain < 1
    assert [name for name, arm in arms.items() if arm.hindsight] == ["oracle (hindsight)"]
    assert [*arms["without calculator"].against_routed.tasks] == ["sums", "big sums"]
    assert arms["bare"].tokens < arms["routed"].tokens <= arms["bare at equal tokens"].tokens
    assert metrics.overall == arms["routed"].against_bare.overall
    # The reference's server counts the same tokens for every call.
    assert metrics.overall.cost_ratio > 1
    assert metrics.overall.model_copy(update={"cost_ratio": 1}) == measure([reference.run]).overall
    # Both candidates' tryouts, the two main arms, and a second thought at equal tokens with its first answer.
    assert len(server.requests) == 2 * 12 + 5 * 12 + 2 * 12 * 2
    assert "bare at equal tokens" in trinity("metrics", folder).stdout
    assert trinity("verify", folder, "--replay").returncode == 0


def test_the_held_out_oracle_is_never_scored_where_it_was_chosen():
    class Game(int):
        value = property(bool)

    evens, odds = ([Game(place % 2 == half) for place in range(6)] for half in (0, 1))
    assert sum(held_out([evens, odds])) == 0


def test_cohorts_have_their_own_scores(reference):
    cohorts = measure([reference.run]).cohorts
    assert [(name, score.instances, round(score.gain, 1)) for name, score in cohorts.items()] == [
        ("train", 24, 0.5),
        ("unseen", 12, 1.0),
    ]


def test_a_marker_in_every_test_instance_and_unseen_task_is_in_no_request_before_training_is_sealed(server, tmp_path):
    driver = (
        DRIVER.replace('f"Card #{tag}', 'mark(world, instance) + f"Card #{tag}')
        + """
import json, pathlib

def mark(world, instance):
    secret = pathlib.Path("secret.json")
    return "MARKER " * (world.get("mark") == "MARKER" or secret.exists() and instance in json.loads(secret.read_text()))

Quiz.initial_state = lambda self, world, instance: [world, instance]
"""
    )
    unseen = {"id": "MARKER", "description": "MARKER", "cohort": "unseen", "domain": "MARKER"}
    tasks = [*TASKS[:2], unseen | {"options": TASKS[2]["options"] | {"mark": "MARKER"}}]
    server.policy = Author(world=lambda text: {"world": "tuned" if "Task: riddles" in text else "coded"})
    tables = {"authoring": {"proposers": 2, "review_rounds": 1}, "training": {"iterations": 2, "starters": True}}
    project = coding_project(tmp_path / "p", server.url, driver=driver, tasks=tasks, **tables)
    run(project, tmp_path / "run", ["discover"])
    pools = json.loads((tmp_path / "run/discover/handoff.json").read_text())["pools"]
    (project / "secret.json").write_text(
        json.dumps([case["instance"] for each in pools.values() for case in each["test"]])
    )

    run(project, tmp_path / "run", WHOLE_RUN[:4])
    assert len(server.requests) > 50 and "MARKER" not in str(server.requests)
    run(project, tmp_path / "run")
    tested = rows(tmp_path / "run", "SELECT trajectory FROM episodes WHERE pool = 'test'")
    assert len(tested) >= 36 and all("MARKER" in trajectory for (trajectory,) in tested)
