"""How long the report of a large run takes to write and to open.

    python -m benchmarks.page OUT

It makes a real run of 10,000 test episodes against the tests' server. Each has two steps of 1,000 characters, and an
image. Opening is timed in Chromium, from the navigation until the viewer shows its first pair.
"""

import statistics
import sys
import time
from pathlib import Path

from tests.support.browser import browser_page
from tests.support.projects import rows, run, write_project
from tests.support.server import ModelServer
from trinity.reports.page import page_of

DRIVER = """
import io, random
from PIL import Image
from trinity import Driver, Observation, Receipt, Session

class Long(Driver):
    shares_process = True

    def reset(self, world, instance=None):
        chance = random.Random(instance["seed"])
        a, b = chance.randrange(10**6), chance.randrange(10**6)
        Image.frombytes("L", (48, 48), chance.randbytes(48 * 48)).save(png := io.BytesIO(), "PNG")
        seen = Observation(text=f"{'Words. ' * 140}What is {a} + {b}?", images=[png.getvalue()])
        return Session(observation=seen, action_schema={"type": "integer"}, state=[a + b, False])

    def step(self, session, action):
        total, done = session.state
        session.state = [total, True]
        seen = Observation(text=session.observation.text)
        return Receipt(observation=seen, done=done, success=done and action == total)

def create_driver(options):
    return Long(options)
"""


def main(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    if not (out / "run/route/test-results.json").exists():
        with ModelServer() as server:
            tasks = [{"id": f"task {number}"} for number in range(5)]
            run(
                write_project(out / "project", server.url, driver=DRIVER, tasks=tasks, evaluation={"instances": 1000}),
                out / "run",
            )
    [(episodes,)] = rows(out / "run", "SELECT count(*) FROM episodes WHERE pool = 'test'")
    start, file = time.monotonic(), (out / "report.html").resolve()
    file.write_text(page_of([out / "run"]), "utf-8")
    print(f"{episodes} test episodes: {file.stat().st_size / 1e6:.1f} MB, written in {time.monotonic() - start:.1f} s")
    seconds = []
    for _ in range(5):
        with browser_page() as page:
            start = time.monotonic()
            page.goto(file.as_uri())
            page.wait_for_selector(".sides img")
            seconds.append(time.monotonic() - start)
    print(f"Opened in {statistics.median(seconds):.2f} s, the median of 5 new browsers; at most {max(seconds):.2f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
