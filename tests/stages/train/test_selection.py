"""What the search delivers, on simulated agents whose true success is known."""

import itertools
import random
from statistics import fmean

import pytest

from tests.support.landscapes import Skill, Subsets
from tests.support.projects import Heard
from tests.support.searching import run_search, simulate_search


def mean_gain(make, seeds):
    landscapes = [*map(make, range(seeds))]
    return fmean(each.gain(run_search(each, seed, 400)) for seed, each in enumerate(landscapes))


def test_small_gains_add_up():
    assert mean_gain(lambda seed: Skill(seed, mean=0), 12) > 8
    assert mean_gain(lambda seed: Subsets(seed, cases=100), 12) > 3


def test_when_every_proposal_harms_the_agent_stays_near_bare():
    assert mean_gain(lambda seed: Skill(seed, mean=-3, spread=0), 24) > -1


def adding(names):
    """A proposer that adds one prompt module for each of the names."""

    def propose(harness, episodes):
        if (name := next(names, None)) is None:
            return None
        module = {"id": name, "kind": "planning", "hook": "prompt", "description": "", "prompt": "Go."}
        return harness.model_copy(update={"modules": [*harness.modules, module]})

    return propose


@pytest.mark.parametrize(("token_price", "wanted"), [(1, "dear"), (20, "bare")])
def test_a_change_has_to_earn_its_tokens(token_price, wanted):
    def play(harness, case):
        return (case % 10 < 7, 4) if harness.modules else (case % 10 < 5, 1)

    delivered = simulate_search(adding(iter(["dear"])), play, 200, 0, max_episodes=600, token_price=token_price)
    assert delivered.label == wanted


def test_bad_changes_that_won_their_race_are_pruned():
    heard, kept = Heard(), []
    for seed in range(6):
        chance = random.Random(seed)

        def play(harness, case, chance=chance):
            worth = sum(0.05 if each.id.startswith("good") else -0.05 for each in harness.modules)
            return chance.random() < 0.3 + worth, 1

        names = (f"{kind}_{number}" for number in itertools.count() for kind in ("good", "bad"))
        delivered = simulate_search(adding(names), play, 100, seed, heard, max_episodes=800, max_proposals=16)
        kept += [each.id.partition("_")[0] for each in delivered.modules]
    recombined = " ".join(line for line in heard.lines if "the change of candidate" in line)
    assert "(remove bad" in recombined
    assert kept.count("good") > 3 * kept.count("bad")


def test_a_search_that_gains_nothing_ends_before_its_budget():
    landscape = Skill(0, mean=-10, spread=0)
    assert run_search(landscape, 0, 3000) == 0 and landscape.episodes < 1500
