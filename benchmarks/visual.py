"""Memory and disk for episodes of 16 steps, each with a new screenshot of 1.5 MB, 16 at once.

    python -m benchmarks.visual OUT 160

Memory is the peak of the largest process.
"""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.throughput import quick_server
from tests.support.commands import real_command
from tests.support.projects import rows, write_project

DRIVER = """
import io, random
from PIL import Image
from trinity import Driver, Observation, Receipt, Session

def screen(seed, step):
    pixels, file = random.Random(f"{seed} {step}").randbytes(1_500_000), io.BytesIO()
    Image.frombytes("RGB", (1000, 500), pixels).save(file, "PNG", compress_level=0)
    return Observation(text=f"Screen {step}.", images=[file.getvalue()])

class Screens(Driver):
    shares_process = True

    def initial_state(self, world, instance):
        return instance

    def reset(self, world, instance=None):
        seed = instance["seed"]
        return Session(observation=screen(seed, 0), action_schema={"enum": ["walk"]}, state=[seed, 0])

    def step(self, session, action):
        session.state[1] += 1
        return Receipt(observation=screen(*session.state), done=session.state[1] == 16)

def create_driver(options):
    return Screens(options)
"""


def peak(*arguments):
    with subprocess.Popen(real_command(*arguments), stdout=subprocess.DEVNULL) as process:
        _, status, used = os.wait4(process.pid, 0)
    assert status == 0, arguments
    print(f"{arguments[0]}: {used.ru_maxrss / 1000:.0f} MB", flush=True)


def main(out, episodes):
    out.mkdir(parents=True)
    with quick_server(0.2) as url:
        tasks = [{"id": "screens", "action_budget": 16}]
        project = write_project(out / "project", url, driver=DRIVER, tasks=tasks, exploration={"episodes": episodes})
        peak("explore", project, "--out", run := out / "run")
    peak("metrics", run)
    peak("verify", run)
    [(images,)] = rows(run, "SELECT sum(n) FROM (SELECT (payload->>'bytes')::INT AS n FROM events) WHERE n > 1e6")
    stored = sum(file.stat().st_size for file in run.rglob("*") if file.is_file())
    print(f"images: {images / 1e6:.0f} MB; the run on disk: {stored / 1e6:.0f} MB")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
