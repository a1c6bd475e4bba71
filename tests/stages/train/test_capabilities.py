"""What one branch of the capability tree learnt serves another, and the router tries it on an unseen task."""

import json
import re
from types import SimpleNamespace

import pytest

from tests.support.author import Author, prompt_of
from tests.support.projects import TASKS, rows, run
from tests.support.reader import Reader, draft, move, replays, search_project
from tests.support.server import ModelServer, schema_of
from trinity.stages.pipeline.exports import export_of

#: "reading" has the most tasks, so "adding" stands both at the top of the tree and under "reading".
NEEDS = {
    "sums": ["adding", "checking"],
    "more": ["reading", "adding"],
    "riddles": ["reading"],
    "puzzles": ["reading"],
}


def team(reader):
    analyst = Author(
        behaviours=lambda text: {
            "behaviours": [{"step": "1.1", "mistake": each} for each in NEEDS[re.search(r"Task: (\w+)", text)[1]]]
        },
        capabilities=lambda _: {
            "capabilities": [{"name": name, "definition": "x"} for name in ("adding", "checking", "reading")]
        },
    )

    def answer(body):
        fields = schema_of(body)["properties"]
        if "mistake 1" in fields:
            named = re.findall(r"^(\d+)\. In \w+: (\w+)", prompt_of(body), re.MULTILINE)
            return json.dumps({f"mistake {number}": name for number, name in named})
        return (reader if "looks" in fields else analyst)(body)

    return answer


@pytest.fixture(scope="module")
def branched(tmp_path_factory):
    """The author writes one module, at the first node, and then always stops. Tests must not change the run."""
    folder, reader = tmp_path_factory.mktemp("branched"), Reader(move(modules=[draft(capability="adding")]))
    sums, riddles, unseen = TASKS
    more = sums | {"id": "more", "options": {"kind": "sum", "top": 90}}
    puzzles = riddles | {"id": "puzzles", "options": {"kind": "riddle", "top": 90}}
    with ModelServer(team(reader)) as server:
        project = search_project(
            folder / "p",
            server.url,
            tasks=[sums, more, riddles, puzzles, unseen],
            authoring={"behaviours": 2, "capabilities": 3, "proposers": 1, "review_rounds": 0},
            training={"max_episodes": 300},
        )
        return SimpleNamespace(run=run(project, folder / "run"), prompts=reader.prompts)


def test_a_strong_author_files_all_behaviours_in_one_request(branched):
    assert rows(branched.run, "SELECT count(*) FROM calls WHERE address LIKE '%step=assign%'") == [(1,)]


def test_the_author_is_told_every_capability_and_its_module_is_filed_under_the_one_it_serves(branched):
    assert all(f"A capability that it lacks: {name}" in branched.prompts[0] for name in NEEDS["sums"])
    [module] = export_of(branched.run).served("sums").modules
    assert module.node == "root>adding"


def test_a_node_takes_over_what_another_branch_learnt_for_its_capability(branched):
    assert export_of(branched.run).served("more").label == "adder"
    assert rows(branched.run, "SELECT node, summary FROM candidates WHERE origin = 'inherit'") == [
        ("root>reading>adding", "add adder, from root>adding")
    ]


def test_the_router_has_true_counts_from_practice_on_the_unseen_task(branched):
    results = json.loads((branched.run / "route/test-results.json").read_bytes())["tasks"]
    [routed] = [each for each in results if "routing" in each]
    own = {
        offer["name"]: [(each["wins"], each["episodes"]) for each in offer["records"] if each["task"] == "big sums"]
        for offer in routed["routing"]["offers"]
    }
    assert (routed["task"], routed["harness"], own) == ("big sums", "adder", {"adder": [(12, 12)], "bare": [(0, 12)]})
    tried = "SELECT DISTINCT case_id FROM episodes WHERE task = 'big sums' AND pool = "
    assert not {*rows(branched.run, f"{tried} 'practice'")} & {*rows(branched.run, f"{tried} 'test'")}
    assert replays(branched.run)
