"""The search pays for a world as far as its ranking of candidates agrees with the real cases'."""

from functools import partial
from statistics import fmean

import pytest

from tests.support.creators import search_with_worlds
from tests.support.landscapes import Skill
from trinity.stages.train.ranking import Estimate
from trinity.stages.train.search.agreement import agreements, log_odds, trust_in

UP, DOWN, NONE = Estimate(0.3, 0.1), Estimate(-0.3, 0.1), Estimate(0, 0.1)


@pytest.mark.parametrize(
    ("worths", "trust"),
    [
        ([(UP, UP)], "trusted"),
        ([(DOWN, DOWN), (NONE, UP)], "trusted"),
        ([(UP, DOWN)], "dropped"),
        ([(UP, NONE)], "on trial"),
    ],
)
def test_trust_follows_the_signs_of_changes_that_both_sides_can_judge(worths, trust):
    assert trust_in(agreements({1: log_odds(worths)})[1]) == trust


def runs(kind, cases=30):
    """Changes are large here, so that a few seeds show what happens."""
    return [search_with_worlds(partial(Skill, mean=0, spread=25, cases=cases), seed, 400, kind) for seed in range(4)]


def test_a_faithful_world_earns_more_episodes_than_an_opposite_one_which_is_dropped():
    faithful, opposite = runs("faithful"), runs("opposite")
    assert fmean(each.in_worlds for each in opposite) < 40 < fmean(each.in_worlds for each in faithful)
    assert "trusted" not in {each.accounts[0].trust for each in opposite} >= {"dropped"}
    assert all(each.episodes <= 400 for each in faithful + opposite)


def test_a_creator_whose_cases_are_all_refused_is_asked_twice_and_never_again():
    assert {(each.requests, each.in_worlds) for each in runs("refused")} == {(4, 0)}


def test_with_plenty_of_real_cases_that_show_losses_no_world_is_built():
    assert search_with_worlds(partial(Skill, mean=-2, cases=300), 0, 200, "faithful").requests == 0


def test_a_world_that_every_candidate_wins_is_dropped():
    run = search_with_worlds(partial(Skill, mean=5, cases=30), 0, 800, "all won")
    assert run.accounts[0].trust == "dropped" and run.in_worlds <= 32
