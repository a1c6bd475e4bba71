"""The turns of the sequential protocol, with an author that picks starters."""

import json
import re

import pytest

from tests.support.projects import DRIVER, SEQUENTIAL, TASKS, rows, run, write_project
from tests.support.server import ModelServer, follower, last_text, schema_of
from trinity.core.errors import LimitReached
from trinity.ledger.run import WHOLE_RUN
from trinity.reports.metrics import measure

TRAIN = WHOLE_RUN[:4]
AXES = '[Axis(name="top", levels=[2, 8, 50])]'


def sequential(folder, url, **tables):
    return write_project(folder, url, training=SEQUENTIAL | {"iterations": 2, "worlds_first": True}, **tables)


def scripted(**answers):
    """The follower, except for requests whose schema has one of these fields."""

    def policy(body):
        for field, answer in answers.items():
            if field in schema_of(body)["properties"] and (value := answer(last_text(body))) is not None:
                return json.dumps({field: value})
        return follower(body)

    return policy


def test_a_world_that_is_too_hard_is_made_easier_and_trained_in(server, tmp_path):
    easy_cards = iter([True, False] * 20)

    def answer(text):
        a, b = map(int, re.search(r"(\d+) \+ (\d+)", text).groups())
        right = "Note" in text or ('"maximum":14}' in text and next(easy_cards))
        return a + b if right else int(a + b == 0)

    server.policy = scripted(top=lambda _: 50, answer=answer)
    run(sequential(tmp_path / "p", server.url, tasks=TASKS[:1]), tmp_path / "run", TRAIN)
    worlds = rows(tmp_path / "run", "SELECT design->>'top', screening_wins, problem FROM worlds ORDER BY address")
    assert worlds == [("50", 0, "it is too hard: the agent won 0 of 3 in screening"), ("8", 2, None)]
    assert rows(tmp_path / "run", "SELECT count(*) FROM episodes WHERE address LIKE '%phase=training%'") == [(5,)]


def test_a_node_with_no_world_still_learns_from_practice(server, tmp_path):
    run(sequential(tmp_path / "p", server.url, driver=DRIVER.replace(AXES, "[]")), tmp_path / "run", TRAIN)
    assert rows(tmp_path / "run", "SELECT DISTINCT payload->>'reason' FROM events WHERE kind = 'no-world'") == [
        ("the driver has no difficulty axes",)
    ]
    assert ("calculator", True) in rows(tmp_path / "run", "SELECT module, kept FROM gates")


def branching_tree():
    """Both tasks need `all`. Below that, sums need `own` and riddles need `odd`."""

    def behaviours(text):
        task = re.search(r"Task: (\w+)", text)[1]
        return [{"step": "1.1", "mistake": word} for word in {"sums": ["all", "own"], "riddles": ["all", "odd"]}[task]]

    return scripted(
        behaviours=behaviours,
        capabilities=lambda _: [{"name": name, "definition": "x"} for name in ("all", "own", "odd")],
        capability=lambda text: text.split()[-1],
    )


@pytest.fixture(scope="module")
def branched(tmp_path_factory):
    """Training on the branching tree. Tests must not change it."""
    folder = tmp_path_factory.mktemp("branched")
    with ModelServer(branching_tree()) as server:
        return run(sequential(folder / "p", server.url), folder / "run", TRAIN)


def test_finishing_tests_what_a_parent_kept_before_any_child_inherited_it(branched, server, tmp_path):
    server.policy, project = branching_tree(), sequential(tmp_path / "p", server.url)
    [(before_child,)] = rows(branched, "SELECT count(*) FROM calls WHERE address NOT LIKE '%>own%'")
    with pytest.raises(LimitReached):
        run(sequential(project, server.url, limits={"max_calls": before_child + 3 * (2 + 2 * 12)}), tmp_path / "run")
    run(project, tmp_path / "run", finish=True)
    assert rows(tmp_path / "run", "SELECT node FROM gates WHERE kept") == [("root>all",)]
    assert measure([tmp_path / "run"]).overall.verdict == "better"


def test_a_child_inherits_through_the_gate_and_only_what_speaks_to_its_tasks(branched):
    gates = rows(branched, "SELECT node, change, module, kept FROM gates ORDER BY node")
    assert gates == [("root>all", "install", "calculator", True), ("root>all>own", "inherit", "calculator", True)]
    blocks = rows(branched, "SELECT count(*), count(DISTINCT case_id) FROM episodes WHERE pool = 'gate'")
    assert blocks[0][0] == 2 * blocks[0][1], "each gate takes fresh cases"


def test_a_module_that_misleads_is_dropped_before_the_gate_and_not_proposed_again(server, tmp_path):
    def answer(text):
        a, b = map(int, re.search(r"(\d+) \+ (\d+)", text).groups())
        return a + b if "Note" not in text and a % 2 else int(a + b == 0)

    server.policy = scripted(answer=answer)
    run(sequential(tmp_path / "p", server.url, tasks=TASKS[:1]), tmp_path / "run", TRAIN)
    query = "SELECT payload->>'$.proposal.module.id', payload->>'$.problem' FROM events WHERE kind = 'proposal'"
    [(module, problem)] = rows(tmp_path / "run", query)
    assert module == "calculator" and "still lost" in problem
    assert rows(tmp_path / "run", "SELECT module FROM gates") == []


def test_behaviours_that_the_reviewer_rejects_make_no_capability(project, server, tmp_path):
    server.policy = scripted(supported=lambda text: [False] * text.count("\nClaim"))
    run(project, tmp_path / "run", WHOLE_RUN[:3])
    analysis = json.loads((tmp_path / "run/analyse/capability-tree.json").read_text())
    assert analysis["behaviours"] and analysis["capabilities"] == []
    assert [(node["id"], node["tasks"]) for node in analysis["nodes"]] == [("root", ["riddles", "sums"])]
