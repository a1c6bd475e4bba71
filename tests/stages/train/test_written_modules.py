"""Written modules under the sequential protocol, from the proposal to the gate."""

import contextlib
import itertools
import json
import re
import socket
import textwrap

import pytest

from tests.support.author import (
    ADDER,
    PICTURED,
    Author,
    coding_project,
    example,
    in_turn,
    module,
    prompt_of,
    two_levels,
)
from tests.support.projects import SEQUENTIAL, rows, run
from tests.support.reader import Reader, replays
from tests.support.server import schema_of
from trinity.core.errors import LimitReached
from trinity.ledger.run import WHOLE_RUN
from trinity.reports.metrics import measure

TRAIN = WHOLE_RUN[:4]
BEGIN = "def run(inputs, carry):\n"


def train(server, tmp_path, author, names=TRAIN, training=None, **tables):
    server.policy = author
    project = coding_project(
        tmp_path / "p", server.url, training=SEQUENTIAL | {"world_attempts": 0} | (training or {}), **tables
    )
    return run(project, tmp_path / "run", names)


def adder(on_cards, **fields):
    """The adder, which passes its examples, but first does something else on the task's own cards."""
    extra = f"    if 'Card' in inputs['observation']['text']:\n{textwrap.indent(on_cards, ' ' * 8)}\n"
    return module(ADDER.replace(BEGIN, BEGIN + extra), **fields)


def proposals(folder):
    return [problem for (problem,) in rows(folder, "SELECT problem FROM proposals ORDER BY address")]


def gates(folder):
    return rows(folder, "SELECT node, change, module, kept FROM gates ORDER BY iteration, node, change DESC")


def test_each_rejection_and_its_reason_go_to_the_next_proposal(server, tmp_path):
    faulty = {
        'it gave "Its 3.", not "It is 3."': module(ADDER.replace("It is", "Its")),
        "raised KeyError: 'oops' (line 6)": adder("{}['oops']"),
        "use no clock and no unseeded chance": adder("import random; return str(random.random()), None"),
        "changes nothing in any practice episode": adder("return None, None"),
        "still lost all 5": adder("return 'It is 0.', None"),
    }
    author = Author(hook=in_turn(*faulty.values(), module()))
    folder = train(server, tmp_path, author, training={"module_attempts": 6})
    assert all(reason in prompt for reason, prompt in zip(faulty, author.asked["hook"][1:], strict=True))
    assert gates(folder) == [("root>adding", "install", "adder", True)]


MALFORMED = [
    {
        "there is no step '9.9'": {"steps": ["9.9"]},
        "id must start with a letter": {"id": "../../escape"},
        "needs 2 to 6 examples": {"examples": [example("1 + 2", "It is 3.")]},
    },
    {
        "not valid JSON": {"examples": [example("", "", more="{")] * 2},
        "only a perception module": {"inputs": ["images"]},
        '1 to 12 "steps"': {"steps": []},
        "takes no source": {"hook": "prompt", "prompt": "Add."},
    },
]


@pytest.mark.parametrize(("malformed", "attempts"), [(MALFORMED[0], 1), (MALFORMED[1], 2)])
def test_a_malformed_proposal_goes_back_to_its_author_and_uses_up_no_attempt(server, tmp_path, malformed, attempts):
    author = Author(hook=in_turn(*(module(**each) for each in malformed.values()), module()))
    folder = train(server, tmp_path, author, training={"module_attempts": 2})
    assert all(told in prompt for told, prompt in zip(malformed, author.asked["hook"][1:], strict=True))
    assert len(proposals(folder)) == attempts and gates(folder)[0][-1]


def test_hostile_modules_are_contained_and_the_run_goes_on(server, tmp_path):
    (secret := tmp_path / "secret").write_text("do-not-read")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        hostile = {
            "no answer within 2 s": "while True: pass",
            "MemoryError": "hoard = bytearray(2 << 30)",
            "PermissionError|BlockingIOError": "import os\nwhile True: os.fork()",
            "more than 1000000 bytes": "print('x' * 10**7)\nreturn 'x' * 10**7, None",
            "FileNotFoundError": f"return open({str(secret)!r}).read(), None",
            "PermissionError": f"import socket\nsocket.create_connection({listener.getsockname()})",
        }
        author = Author(hook=in_turn(*map(adder, hostile.values()), module()))
        folder = train(server, tmp_path, author, TRAIN, {"module_attempts": 7}, limits={"module_seconds": 2})
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert all(re.search(fault, problem) for fault, problem in zip(hostile, proposals(folder)[:-1], strict=True))
    assert "do-not-read" not in str(server.requests) and gates(folder)[0][-1]


def by_heart(prompt):
    sums = {card: int(a) + int(b) for card, a, b in re.findall(r"Card #(\d+): What is (\d+) \+ (\d+)", prompt)}
    card = "re.search(r'#(\\d+)', inputs['observation']['text'])[1]"
    return adder(f"known = {sums}.get({card})\nreturn known and f'It is {{known}}.', None")


def test_a_module_that_memorises_practice_instances_is_not_kept(server, tmp_path):
    author = Author(hook=by_heart)
    folder = train(server, tmp_path, author, training={"iterations": 2})
    assert proposals(folder) == [None, None], "it wins every practice episode"
    assert [kept for *_, kept in gates(folder)] == [False, False]
    assert "add adder. It was dropped (0 better, 0 worse" in author.asked["hook"][1]


