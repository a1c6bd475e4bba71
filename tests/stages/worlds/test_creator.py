"""Tuned and coded worlds, from the design to the training episodes."""

import base64
import contextlib
import io
import json
import math
from types import SimpleNamespace

import pytest
from PIL import Image

from tests.support.author import AXIS, DOTS, WORLD, Author, coding_project, in_turn, world
from tests.support.one_stage import in_stage, world_request
from tests.support.projects import DRIVER, PLAIN_DRIVER, SEQUENTIAL, TASKS, rows, run, trinity
from tests.support.server import follower, schema_of
from trinity.ledger.run import WHOLE_RUN
from trinity.reports.metrics import measure
from trinity.runtime.watchdog import Halted
from trinity.stages.pipeline.exports import export_of
from trinity.stages.train.worlds.creator import CreatorMemory, NoWorld, WorldChecks
from trinity.stages.train.worlds.design_creator import DesignCreator

CHECKS = WorldChecks(shortcuts=True, review=True, validation=False)
ALWAYS_WON = WORLD.replace("action == state", "True")
SHOUTING = WORLD.replace('{b}?"', '{b}?!!"')
RULE = "def run(inputs, carry):\n    return '!!' in inputs['plays'][0]['steps'][0]['text'] and 'It shouts.', None"


def build(server, tmp_path, author, count=1, **tables):
    """Build `count` worlds, one after the other. Returns all their attempts, and what the Creator kept."""

    async def work(context):
        memory, attempts = CreatorMemory(), []
        for number in range(count):
            creator = DesignCreator(await world_request(context, CHECKS, number), memory, math.inf)
            with contextlib.suppress(NoWorld):
                await creator.build()
            attempts += creator.versions
        return SimpleNamespace(attempts=attempts, problems=[each.problem for each in attempts], rules=memory.rules)

    server.policy = author
    return in_stage(coding_project(tmp_path / "p", server.url, **tables), work)


def test_a_task_with_no_axes_and_no_starter_gains_from_a_written_world_and_module(server, tmp_path):
    server.policy = Author()
    project = coding_project(tmp_path / "p", server.url, tasks=[TASKS[0], TASKS[2]], training=SEQUENTIAL)
    folder = run(project, tmp_path / "run")
    assert [score.verdict for score in measure([folder]).scores] == ["better", "better"]
    assert [file.read_text() for file in folder.glob("train/worlds/drill-*.py")] == [WORLD]
    assert rows(folder, "SELECT name, design->>'top', source, screening_wins, problem FROM worlds") == [
        ("drill", "40", WORLD, 1, None)
    ]
    assert rows(folder, "SELECT DISTINCT role FROM calls WHERE reply LIKE '%needs_capability%'") == [("reviewer",)]
    assert "Drill" in server.policy.asked["hook"][0]
    assert trinity("verify", folder, "--replay").returncode == 0


def test_a_repair_reads_the_failed_audit_and_what_its_own_script_printed(server, tmp_path):
    author = Author(trial=in_turn(world(ALWAYS_WON, trial="print(6 * 7, object()); 1 / 0"), world()))
    first, second = build(server, tmp_path, author).problems
    assert "'wrong route loses' failed" in first and second is None
    repair = author.asked["trial"][1]
    assert ALWAYS_WON in repair and "wrong route loses" in repair
    assert "42 <object object>\nZeroDivisionError" in repair


def test_a_repair_that_swaps_the_puzzle_is_out_of_scope(server, tmp_path):
    problems = build(server, tmp_path, Author(trial=in_turn(world(ALWAYS_WON), world(SHOUTING), world()))).problems
    assert "'repair in scope' failed" in problems[1] and problems[2] is None


def test_at_the_attempt_limit_the_node_learns_from_practice(server, tmp_path):
    server.policy = author = Author(trial=lambda _: world(ALWAYS_WON))
    project = coding_project(tmp_path / "p", server.url, training=SEQUENTIAL | {"world_attempts": 2})
    folder = run(project, tmp_path / "run", WHOLE_RUN[:4])
    assert len(author.asked["trial"]) == 2 and rows(folder, "SELECT count(problem) FROM worlds") == [(2,)]
    assert export_of(folder).routing.candidates[-1].harness.label == "adder"


def test_a_world_that_is_too_hard_moves_one_axis_and_is_rewritten_when_no_move_is_left(server, tmp_path):
    hard = WORLD.replace("Drill", "Exam")
    idea = {"name": "drill", "idea": "Add.", "axes": [AXIS | {"start": 80}]}
    author = Author(axes=lambda _: idea, trial=in_turn(world(hard), world()))
    attempts = build(server, tmp_path, author).attempts
    tried = [(each.design["top"], each.program.source, each.screening_wins) for each in attempts]
    assert tried == [(80, hard, 0), (40, hard, 0), (40, WORLD, 1)]
    assert 'text="Exam: What is' in author.asked["trial"][1]


