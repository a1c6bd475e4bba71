"""A few of the simulated runs of benchmarks/claims.py."""

import pytest

from tests.support.simulation import simulate


@pytest.mark.parametrize("protocol", ["search", "sequential", "paper"])
def test_a_planted_module_is_kept_and_claimed_and_idle_ones_claim_nothing(protocol):
    planted = [simulate(seed, protocol, 0.3, 100) for seed in range(2)]
    assert all(run.kept_planted and run.verdict == "better" for run in planted)
    assert [simulate(seed, protocol, 0, 40).verdict for seed in range(2)] == ["unclear"] * 2
