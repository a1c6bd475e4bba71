"""Coded worlds, from the design to the training episodes."""

import base64
import io
import json

import pytest
from PIL import Image

from tests.support.author import AXIS, DOTS, WORLD, Author, coding_project, example, in_turn, module, world
from tests.support.projects import DRIVER, PLAIN_DRIVER, SEQUENTIAL, TASKS, rows, run, trinity
from tests.support.server import nonsense
from trinity.reports.metrics import measure
from trinity.runtime.watchdog import Halted
from trinity.stages.pipeline.stages import WHOLE_RUN

TRAIN = WHOLE_RUN[:4]
ALWAYS_WON = WORLD.replace("action == state", "True")
SHOUTING = WORLD.replace('{b}?"', '{b}?!!"')
RULE = "def run(inputs, carry):\n    return '!!' in inputs['plays'][0]['steps'][0]['text'] and 'It shouts.', None"
NO_MODULE = module(examples=[example("1 + 2", "It is 4.")] * 2)


def train(server, tmp_path, author, training=None, **tables):
    """Under this protocol every task's turn begins with a world, which is screened in only three episodes."""
    server.policy = author
    project = coding_project(tmp_path / "p", server.url, training=SEQUENTIAL | (training or {}), **tables)
    return run(project, tmp_path / "run", TRAIN)


def problems(folder):
    return [problem for (problem,) in rows(folder, "SELECT problem FROM worlds ORDER BY address")]


def result(folder):
    return json.loads((folder / "train/training-complete.json").read_text())


def test_a_task_with_no_axes_and_no_starter_gains_from_a_written_world_and_module(server, tmp_path):
    server.policy = Author()
    folder = run(coding_project(tmp_path / "p", server.url, tasks=[TASKS[0], TASKS[2]]), tmp_path / "run")
    assert [score.verdict for score in measure([folder]).scores] == ["better", "better"]
    assert [file.read_text() for file in folder.glob("train/worlds/drill-*.py")] == [WORLD]
    assert "Drill" in server.policy.asked["hook"][0]
    assert trinity("verify", folder, "--replay").returncode == 0


def test_a_repair_reads_the_failed_audit_and_what_its_own_script_printed(server, tmp_path):
    author = Author(trial=in_turn(world(ALWAYS_WON, trial="print(6 * 7, object()); 1 / 0"), world()))
    folder = train(server, tmp_path, author)
    assert "'wrong route loses' failed" in problems(folder)[0] and problems(folder)[1:] == [None]
    repair = author.asked["trial"][1]
    assert ALWAYS_WON in repair and "wrong route loses" in repair
    assert "42 <object object>\nZeroDivisionError" in repair


def test_a_repair_that_swaps_the_puzzle_is_out_of_scope(server, tmp_path):
    folder = train(server, tmp_path, Author(trial=in_turn(world(ALWAYS_WON), world(SHOUTING), world())))
    assert "'repair in scope' failed" in problems(folder)[1] and problems(folder)[2] is None


def test_at_the_attempt_limit_the_node_learns_from_practice(server, tmp_path):
    author = Author(trial=lambda _: world(ALWAYS_WON))
    folder = train(server, tmp_path, author, training={"world_attempts": 2})
    assert len(author.asked["trial"]) == 2 and all(problems(folder))
    assert rows(folder, "SELECT module, kept FROM gates") == [("adder", True)]


def test_a_world_that_is_too_hard_moves_one_axis_and_is_rewritten_when_no_move_is_left(server, tmp_path):
    hard = WORLD.replace("Drill", "Exam")
    idea = {"name": "drill", "idea": "Add.", "axes": [AXIS | {"start": 80}]}
    author = Author(axes=lambda _: idea, trial=in_turn(world(hard), world()))
    folder = train(server, tmp_path, author)
    tried = rows(folder, "SELECT design->>'top', source, screening_wins FROM worlds ORDER BY address")
    assert tried == [("80", hard, 0), ("40", hard, 0), ("40", WORLD, 1)]
    assert 'text="Exam: What is' in author.asked["trial"][1]


def test_a_reviewer_in_a_fresh_context_can_send_a_world_back(server, tmp_path):
    verdicts = in_turn(
        {"reason": "It shouts.", "needs_capability": False}, {"reason": "Fine.", "needs_capability": True}
    )
    author = Author(trial=in_turn(world(SHOUTING), world(idea="Add quietly.")), needs_capability=verdicts)
    folder = train(server, tmp_path, author)
    assert problems(folder) == ["the audit 'needs the capability' failed: It shouts.", None]
    assert "It shouts." in author.asked["trial"][1] and "It shouts." not in author.asked["needs_capability"][1]
    assert "The design: Add quietly." in author.asked["needs_capability"][1]
    assert rows(folder, "SELECT DISTINCT role FROM calls WHERE reply LIKE '%needs_capability%'") == [("reviewer",)]


