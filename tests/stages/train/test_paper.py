"""The published protocol."""

import itertools
import re

import pytest

from tests.support.author import ADDER, WORLD, Author, coding_project, module, two_levels, world
from tests.support.projects import TASKS, rows, run
from tests.support.reader import replays
from trinity.core.errors import TrinityError
from trinity.reports.metrics import measure

PAPER = {"protocol": "paper", "iterations": 4}
#: Silent in the world, where it would spoil the next screening. `{}` is what it adds to the right sum on a real card.
ON_CARDS = ADDER.replace("found and", "found and 'Drill' not in inputs['observation']['text'] and").replace(
    'int(found[2])}."', "int(found[2]) + {} * ('Card' in inputs['observation']['text'])}.\" or None"
)


def serial_modules(error):
    numbers = itertools.count(1)
    return lambda _: module(ON_CARDS.replace("{}", str(error)) + f"# {(n := next(numbers))}", id=f"adder{n}")


def project(tmp_path, server, author, iterations=4, **tables):
    server.policy = author
    return coding_project(tmp_path / "p", server.url, training=PAPER | {"iterations": iterations}, **tables)


def test_the_numbers_are_the_published_ones_and_a_harmful_change_stays(server, tmp_path):
    author = Author(hook=serial_modules(error=-1))
    tasks = [TASKS[0] | {"split": {"practice": 5, "gate": 0, "test": 1}}]
    folder = run(project(tmp_path, server, author, tasks=tasks, evaluation={"skills": False}), tmp_path / "run")
    phases = "SELECT regexp_extract(address, 'world=|phase=training|phase=validation'), count(*) FROM episodes"
    assert dict(rows(folder, f"{phases} WHERE pool = 'world' GROUP BY 1")) == {
        "world=": 4 * 3,
        "phase=training": 4 * 5,
        "phase=validation": 4 * 5,
    }
    assert rows(folder, "SELECT iteration, kept, pairs FROM gates ORDER BY 1") == [(n, True, 0) for n in (1, 2, 3, 4)]
    assert all("Card #" not in prompt for prompt in author.asked["hook"]), "quotes come from the world alone"
    assert author.asked["needs_capability"] == [] and measure([folder]).warnings == []
    assert rows(folder, "SELECT modules FROM choices") == [("adder1 + adder2 + adder3 + adder4",)]
    assert replays(folder)


def test_a_world_that_cannot_be_built_ends_training_and_finish_tests_what_was_kept(server, tmp_path):
    sources = itertools.chain([WORLD], itertools.repeat("broken("))
    author = Author(trial=lambda _: world(next(sources)))
    path = project(tmp_path, server, author)
    with pytest.raises(TrinityError, match=r"(?s)No world could be built.*after 5 attempts.*--finish"):
        run(path, tmp_path / "run")
    assert measure([out := run(path, tmp_path / "run", finish=True)]).overall.verdict == "better" and replays(out)


def test_children_inherit_over_five_pairs_and_an_invalid_choice_counts_as_a_failure(server, tmp_path):
    def right(text):
        if found := re.search(r"Card #\d+: What is (\d+) \+ (\d+)", text):
            return {"answer": (int(found[1]) + int(found[2])) * (int(found[1]) % 2)}
        return None

    author = two_levels(hook=serial_modules(0), harness=lambda _: {"harness": "magic"}, answer=right)
    tasks = [TASKS[0], TASKS[0] | {"id": "twin"}]
    metrics = measure([out := run(project(tmp_path, server, author, 1, tasks=tasks), tmp_path / "run")])
    assert rows(out, "SELECT pairs, kept FROM gates WHERE change = 'inherit'") == [(5, False)] * 2, "it ignores notes"
    assert "Not as published: training.iterations is 1, not 4." in metrics.warnings
    assert metrics.overall.base > 0 == metrics.overall.trained
    assert any("counts as lost" in warning for warning in metrics.warnings)
