"""Written modules, from the proposal to the gate."""

import contextlib
import itertools
import json
import re
import socket
import textwrap
import threading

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
from tests.support.projects import SEQUENTIAL, TASKS, rows, run, trinity
from tests.support.server import schema_of
from trinity.core.errors import LimitReached
from trinity.reports.metrics import measure
from trinity.stages.pipeline.stages import WHOLE_RUN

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
        "says nothing new": adder("return None, None"),
        "still lost all 5": adder("return 'It is 0.', None"),
    }
    author = Author(hook=in_turn(*faulty.values(), module()))
    folder = train(server, tmp_path, author, training={"module_attempts": 6})
    for (reason, rejected), prompt in zip(faulty.items(), author.asked["hook"][1:], strict=True):
        assert reason in prompt and rejected["source"] in prompt
    assert 'adder said "It is 0." | action=0' in author.asked["hook"][-1]
    assert gates(folder) == [("root>adding", "install", "adder", True)]


def test_a_malformed_proposal_is_asked_for_again(server, tmp_path):
    malformed = {
        "is not one of": {"steps": ["9.9"]},
        "the id must start with a letter": {"id": "../../escape"},
        "a source and 2 to 6 examples": {"examples": [example("1 + 2", "It is 3.")]},
        "not valid JSON": {"examples": [example("", "", more="{")] * 2},
        "only a perception module": {"inputs": ["images"]},
        "takes a prompt, and no source": {"hook": "prompt"},
    }
    # Each is followed by a module of another kind that is well formed, and then fails its examples.
    kinds = ["perception", "memory", "inference", "planning", "orchestration", "loop"]
    pairs = zip(malformed.values(), kinds, strict=True)
    author = Author(
        hook=in_turn(*(each for bad, kind in pairs for each in (module(**bad), module(BEGIN + " pass", kind=kind))))
    )
    folder = train(server, tmp_path, author, training={"module_attempts": 6})
    assert all(told in prompt for told, prompt in zip(malformed, author.asked["hook"][1::2], strict=True))
    assert rows(folder, "SELECT kind FROM proposals ORDER BY address") == [(kind,) for kind in kinds]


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
        folder = train(server, tmp_path, author, WHOLE_RUN, {"module_attempts": 7}, limits={"module_seconds": 2})
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert all(re.search(fault, problem) for fault, problem in zip(hostile, proposals(folder)[:-1], strict=True))
    assert "do-not-read" not in str(server.requests) and measure([folder]).overall.verdict == "better"


def by_heart(prompt):
    sums = {card: int(a) + int(b) for card, a, b in re.findall(r"Card #(\d+): What is (\d+) \+ (\d+)", prompt)}
    card = "re.search(r'#(\\d+)', inputs['observation']['text'])[1]"
    return adder(f"known = {sums}.get({card})\nreturn known and f'It is {{known}}.', None")


def test_a_module_that_memorises_practice_instances_is_not_kept(server, tmp_path):
    author = Author(hook=by_heart)
    folder = train(server, tmp_path, author, training={"iterations": 2})
    assert proposals(folder) == [None, None], "it wins every practice episode"
    assert [kept for *_, kept in gates(folder)] == [False, False]
    assert "adder: at the gate, 0 better, 0 worse" in author.asked["hook"][1]


def test_nor_is_it_kept_when_luck_wins_it_every_pair(server, tmp_path):
    def lucky(text):
        """Right on each gate card the second time that it is shown, which is in the new harness."""
        card, a, b = re.search(r"#(\d+): What is (\d+) \+ (\d+)", text).groups()
        return {"answer": int(a) + int(b)} if card in shown or shown.add(card) else {"answer": int(a == b == "0")}

    shown = set()
    folder = train(server, tmp_path, Author(hook=by_heart, answer=lucky), limits={"concurrency": 1})
    assert rows(folder, "SELECT wins, losses, kept FROM gates") == [(6, 0, False)]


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
    revision = {"change": "revise", "base": "adder"}
    author = Author(hook=in_turn(HALF, HALF | revision, module(**revision)))
    folder = train(server, tmp_path, author, training=LAX, exploration={"episodes": 10})
    assert "it changes nothing" in proposals(folder)[1] and HALF["source"] in author.asked["hook"][1]
    [kept] = json.loads((folder / "train/training-complete.json").read_text())["harnesses"]["root>adding"]["modules"]
    assert (kept["version"], kept["source"]) == (2, ADDER)


