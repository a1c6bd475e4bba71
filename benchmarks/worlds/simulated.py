"""What worlds cost and gain in the real training code, on simulated agents whose true success is known.

    python -m benchmarks.worlds.simulated 60

Each figure is a mean over the seeds from 0 up, or from a second argument up. The constants were chosen on seeds from
1,000 up. A proposal, and each request to the Creator or its reviewer, is priced at ten episodes.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import fmean, stdev

from threadpoolctl import threadpool_limits

from tests.support.creators import CREATORS, search_with_worlds
from tests.support.landscapes import Skill, Subsets

EPISODES, REQUEST_PRICE = 500, 10
LANDSCAPES = {"Skill": partial(Skill, mean=0), "Subsets": Subsets}
#: With plenty of cases, only the Creator that would cost most is tried.
ROWS = [*((30, kind) for kind in CREATORS), (300, "unrelated")]


def measure(cases, kind, landscape, seed):
    run = search_with_worlds(partial(LANDSCAPES[landscape], cases=cases), seed, EPISODES, kind)
    own = run.in_worlds + REQUEST_PRICE * run.requests
    return run.gain, own / (run.episodes + REQUEST_PRICE * (run.proposals + run.requests))


def main(seeds):
    print("| real cases | Creator | points against no worlds, with the standard error | worlds' share of the spend |")
    with ProcessPoolExecutor(initializer=threadpool_limits, initargs=(1,)) as pool:
        cells = [*zip(*((name, seed) for name in LANDSCAPES for seed in seeds), strict=True)]
        without = {cases: [*pool.map(partial(measure, cases, None), *cells)] for cases in dict(ROWS)}
        for cases, kind in ROWS:
            runs = [*pool.map(partial(measure, cases, kind), *cells)]
            leads = [gain - other for (gain, _), (other, _) in zip(runs, without[cases], strict=True)]
            error, share = stdev(leads) / len(leads) ** 0.5, fmean(share for _, share in runs)
            print(f"| {cases} | {kind} | {fmean(leads):+.1f} ± {error:.1f} | {share:.1%} |", flush=True)


if __name__ == "__main__":
    first = int(sys.argv[2]) if len(sys.argv) > 2 else 0
    main(range(first, first + int(sys.argv[1])))
