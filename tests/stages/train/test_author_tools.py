"""What the author reads, and what its two tools tell it."""

import re
from types import SimpleNamespace

import pytest

from tests.support.author import ADDER
from tests.support.projects import rows, run
from tests.support.reader import ANSWERED, Reader, draft, look, move, replays, search_project
from tests.support.server import ModelServer, follower, schema_of
from trinity.harness.examples import ExampleBank, SolvedCase
from trinity.ledger.run import WHOLE_RUN
from trinity.stages.train.proposers.tools import PRINTED_CHARS, _quoted_cases

TRAINING = WHOLE_RUN[:4]
#: It is right where the first term is odd, and wrong where it is even.
MIXED = ADDER.replace("+ int(found[2])", "+ int(found[2]) + 1 - int(found[1]) % 2")
SCRIPT = f"""
import random
print(random.random(), len(solved), sorted(episodes[0]["steps"][0]), "def run" in sources["vote"])
print("x" * {PRINTED_CHARS})
1 / 0
"""


def even_adder(body):
    """Without a note, it is right only where the first term is even."""
    text = str(body["messages"])
    if "Note:" in text:
        return follower(body)
    a, b = map(int, re.search(r"(\d+) \+ (\d+)", text).groups())
    return f'{{"answer": {a + b + a % 2}}}'


@pytest.fixture(scope="module")
def drafted(tmp_path_factory):
    """One draft, whose author runs a script, tries a change, and submits it without writing it again."""
    folder, training = tmp_path_factory.mktemp("drafted"), {"drafts": 1, "max_proposals": 1, "max_episodes": 200}
    author = Reader(look(1, 999, python=SCRIPT), move("try", modules=[draft(MIXED)]), move(), actor=even_adder)
    with ModelServer(author) as server:
        out = run(
            search_project(folder / "p", server.url, driver=ANSWERED, training=training), folder / "run", TRAINING
        )
    schema = next(schema_of(body) for body in server.requests if "looks" in schema_of(body)["properties"])
    return SimpleNamespace(run=out, prompts=author.prompts, schema=schema)


def test_a_draft_is_asked_for_a_whole_harness_from_losses_and_wins_in_a_short_prompt(drafted):
    first = drafted.prompts[0]
    assert "Write a whole harness" in first and "small edit" not in first and "You have 3 turns" in first
    assert ", lost:" in first and ", won:" in first and len({*re.findall(r"Card #\d+", first)}) > 10
    assert len(first) + len(str(drafted.schema)) < 4 * 7000 and drafted.schema["required"] == ["action"]


def test_a_scripts_output_is_bounded_and_the_same_in_a_replay(drafted):
    said = drafted.prompts[1].removeprefix(drafted.prompts[0])
    assert "20 ['action', 'data', 'feedback', 'notes', 'system', 'text'] True" in said
    assert f"(Cut after {PRINTED_CHARS} of" in said and "ZeroDivisionError: division by zero (line 5)" in said
    assert "Episode 1, " in said and "There is no episode 999." in said and replays(drafted.run)


def test_a_try_plays_wins_as_well_as_losses_and_submit_alone_sends_what_was_tried(drafted):
    counts = re.search(
        r"played (\d+) of the lost and (\d+) of the won: it fixes (\d+) and breaks (\d+)", drafted.prompts[2]
    )
    lost, won, fixed, broken = map(int, counts.groups())
    assert (fixed, broken) == (lost, won) and lost and won
    assert "A case that the base won; with your change, lost:" in drafted.prompts[2]
    assert rows(drafted.run, "SELECT summary, problem FROM candidates WHERE origin <> 'bare'")[0] == ("add adder", None)


@pytest.mark.parametrize(
    ("printed", "read"),
    [
        ("Counter({'card': 2, 'fee': 1})", ("c",)),
        ("card card lost", ()),
        ("['My card\\nis lost']", ("a",)),
        ("lost, I fear", ("b",)),
    ],
)
def test_a_case_is_read_if_a_script_prints_its_text_or_an_answer_that_only_it_has(printed, read):
    known = {"a": ("My card\nis lost", "card"), "b": ("My card is lost, I fear", "card"), "c": ("Why this?", "fee")}
    bank = ExampleBank(cases=[SolvedCase(case=case, text=text, answer=said) for case, (text, said) in known.items()])
    assert _quoted_cases(SimpleNamespace(examples=bank, episodes=[]), printed) == read
