"""A few of the simulated runs of benchmarks/claims.py."""

import pytest

from tests.support.simulation import simulate


@pytest.mark.parametrize(
    ("protocol", "budget"), [("search", {"max_episodes": 300}), ("sequential", {}), ("paper", {"iterations": 2})]
)
def test_a_planted_module_is_kept_and_claimed_and_idle_ones_claim_nothing(protocol, budget):
    planted = [simulate(seed, protocol, 0.3, 100, **budget) for seed in range(2)]
    assert all(run.kept_planted and run.verdict == "better" for run in planted)
    assert [simulate(seed, protocol, 0, 40, **budget).verdict for seed in range(2)] == ["unclear"] * 2
