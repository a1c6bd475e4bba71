"""Kill a run at seeded random moments until it completes, and compare it with one that was left alone.

    python -m benchmarks.kills OUT KILLS [SEED]

The model is the tests' deterministic server, slowed so that most moments have calls in flight.
"""

import asyncio
import collections
import contextlib
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

from tests.support.commands import real_command
from tests.support.processes import marked, wait_until
from tests.support.projects import RESULTS, rows, write_project
from tests.support.server import ModelServer, follower
from trinity.flows.server import PrefectServer
from trinity.ledger.run import stages_in

CONCURRENCY = 4


def slowly(body: dict[str, object]) -> str:
    time.sleep(0.05)
    return follower(body)


def run(project: Path, out: Path, environment: dict[str, str], seconds: float | None) -> bool:
    """True if it completed. The clock starts with the first stage: before that, a run writes nothing."""
    with subprocess.Popen(
        real_command("run", project, "--out", out), env=environment, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL
    ) as process:
        said = [next((line for line in process.stderr if line.startswith(b"Starting")), b"")]
        said.append(process.stderr.readline())
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        process.kill()
        if process.wait() not in (0, -9):
            sys.exit(b"".join([*said, process.stderr.read()]).decode())
    return process.returncode == 0


def main(folder: Path, wanted: int, seed: int = 0) -> None:
    chance, kills, runs, again = random.Random(seed), 0, 0, 0
    struck = collections.Counter[str]()
    with contextlib.closing(PrefectServer()) as prefect, ModelServer(slowly) as server:
        asyncio.run(prefect.ready())
        environment = os.environ | prefect.settings | {"MARK": str(folder)}
        folder.mkdir(parents=True)
        project = write_project(folder / "project", server.url, limits={"concurrency": CONCURRENCY})
        run(project, folder / "alone", environment, None)
        needed = collections.Counter(map(json.dumps, server.requests))
        while kills < wanted:
            runs += 1
            out = folder / f"killed-{runs}"
            server.requests.clear()
            while not run(project, out, environment, chance.uniform(0, 4) if kills < wanted else None):
                kills += 1
                wait_until(lambda: not marked(folder, ""))
                struck.update(stages_in(out)[-1:])
            again += (collections.Counter(map(json.dumps, server.requests)) - needed).total()
            subprocess.run(real_command("verify", out), check=True, stdout=subprocess.DEVNULL)
            if any((out / name).read_bytes() != (folder / "alone" / name).read_bytes() for name in RESULTS):
                sys.exit(f"{out} ended differently.")
            if rows(out, "SELECT address FROM calls WHERE outcome = 'replied' GROUP BY 1 HAVING count(*) > 1"):
                sys.exit(f"{out} paid for a recorded reply again.")
    print(f"{kills} kills over {runs} runs, by stage {dict(struck)}. All ended the same, and no kill left a process.")
    print(f"{again} calls were paid again; {kills * CONCURRENCY} could have been in flight.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
