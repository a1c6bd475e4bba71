"""The pure decisions: pools, the tree, the gate and the evidence shown."""

import itertools
import random

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from trinity.adapters.playable import Case
from trinity.harness.agent import Decision
from trinity.ledger.records.episodes import Episode, Step, StoredObservation
from trinity.stages.analyse import build_tree
from trinity.stages.discover.splits import Splitter
from trinity.stages.evidence import Evidence
from trinity.stages.train.gate import SequentialTest

states = st.lists(st.integers(0, 30), max_size=60)
quotas = st.fixed_dictionaries({pool: st.integers(1, 10) for pool in ("practice", "gate", "test")})
needs = st.dictionaries(st.sampled_from("stuvw"), st.sets(st.sampled_from("abcd")), min_size=1)


def split(states, quotas, owners):
    splitter = Splitter(quotas, owners)
    for number, state in enumerate(states):
        splitter.add(Case(id=str(state), instance={"seed": number}))
    return splitter.pools()


@given(states, states, quotas)
def test_no_case_stands_in_two_pools_even_across_tasks_or_twice_in_one(first, second, quotas):
    owners = {}
    splits = [split(first, quotas, owners), split(second, quotas, owners)]
    ids = {pool: {case.id for hand in splits for case in getattr(hand, pool)} for pool in quotas}
    assert all(not ids[one] & ids[other] for one, other in itertools.combinations(ids, 2))
    assert all(
        len({case.id for case in cases}) == len(cases) <= quotas[pool] for hand in splits for pool, cases in hand
    )


@given(states, quotas)
def test_every_distinct_case_is_dealt_until_the_pools_are_full(states, quotas):
    pools = split(states, quotas, {})
    assert sum(len(cases) for _, cases in pools) == min(len(set(states)), sum(quotas.values()))
    assert pools.filled().disjoint == (len(set(states)) != 1)


@given(needs)
def test_each_task_ends_at_the_one_node_that_holds_its_capabilities(needs):
    nodes = build_tree(needs, dict.fromkeys(needs, "d"))
    for task, capabilities in needs.items():
        [node] = [node for node in nodes if task in node.ending]
        assert set(node.id.split(">")[1:]) == capabilities
    ids = [node.id for node in nodes]
    assert all(ids.index(node.parent) < ids.index(node.id) for node in nodes[1:])
    assert nodes == build_tree(dict(reversed(needs.items())), dict.fromkeys(needs, "d"))


@given(needs)
def test_siblings_share_no_task(needs):
    for one, other in itertools.combinations(build_tree(needs, dict.fromkeys(needs, "d")), 2):
        assert one.parent != other.parent or not set(one.tasks) & set(other.tasks)


def test_capabilities_are_ordered_by_domains_then_tasks_then_key():
    needs = {"s": {"wide", "many", "b", "a"}, "t": {"many"}, "u": {"many"}, "v": {"wide"}}
    nodes = build_tree(needs, {"s": "x", "t": "x", "u": "x", "v": "y"})
    assert [node.id for node in nodes if "s" in node.ending] == ["root>wide>many>a>b"]


def decide(differences, limit=40):
    test = SequentialTest(10, limit)
    for difference in differences:
        if test.decided:
            break
        test.add(difference)
    return test


@pytest.mark.parametrize(
    ("differences", "kept", "pairs"),
    [([1] * 9, True, 6), ([-1] * 9, False, 3), ([0] * 50, False, 35), ([None, 1, 0] * 9, True, 17)],
)
def test_the_gate_stops_as_soon_as_it_knows(differences, kept, pairs):
    test = decide(differences)
    assert (test.decided, test.kept, len(test.pairs)) == (True, kept, pairs)


@given(st.lists(st.sampled_from([-1, 0, 1, 1]), min_size=20, max_size=20))
def test_stopping_for_futility_never_changes_the_verdict(differences):
    wealth = itertools.accumulate(differences, lambda so_far, d: so_far * (1 + d / 2), initial=1.0)
    assert decide(differences, 20).kept == (next((each for each in wealth if not 0.2 < each < 10), 0) >= 10)


@pytest.mark.parametrize(("effect", "low", "high"), [(-0.1, 0, 0.025), (0, 0.04, 0.07), (0.3, 0.75, 0.83)])
def test_the_gate_keeps_changes_at_the_documented_rates(effect, low, high):
    chance = random.Random(0)
    pairs = iter(lambda: (chance.random() < 0.5 + effect) - (chance.random() < 0.5), None)
    assert low <= sum(decide(pairs).kept for _ in range(4000)) / 4000 <= high


def episode(steps, length, pool="practice"):
    step = Step(
        observation=StoredObservation(text="x" * length, images=(), data=None),
        action_schema=None,
        decision=Decision(action=1),
    )
    known = {"address": "a", "task": "t", "harness": "bare", "reason": "", "case": Case(id="c", instance={})}
    return Episode(**known, pool=pool, outcome="lost", steps=(step,) * steps)


@given(st.lists(st.tuples(st.integers(1, 200), st.integers(0, 5000)), min_size=1, max_size=8), st.integers(200, 5000))
@example([(40, 0)], 360)
def test_evidence_stays_near_its_size_and_offers_only_what_it_shows(shapes, chars):
    evidence = Evidence([episode(*shape) for shape in shapes], chars)
    assert "1.1" in evidence.quotes and len(evidence.text) <= 1.6 * chars + 100
    assert all(f"[{reference}] {quote.text}" in evidence.text for reference, quote in evidence.quotes.items())


def test_a_gate_episode_cannot_be_shown_to_an_author():
    with pytest.raises(AssertionError, match="only practice"):
        Evidence([episode(1, 1, "gate")], 500)
