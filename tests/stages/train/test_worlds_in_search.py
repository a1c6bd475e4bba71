"""When the search pays for worlds, on simulated agents."""

from functools import partial

import pytest

from tests.support.creators import search_with_worlds
from tests.support.landscapes import Skill


@pytest.mark.parametrize("kind", ["faithful", "all won", "all lost"])
def test_while_real_cases_show_losses_a_world_takes_few_episodes(kind):
    run = search_with_worlds(partial(Skill, mean=0, cases=30), 0, 200, kind)
    assert 0 < run.in_worlds <= 16 and run.episodes <= 200


def test_a_creator_whose_cases_are_all_refused_is_asked_twice_and_never_again():
    run = search_with_worlds(partial(Skill, mean=0, cases=30), 0, 200, "refused")
    assert (run.requests, run.in_worlds) == (4, 0)


def test_with_plenty_of_real_cases_that_show_losses_no_world_is_built():
    assert search_with_worlds(partial(Skill, mean=-2, cases=300), 0, 200, "faithful").requests == 0
