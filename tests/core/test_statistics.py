import itertools
import random
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.sampling import FAULTS, GRADED, RATES, coverage, false_claims, graded_coverage
from trinity.core import statistics
from trinity.core.statistics import gain, holm, interval, p_value, verdict


def tally(pairs, better, worse):
    return [1] * better + [-1] * worse + [0] * (pairs - better - worse)


counts = st.integers(0, 4)
tallies = st.lists(
    st.builds(lambda ties, better, worse: tally(1 + ties + better + worse, better, worse), counts, counts, counts),
    min_size=1,
    max_size=4,
)


def simulate(chance, rates, pairs):
    found = []
    for base, trained in rates:
        differences = [(chance.random() < trained) - (chance.random() < base) for _ in range(pairs)]
        found.append(differences)
    return found


def test_one_tasks_p_value_is_the_exact_sign_test():
    assert p_value([tally(40, 8, 2)]) == pytest.approx(2 * (1 + 10 + 45) / 1024)
    assert p_value([tally(40, 0, 0)]) == 1


def test_the_overall_p_value_counts_every_swap_with_tasks_weighted_equally():
    weights = [1 / 4] * 3 + [1 / 8] * 4
    sums = [
        sum(sign * weight for sign, weight in zip(signs, weights, strict=True))
        for signs in itertools.product((1, -1), repeat=7)
    ]
    assert p_value([tally(4, 3, 0), tally(8, 3, 1)]) == pytest.approx(sum(abs(each) >= 1 for each in sums) / 128)


def test_holm_multiplies_by_what_is_left_and_never_falls():
    assert holm([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])


@given(tallies)
def test_the_interval_holds_the_gain_and_mirrors_with_the_arms(tallies):
    low, high = interval(tallies)
    assert -1 <= low <= gain(tallies) <= high <= 1 and low < high
    assert interval([[-each for each in task] for task in tallies]) == pytest.approx((-high, -low))


def test_five_wins_of_five_are_no_claim_but_six_of_six_are():
    assert [
        verdict(interval([each]), p_value([each])) for each in (tally(5, 5, 0), tally(6, 6, 0), tally(6, 0, 6))
    ] == [
        "unclear",
        "better",
        "worse",
    ]


@pytest.mark.parametrize("rates", [[(0.5, 0.5)], [(0.1, 0.9)], [(0.1, 0.95), (0.5, 0.5), (0.05, 0.05), (0.3, 0.6)]])
def test_the_interval_covers_the_true_gain_about_as_often_as_it_says(rates):
    chance, truth = random.Random(0), sum(new - old for old, new in rates) / len(rates)
    spans = [interval(simulate(chance, rates, 24)) for _ in range(2000)]
    assert sum(low <= truth <= high for low, high in spans) / 2000 >= 0.935


@pytest.mark.parametrize("shape", [(31, 4), (50, 2), (100, 1)], ids=str)
def test_it_does_so_for_many_small_tasks_too(shape):
    assert fmean(coverage(*shape, rates, 400) for rates in RATES) >= 0.94


@pytest.mark.parametrize("shape", [(1, 40), (31, 4)], ids=str)
def test_an_arm_that_hides_its_losses_as_faults_gains_nothing_by_it(shape):
    assert max(false_claims(*shape, faults, 300) for faults in FAULTS) <= 0.05


def test_noise_is_rarely_called_a_change():
    chance = random.Random(0)
    runs = [simulate(chance, [(0.5, 0.5)] * 4, 24) for _ in range(1000)]
    assert sum(verdict(interval(each), p_value(each)) != "unclear" for each in runs) <= 50


@pytest.mark.parametrize(("pairs", "claims"), [(40, 1), (100, 5), (300, 1)])
def test_the_detectable_gain_is_found_about_four_times_in_five(pairs, claims):
    chance, effect, found = random.Random(0), statistics.detectable_gain(pairs, claims), 0
    for _ in range(400):
        differences = [(chance.random() < 0.5 + effect) - (chance.random() < 0.5) for _ in range(pairs)]
        tallies = [differences]
        found += verdict(interval(tallies), claims * statistics.p_value(tallies)) == "better"
    assert 0.75 <= found / 400 <= 0.9


@pytest.mark.parametrize(("effect", "trials"), [(0.1, 1), (0.1, 3), (0.2, 1), (0.2, 5)])
def test_the_cases_that_a_gain_needs_show_it_about_four_times_in_five(effect, trials):
    chance, found = random.Random(0), 0
    # Two episodes of a case disagree one time in five if each strays from its usual outcome this often.
    stray = (1 - 0.6**0.5) / 2
    moved = effect / (1 - 2 * stray)

    def mean(usual):
        return fmean(usual != (chance.random() < stray) for _ in range(trials))

    for _ in range(300):
        kinds, weights = [(0, 1), (1, 0), (1, 1)], [1.5 * moved, 0.5 * moved, 1 - 2 * moved]
        cases = chance.choices(kinds, weights, k=statistics.cases_needed(effect, trials))
        tallies = [[mean(trained) - mean(base) for base, trained in cases]]
        found += verdict(interval(tallies), p_value(tallies)) == "better"
    assert 0.75 <= found / 300 <= 0.93


def test_the_p_value_of_graded_scores_counts_every_swap():
    differences = [0.8, 0.4, 0.1, -0.2, 0.5]
    sums = [sum(signed) for signed in itertools.product(*((each, -each) for each in differences))]
    assert p_value([differences]) == pytest.approx(fmean(abs(each) > 1.599 for each in sums))


@pytest.mark.parametrize("shape", [(1, 40), (31, 4)], ids=str)
@pytest.mark.parametrize("scores", GRADED)
def test_intervals_of_graded_scores_cover_the_true_gain(shape, scores):
    assert graded_coverage(*shape, scores, 300) >= 0.94
