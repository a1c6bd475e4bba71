"""How often does the 95% interval hold the true gain, and how often is a gain claimed where there is none?

python -m benchmarks.intervals 10000
"""

import sys

from tests.support.sampling import FAULTS, GRADED, RATES, coverage, false_claims, graded_coverage

#: Tasks, and the cases of each.
SHAPES = [(1, 40), (7, 24), (31, 4), (50, 2), (100, 1)]


def main(runs: int) -> None:
    print("| tasks, cases | coverage, wins | coverage, graded | false claims | with faults, at most |")
    print("|---" * 5 + "|")
    for shape in SHAPES:
        covered = [coverage(*shape, rates, runs) for rates in RATES]
        plain, *faulty = (false_claims(*shape, faults, runs) for faults in FAULTS)
        graded = min(graded_coverage(*shape, scores, runs) for scores in GRADED)
        figures = f"{min(covered):.1%} to {max(covered):.1%} | {graded:.1%} or more | {plain:.1%} | {max(faulty):.1%}"
        print(f"| {shape[0]}, {shape[1]} | {figures} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