def test_a_reviewer_in_a_fresh_context_can_send_a_world_back(server, tmp_path):
    verdicts = in_turn(
        {"reason": "It shouts.", "needs_capability": False}, {"reason": "Fine.", "needs_capability": True}
    )
    author = Author(trial=in_turn(world(SHOUTING), world(idea="Add quietly.")), needs_capability=verdicts)
    assert build(server, tmp_path, author).problems == ["the audit 'needs the capability' failed: It shouts.", None]
    assert "It shouts." in author.asked["trial"][1] and "It shouts." not in author.asked["needs_capability"][1]
    assert "The design: Add quietly." in author.asked["needs_capability"][1]


def two_worlds(server, tmp_path, rule, second):
    """The first world is sent back by the reviewer, and its repair offers a rule."""
    repair = world(skill="Speak softly.", rule_description="quiet", rule_source=rule)
    author = Author(
        trial=in_turn(world(SHOUTING), repair, second, world()),
        needs_capability=lambda text: {"reason": "Heard.", "needs_capability": "!!" not in text},
    )
    return author, build(server, tmp_path, author, count=2)


def test_learnt_skills_and_rules_carry_to_later_worlds(server, tmp_path):
    author, built = two_worlds(server, tmp_path, RULE, world(SHOUTING))
    assert built.problems[2] == "the audit 'learnt: quiet' failed: It shouts."
    assert "Speak softly." in author.asked["axes"][1] and "it was trained in" in author.asked["axes"][1]
    assert "Speak softly." in author.asked["trial"][2] and "learnt rule: quiet" in author.asked["trial"][2]


def test_a_learnt_rule_cannot_waive_an_audit(server, tmp_path):
    _, built = two_worlds(server, tmp_path, RULE, world(ALWAYS_WON))
    assert built.rules and "'wrong route loses' failed" in built.problems[2]


def test_a_rule_that_refuses_a_sound_world_is_not_kept(server, tmp_path):
    _, built = two_worlds(server, tmp_path, "def run(inputs, carry): return 'No.', None", world())
    assert built.rules == [] and built.problems[2] is None


def test_a_worlds_images_reach_the_actor_the_reviewer_and_the_ledger(server, tmp_path):
    base, turn = Author(trial=lambda _: world(DOTS)), iter(range(1000))

    def policy(body):
        content = body["messages"][-1]["content"]
        if isinstance(content, list) and "How many dots?" in content[-1]["text"][-20:]:
            return json.dumps({"answer": dots(content[0]) + bool(next(turn) % 3)})
        return base(body)

    async def work(context):
        built = await DesignCreator(await world_request(context, CHECKS), CreatorMemory(), math.inf).build()
        return [context.journal.artifacts.get(each.steps[0].observation.images[0]) for each in built.screening]

    server.policy = policy
    stored = in_stage(coding_project(tmp_path / "p", server.url), work)
    assert [image[:4] for image in stored] == [b"\x89PNG"] * 3
    [review] = [body for body in server.requests if "needs_capability" in str(body["response_format"])]
    assert [part["type"] for part in review["messages"][-1]["content"]] == ["image_url"] * 3 + ["text"]


def dots(part):
    image = Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))
    return image.getchannel("R").histogram()[255]


def test_the_drivers_build_contract_reaches_the_evolver_the_creator_and_the_reviewer(server, tmp_path):
    driver = PLAIN_DRIVER.replace(
        "def unused(self, world):", "def build_contract(self, world):\n        return 'Be brief.'"
    )
    build(server, tmp_path, author := Author(), driver=driver)
    assert all("Be brief." in author.asked[mark][0] for mark in ("axes", "trial", "needs_capability"))


def test_where_a_driver_has_axes_the_evolver_chooses_the_kind_of_world(server, tmp_path):
    for kind, names in (("tuned", {None}), ("coded", {"drill"})):
        (tmp_path / kind).mkdir()
        built = build(server, tmp_path / kind, Author(world=in_turn({"world": kind})), driver=DRIVER)
        assert {each.program and each.program.name for each in built.attempts} == names


def test_a_design_with_no_control_is_asked_for_again(server, tmp_path):
    ideas = [{"name": "drill", "idea": "Add.", "axes": [AXIS | {"start": start}]} for start in (20, 40)]
    author = Author(axes=in_turn(*ideas))
    assert build(server, tmp_path, author).problems == [None]
    assert "so that an easier control exists" in author.asked["axes"][1]


def test_an_author_that_never_writes_a_usable_module_halts_training(server, tmp_path):
    server.policy = lambda body: "No." if "looks" in schema_of(body)["properties"] else follower(body)
    project = coding_project(tmp_path / "p", server.url, training=SEQUENTIAL | {"world_attempts": 0})
    with pytest.raises(Halted, match="asked to change the harness"):
        run(project, tmp_path / "run")
    assert measure([tmp_path / "run"]).overall is None
