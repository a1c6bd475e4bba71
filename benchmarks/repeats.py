"""How often does a run claim a gain that is not there, when every question stands five times?

    python -m benchmarks.repeats 200 [KIND...]

`trinity.optimize` runs whole, with a proposer that learns answers by heart; see tests/support/repeated_cases.py.
"""

import contextlib
import io
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.support.repeated_cases import simulate

KINDS = {
    "ids": "an id",
    "retyped": "an id, and capitals, a greeting or a typo",
    "notes": "an id, and a note that the agent does not send",
}


def outcome(seed: int, kind: str) -> tuple[str, bool]:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stderr(io.StringIO()):
        result = simulate(seed, kind)
    return result.verdict, not result.harness.is_bare


def main(count: int, kinds: list[str]) -> None:
    print("| the copies differ in | kept a change | claims a gain |\n|---|---|---|")
    with ProcessPoolExecutor() as pool:
        for kind in kinds or KINDS:
            runs = [*pool.map(partial(outcome, kind=kind), range(count))]
            kept, claims = sum(changed for _, changed in runs), sum(verdict == "better" for verdict, _ in runs)
            print(f"| {KINDS[kind]} | {kept / count:.1%} | {claims / count:.1%} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