def test_a_child_forks_what_it_inherited_and_its_parent_keeps_its_own(server, tmp_path):
    fork = module(change="fork", base="adder", id="whole")
    author = two_levels(hook=in_turn(HALF, module(change="revise", base="adder"), fork))
    folder = train(server, tmp_path, author, training=LAX | {"iterations": 1}, exploration={"episodes": 10})
    assert "one of this node's own" in author.asked["hook"][2]
    harnesses = json.loads((folder / "train/training-complete.json").read_text())["harnesses"]
    held = {node: [(each["id"], each["forked_from"]) for each in own["modules"]] for node, own in harnesses.items()}
    assert held == {"root": [], "root>all": [("adder", None)], "root>all>sums": [("whole", "adder")]}


def test_siblings_train_side_by_side(server, tmp_path):
    both = threading.Barrier(2, timeout=60)

    def meet(text):
        if "lacks: all" not in text:
            both.wait()
        return module(hook="prompt", source="", examples=[], prompt="Try.")

    tasks = [TASKS[0], TASKS[0] | {"id": "twin"}]
    folder = train(server, tmp_path, two_levels(hook=meet), tasks=tasks, training={"module_attempts": 1})
    assert not both.broken and len(proposals(folder)) == 3


def test_a_perception_module_gets_images_and_so_does_its_author(server, tmp_path):
    def eye(prompt):
        red = re.search(r"feedback=\"(\d+)", prompt)[1]
        source = BEGIN + "    return [f'It is {each.getpixel((0, 0))[0]}.' for each in inputs['images']] or None, None"
        examples = [example("", f'["It is {red}."]', step="1.1"), example("No picture.", "")]
        return module(source, id="eye", kind="perception", inputs=["images"], examples=examples)

    driver = PICTURED.replace("done=True", "done=True, feedback=str(session.state)")
    folder = train(server, tmp_path, Author(hook=eye), WHOLE_RUN, driver=driver)
    assert measure([folder]).overall.trained == 1
    [asked] = [body for body in server.requests if "hook" in schema_of(body)["properties"]]
    assert len(asked["messages"][-1]["content"]) == 4 + 1 and "(See image 4.)" in prompt_of(asked)
    assert trinity("verify", folder, "--replay").returncode == 0


def test_a_written_tool_is_called_by_the_actor(server, tmp_path):
    source = ADDER.replace('inputs["observation"]["text"]', 'inputs["query"]')
    examples = [example("", "It is 3.", more='{"query": "1 + 2"}'), example("", "", more='{"query": "Hi."}')]
    author = Author(hook=lambda _: module(source, hook="tool", inputs=["query"], examples=examples))

    def policy(body):
        if "call_module" in str(schema_of(body)) and "Note:" not in prompt_of(body):
            return json.dumps({"answer": {"call_module": "adder", "query": prompt_of(body)[-20:]}})
        return author(body)

    assert measure([train(server, tmp_path, policy, WHOLE_RUN)]).scores[0].modules_heard == {"adder": 12}


def test_an_author_may_pass_over_the_starters_and_write_its_own(server, tmp_path):
    author = Author(module=lambda _: {"module": "write my own", "steps": ["1.1"]})
    assert gates(train(server, tmp_path, author, training={"starters": True}))[0][2:] == ("adder", True)
    assert "- calculator:" in author.asked["module"][0]


def test_the_prompts_stop_growing_however_long_the_run(server, tmp_path):
    serial = itertools.count(100)
    author = Author(hook=lambda _: adder("return 'It is 0.', None", id=f"try{next(serial)}"))
    tasks = [TASKS[0] | {"id": f"sums{number}"} for number in range(10, 18)]
    training = {"iterations": 8, "gate_pairs": 6, "module_attempts": 1, "world_attempts": 1, "episodes": 1}
    train(
        server,
        tmp_path,
        author,
        tasks=tasks,
        training=training,
        exploration={"episodes": 1},
        evaluation={"instances": 1},
    )
    assert [prompt.count("\n- try") for prompt in author.asked["hook"]] == [0, 1, 2, 3, 4, 5, 5, 5]
    assert [prompt.count("The earlier world") for prompt in author.asked["axes"]] == [0, 1, 2, 3, 4, 5, 6, 6]
    assert max(map(len, author.asked["hook"][5:])) < 1.05 * len(author.asked["hook"][5])


def test_a_run_that_is_stopped_again_and_again_asks_its_author_nothing_twice(server, tmp_path):
    server.policy = author = Author(hook=in_turn(adder("return 'It is 0.', None"), module()))
    for cap in range(35, 200, 14):
        project = coding_project(tmp_path / "p", server.url, training=SEQUENTIAL, limits={"max_calls": cap})
        with contextlib.suppress(LimitReached):
            run(project, tmp_path / "run")
            break
    assert cap > 80 and measure([tmp_path / "run"]).overall.verdict == "better"
    assert [len(author.asked[mark]) for mark in ("axes", "trial", "needs_capability", "hook")] == [1, 1, 1, 2]