def two_worlds(server, tmp_path, rule, second):
    """The first world is sent back by the reviewer. Its repair offers a rule, and the next iteration builds another."""
    author = Author(
        trial=in_turn(
            world(SHOUTING), world(skill="Speak softly.", rule_description="quiet", rule_source=rule), second, world()
        ),
        needs_capability=lambda text: {"reason": "Heard.", "needs_capability": "!!" not in text},
        hook=lambda _: NO_MODULE,
    )
    tasks = [TASKS[0], TASKS[0] | {"id": "more sums"}]
    return author, train(server, tmp_path, author, tasks=tasks, training={"iterations": 2})


def test_learnt_skills_and_rules_carry_to_later_worlds(server, tmp_path):
    author, folder = two_worlds(server, tmp_path, RULE, world(SHOUTING))
    assert problems(folder)[2] == "the audit 'learnt: quiet' failed: It shouts."
    assert "Speak softly." in author.asked["axes"][1] and "no module came of it" in author.asked["axes"][1]
    assert "Speak softly." in author.asked["trial"][2] and "learnt rule: quiet" in author.asked["trial"][2]


def test_a_learnt_rule_cannot_waive_an_audit(server, tmp_path):
    _, folder = two_worlds(server, tmp_path, RULE, world(ALWAYS_WON))
    assert result(folder)["rules"] and "'wrong route loses' failed" in problems(folder)[2]


def test_a_rule_that_refuses_a_sound_world_is_not_kept(server, tmp_path):
    _, folder = two_worlds(server, tmp_path, "def run(inputs, carry): return 'No.', None", world())
    assert result(folder)["rules"] == [] and problems(folder)[2] is None


def test_a_worlds_images_reach_the_actor_the_reviewer_and_the_ledger(server, tmp_path):
    base, turn = Author(trial=lambda _: world(DOTS)), iter(range(1000))

    def policy(body):
        content = body["messages"][-1]["content"]
        if isinstance(content, list) and "How many dots?" in content[-1]["text"][-20:]:
            return json.dumps({"answer": dots(content[0]) + bool(next(turn) % 3)})
        return base(body)

    folder = train(server, tmp_path, policy)
    assert problems(folder) == [None]
    [review] = [body for body in server.requests if "needs_capability" in str(body["response_format"])]
    assert [part["type"] for part in review["messages"][-1]["content"]] == ["image_url"] * 3 + ["text"]
    assert rows(folder, "SELECT count(*) FROM artifacts WHERE data::VARCHAR LIKE '_x89PNG%'") == [(8,)]


def dots(part):
    image = Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))
    return image.getchannel("R").histogram()[255]


def test_the_drivers_build_contract_reaches_the_evolver_the_creator_and_the_reviewer(server, tmp_path):
    driver = PLAIN_DRIVER.replace(
        "def unused(self, world):", "def build_contract(self, world):\n        return 'Be brief.'"
    )
    train(server, tmp_path, author := Author(), driver=driver)
    assert all("Be brief." in author.asked[mark][0] for mark in ("axes", "trial", "needs_capability"))


def test_where_a_driver_has_axes_the_evolver_chooses_the_kind_of_world(server, tmp_path):
    for kind, names in (("tuned", {None}), ("coded", {"drill"})):
        (tmp_path / kind).mkdir()
        folder = train(server, tmp_path / kind, Author(world=in_turn({"world": kind})), driver=DRIVER)
        assert {name for (name,) in rows(folder, "SELECT name FROM worlds")} == names


def test_a_design_with_no_control_is_asked_for_again(server, tmp_path):
    ideas = [{"name": "drill", "idea": "Add.", "axes": [AXIS | {"start": start}]} for start in (20, 40)]
    author = Author(axes=in_turn(*ideas))
    assert problems(train(server, tmp_path, author)) == [None]
    assert "so that an easier control exists" in author.asked["axes"][1]


def test_an_author_that_never_writes_a_usable_module_halts_training(server, tmp_path):
    server.policy = nonsense
    project = coding_project(tmp_path / "p", server.url, tasks=TASKS, training=SEQUENTIAL)
    with pytest.raises(Halted, match="the id must start with a letter"):
        run(project, tmp_path / "run")
    assert measure([tmp_path / "run"]).overall is None
