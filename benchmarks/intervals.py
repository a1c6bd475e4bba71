"""How often does the 95% interval hold the true gain, and how often is a gain claimed where there is none?

python -m benchmarks.intervals 10000
"""

import sys

from tests.support.sampling import FAULTS, RATES, coverage, false_claims

#: Tasks, and the cases of each.
SHAPES = [(1, 40), (7, 24), (31, 4), (50, 2), (100, 1)]


def main(runs: int) -> None:
    print("| tasks, cases | coverage | false claims | with faults, at most |")
    print("|---" * 4 + "|")
    for shape in SHAPES:
        covered = [coverage(*shape, rates, runs) for rates in RATES]
        plain, *faulty = (false_claims(*shape, faults, runs) for faults in FAULTS)
        figures = f"{min(covered):.1%} to {max(covered):.1%} | {plain:.1%} | {max(faulty):.1%}"
        print(f"| {shape[0]}, {shape[1]} | {figures} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
