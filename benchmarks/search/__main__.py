"""The real training code against GEPA from PyPI, on simulated agents whose true success is known.

    python -m benchmarks.search 50

Each figure is the mean true gain, in points, over the seeds from 0 up, with its standard error. The search's constants
were chosen on seeds from 1,000 up. The landscapes are in tests/support/landscapes.py.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import fmean, stdev

from threadpoolctl import threadpool_limits

from benchmarks.search.gepa_arm import run_gepa
from tests.support.landscapes import Skill, Subsets
from tests.support.searching import run_search

BUDGETS = (400, 1500)
LANDSCAPES = {
    "Skill": {f"mean {mean:+}": partial(Skill, mean=mean) for mean in (-2, 0, 2)},
    "Subsets": {f"{cases} cases": partial(Subsets, cases=cases) for cases in (30, 100, 1000)},
    "Harm": {"every proposal -3": partial(Skill, mean=-3, spread=0)},
}
ARMS = ("search", "search at GEPA's proposals", "GEPA, half to validate", "GEPA as advised", "GEPA, current best")


def play(make, episodes, seed):
    """Return each arm's true gain, proposals and episodes."""

    def measure(run, **settings):
        landscape = make(seed)
        return landscape.gain(run(landscape, seed, episodes, **settings)), landscape.proposals, landscape.episodes

    # With more validation cases than this, GEPA would spend its whole budget on its first few candidates.
    half = min(make(seed).cases // 2, 50)
    # Its authors advise a budget of 15 to 30 times the validation set.
    advised = min(half, episodes // 30)
    rivals = [
        measure(run_gepa, validation=half),
        measure(run_gepa, validation=advised),
        measure(run_gepa, validation=advised, candidate_selection_strategy="current_best"),
    ]
    return [measure(run_search), measure(run_search, max_proposals=max(rivals[0][1], 1)), *rivals]


def main(seeds):
    with ProcessPoolExecutor(initializer=threadpool_limits, initargs=(1,)) as pool:
        for name, cells in LANDSCAPES.items():
            print(f"\n| {name} | episodes | {' | '.join(ARMS)} |\n{'|---' * (2 + len(ARMS))}|")
            means = []
            for episodes in BUDGETS:
                for label, make in cells.items():
                    arms = [*zip(*pool.map(partial(play, make, episodes), range(seeds)), strict=True)]
                    means.append([fmean(gain for gain, _, _ in runs) for runs in arms])
                    print(f"| {label} | {episodes} | {' | '.join(map(_cell, arms))} |", flush=True)
            print(f"| mean | | {' | '.join(f'{fmean(column):.1f}' for column in zip(*means, strict=True))} |")
    print("\nIn brackets: the mean numbers of proposals and of episodes.")


def _cell(runs):
    gains, proposals, episodes = zip(*runs, strict=True)
    return (
        f"{fmean(gains):.1f} ± {stdev(gains) / len(gains) ** 0.5:.1f} ({fmean(proposals):.0f}, {fmean(episodes):.0f})"
    )


if __name__ == "__main__":
    main(int(sys.argv[1]))