def test_a_module_that_crashes_on_new_instances_loses_them(server, tmp_path):
    def policy(prompt):
        cards = set(re.findall(r"Card #\d+", prompt))
        return adder(f"assert inputs['observation']['text'].split(':')[0] in {sorted(cards)}")

    folder = train(server, tmp_path, Author(hook=policy))
    lost = rows(folder, "SELECT DISTINCT outcome, reason FROM episodes WHERE pool = 'gate' AND harness <> 'bare'")
    assert lost == [("lost", "the module adder raised AssertionError:  (line 6)")] and not gates(folder)[0][-1]


HALF = adder("if int(re.search(r'#(\\d+)', inputs['observation']['text'])[1]) % 2: return None, None")
LAX = {"gate_wealth": 2, "gate_pairs": 20, "iterations": 2}


def test_a_node_revises_its_own_module_but_not_to_the_same_code(server, tmp_path):
    author = Author(hook=in_turn(HALF, HALF | {"id": "twin"}, module()))
    folder = train(server, tmp_path, author, training=LAX, exploration={"episodes": 10})
    assert "it changes nothing" in proposals(folder)[1] and HALF["source"] in author.asked["hook"][1]
    [kept] = json.loads((folder / "train/training-complete.json").read_text())["harnesses"]["root>adding"]["modules"]
    assert (kept["version"], kept["source"], gates(folder)[-1][1]) == (2, ADDER, "revise")


def test_a_child_forks_what_it_inherited_and_its_parent_keeps_its_own(server, tmp_path):
    author = two_levels(hook=in_turn(HALF, module()))
    folder = train(server, tmp_path, author, training=LAX | {"iterations": 1}, exploration={"episodes": 10})
    assert [change for _, change, _, kept in gates(folder) if kept] == ["install", "inherit", "fork"]
    harnesses = json.loads((folder / "train/training-complete.json").read_text())["harnesses"]
    held = {node: [(each["id"], each["forked_from"]) for each in own["modules"]] for node, own in harnesses.items()}
    assert held == {"root>all": [("adder", None)], "root>all>sums": [("adder", "adder")]}


def test_a_perception_module_gets_images_and_so_does_its_author(server, tmp_path):
    def eye(prompt):
        red = re.search(r"feedback=\"(\d+)", prompt)[1]
        source = BEGIN + "    return [f'It is {each.getpixel((0, 0))[0]}.' for each in inputs['images']] or None, None"
        examples = [example("", f'["It is {red}."]', step="1.1"), example("No picture.", "")]
        return module(source, id="eye", kind="perception", inputs=["images"], examples=examples)

    driver = PICTURED.replace("done=True", "done=True, feedback=str(session.state)")
    folder = train(server, tmp_path, Author(hook=eye), WHOLE_RUN, driver=driver, evaluation={"instances": 2})
    assert measure([folder]).overall.trained == 1
    [asked] = [body for body in server.requests if "looks" in schema_of(body)["properties"]]
    assert len(asked["messages"][-1]["content"]) == 4 + 1 and "(See image 4.)" in prompt_of(asked)
    assert replays(folder)


def test_a_written_tool_is_called_by_the_actor(server, tmp_path):
    source = ADDER.replace('inputs["observation"]["text"]', 'inputs["query"]')
    examples = [example("", "It is 3.", more='{"query": "1 + 2"}'), example("", "", more='{"query": "Hi."}')]
    author = Author(hook=lambda _: module(source, hook="tool", inputs=["query"], examples=examples))

    def policy(body):
        if "call_module" in str(schema_of(body)) and "Note:" not in prompt_of(body):
            return json.dumps({"answer": {"call_module": "adder", "query": prompt_of(body)[-20:]}})
        return author(body)

    assert measure([train(server, tmp_path, policy, WHOLE_RUN)]).scores[0].modules_heard == {"adder": 12}


def test_an_author_that_codes_may_take_a_free_starter_before_any_world_is_built(server, tmp_path):
    blank = {"action": "submit", "looks": [], "summary": "", "modules": [], "steps": ["1.1"], "examples": []}
    author = Reader(*(blank | {"starters": [{"id": name, "parameters": ""}]} for name in ("vote", "calculator")))
    folder = train(server, tmp_path, author, training={"starters": True, "world_attempts": 1})
    assert "- calculator" in author.prompts[0] and "there is no starter 'vote'" in author.prompts[1]
    assert gates(folder)[0][2:] == ("calculator", True) and rows(folder, "FROM worlds") == []


def test_the_prompt_stops_growing_however_long_the_run(server, tmp_path, monkeypatch):
    monkeypatch.setattr("trinity.stages.train.proposers.author._CANDIDATES_LISTED", 2)
    serial = itertools.count(100)
    author = Author(hook=lambda _: adder("return None, None", id=f"try{next(serial)}"))
    train(server, tmp_path, author, training={"iterations": 2, "module_attempts": 2}, exploration={"episodes": 1})
    assert [prompt.count("\n- Candidate") for prompt in author.asked["hook"]] == [0, 1, 2, 2]
    assert len(author.asked["hook"][2]) == len(author.asked["hook"][3])


def test_a_run_that_is_stopped_again_and_again_asks_its_author_nothing_twice(server, tmp_path):
    server.policy = author = Author(hook=in_turn(adder("return 'It is 0.', None"), module()))
    for cap in range(40, 200, 22):
        project = coding_project(tmp_path / "p", server.url, training=SEQUENTIAL, limits={"max_calls": cap})
        with contextlib.suppress(LimitReached):
            run(project, tmp_path / "run")
            break
    assert cap > 62 and measure([tmp_path / "run"]).overall.verdict == "better"
    assert [len(author.asked[mark]) for mark in ("axes", "trial", "needs_capability", "hook")] == [1, 1, 1, 2]
