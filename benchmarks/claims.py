"""How often does a run claim a gain, when there is none and when there is one?

    python -m benchmarks.claims 200 [PROTOCOL...]

The real stages run against an actor that wins half of all episodes by chance; see tests/support/simulation.py.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.support.simulation import simulate

SCENARIOS = {
    "no change helps, 40 instances": {"effect": 0, "instances": 40},
    "+30 points, 100 instances, offered until kept": {"effect": 0.3, "instances": 100},
    "+30 points, 100 instances, offered once": {"effect": 0.3, "instances": 100, "offers": 1},
}


def main(count: int, protocols: list[str]) -> None:
    print("| scenario | protocol | kept a change | claims a gain | kept the planted one and claims |")
    print("|---" * 5 + "|")
    with ProcessPoolExecutor() as pool:
        for name, scenario in SCENARIOS.items():
            for protocol in protocols or ("search", "sequential", "paper"):
                runs = list(pool.map(partial(simulate, protocol=protocol, **scenario), range(count)))
                kept = sum(run.kept_any for run in runs)
                claims = sum(run.verdict == "better" for run in runs)
                both = sum(run.verdict == "better" and run.kept_planted for run in runs)
                planted = f"{both / count:.1%}" if scenario["effect"] else ""
                print(f"| {name} | {protocol} | {kept / count:.1%} | {claims / count:.1%} | {planted} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
