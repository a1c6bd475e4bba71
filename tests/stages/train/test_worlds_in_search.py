"""When the search pays for worlds on text, on simulated agents whose project asks for worlds."""

from functools import partial

import pytest

from tests.support.creators import search_with_worlds
from tests.support.landscapes import Skill


@pytest.mark.parametrize("cases", [30, 300])
def test_no_world_is_built_while_real_cases_show_losses(cases):
    assert search_with_worlds(partial(Skill, mean=-2, cases=cases), 0, 200, "faithful").requests == 0


@pytest.mark.parametrize("kind", ["faithful", "all won", "all lost"])
def test_a_world_that_comes_first_keeps_to_the_budget(kind):
    run = search_with_worlds(partial(Skill, mean=0, cases=30), 0, 200, kind, worlds_first=True)
    assert 0 < run.in_worlds < run.episodes <= 200


def test_a_creator_whose_cases_are_all_refused_is_asked_twice_and_never_again():
    run = search_with_worlds(partial(Skill, mean=0, cases=30), 0, 200, "refused", worlds_first=True)
    assert (run.requests, run.in_worlds) == (4, 0)
