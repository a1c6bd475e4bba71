import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.harnesses import with_sandbox
from trinity.harness.runner import failed_example
from trinity.harness.starters import calculator, counter, narrow_range, number_facts, starters


def says(module, text):
    return module.run({"observation": {"text": text}, "parameters": {"most": 3, "ignore_case": True}}, None)[0]


def test_every_starter_passes_its_examples_in_the_sandbox_and_a_broken_one_does_not():
    modules = [starter.module for starter in starters() if not starter.module.calls_host]
    broken = modules[0].model_copy(update={"source": "def run(inputs, carry): return 'no', None"})

    async def go(sandbox):
        return [await failed_example(module, sandbox, {}.get) for module in [*modules, broken]]

    assert all(len(module.examples) >= 2 for module in modules)
    assert with_sandbox(go) == [None] * len(modules) + ['on example 1 it gave "no", not "(2 + 5) * 11 = 77"']


def test_no_starter_names_an_environment():
    for starter in starters():
        assert not re.search("babyai|minigrid|textarena|reasoning.gym", starter.module.source, re.IGNORECASE)


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("Calculate -5 - -3 * 2.", "-5 - -3 * 2 = 1"),
        ("What is 1 / 8 and 2 ^ 10?", "1 / 8 = 0.125; 2 ^ 10 = 1024"),
        ("Solve 56 - 98*e = 3", None),
        ("Due on 2020-01-11.", None),
        ("1 / 0", None),
        ("9 ^ 9 ^ 9 ^ 9", None),
        ("Between 1 and 100.", None),
    ],
)
def test_the_calculator_speaks_only_where_it_is_right(text, note):
    assert says(calculator, text) == note


@given(st.text(alphabet="0123456789+-*/^(). ,\"'and gcd count between guess", max_size=60))
def test_no_text_crashes_a_starter(text):
    for module in (calculator, counter, narrow_range, number_facts):
        assert isinstance(says(module, text), str | None)


@given(st.integers(1, 100))
def test_following_the_narrowed_range_finds_any_number_in_seven(secret):
    text, guess, carry, guesses = "Guess between 1 and 100.", None, None, 0
    while guess != secret and guesses < 7:
        note, carry = narrow_range.run({"observation": {"text": text}, "last_action": guess}, carry)
        guess, guesses = int(note.split()[-1]), guesses + 1
        text = "It is higher." if secret > guess else "It is lower."
    assert guess == secret
