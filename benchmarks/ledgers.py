"""Time and memory of `verify`, `metrics` and a resume, on an explore stage of some size that was stopped near its end.

    python -m benchmarks.ledgers OUT 100000 1000000

To spare the calls, most episodes are written straight to the ledger: a real one's events, with each case's own address
and text. The resume is the real command. It plays the last 64 episodes and seals the stage.
"""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.corridor import STEPS, sight
from benchmarks.throughput import AT_ONCE, corridor, quick_server
from tests.support.commands import real_command
from tests.support.projects import close_loop, rows, run
from trinity.core.data import sha256
from trinity.core.errors import LimitReached
from trinity.ledger.chain import FILE_NAME
from trinity.ledger.writer import Writer
from trinity.stages.pipeline.run import mark_head

#: A call, its reply and its prompt for each step, and the episode.
EVENTS_AN_EPISODE = 3 * STEPS + 1
BARE_READ = """
import duckdb, hashlib, sys
for file in sys.argv[1:]:
    connection = duckdb.connect(file, read_only=True)
    connection.execute("SELECT prev_hash, seq, kind, payload, hash FROM events")
    while rows := connection.fetchmany(2048):
        for previous, seq, kind, payload, _ in rows:
            hashlib.sha256(f"{previous}\\n{seq}\\n{kind}\\n{payload}".encode()).hexdigest()
    connection.execute("SELECT hash, data FROM artifacts")
    while rows := connection.fetchmany(2048):
        for _, data in rows:
            hashlib.sha256(data).hexdigest()
"""


async def fill(out: Path) -> None:
    first, *cases = json.loads((out / "discover/handoff.json").read_text())["pools"]["corridor"]["practice"]
    async with contextlib.aclosing(Writer.open(out / "explore")) as ledger:
        events = [event for event in ledger.events("call", "reply", "episode") if first["id"] in event.payload]
        texts = [sight(first["instance"]["seed"], step) for step in range(STEPS + 1)]
        prompts = [next(data for _, data in ledger.artifacts() if text.encode() in data) for text in texts[:-1]]
        for number, case in enumerate(cases[:-AT_ONCE]):
            own = [sight(case["instance"]["seed"], step) for step in range(STEPS + 1)]
            changes = [(first["id"], case["id"]), *zip(texts, own, strict=True)]
            changes.append((json.dumps(first["instance"]["seed"]) + "}", json.dumps(case["instance"]["seed"]) + "}"))
            for prompt, old, new in zip(prompts, texts, own, strict=False):
                changes.append((sha256(prompt), ledger.put(prompt.replace(old.encode(), new.encode()))))
            for _, kind, payload, _, _ in events:
                for old, new in changes:
                    payload = payload.replace(old, new)
                ledger.append_text(kind, payload)
            if number % 200 == 0:
                await ledger.commit()
        await ledger.commit()
        mark_head(out / "explore", ledger, sealed=False)


def prepare(folder: Path, url: str, episodes: int) -> None:
    with contextlib.suppress(LimitReached):
        run(corridor(folder, url, episodes, concurrency=1, max_calls=STEPS), folder / "run", ["discover", "explore"])
    close_loop()
    asyncio.run(fill(folder / "run"))


def timed(arguments: list[str], status: int = 0) -> tuple[float, float]:
    """Seconds, and the peak megabytes of the largest process."""
    began, process = time.monotonic(), subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, ending, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(ending)
    assert process.returncode == status, (arguments, process.returncode)
    return time.monotonic() - began, usage.ru_maxrss * 1024 / 1e6


def measure(folder: Path, url: str, events: int) -> str:
    episodes, out = events // EVENTS_AN_EPISODE + AT_ONCE + 1, folder / "run"
    # In a process of its own, since a child's peak memory starts at its parent's.
    subprocess.run([sys.executable, "-m", __spec__.name, "prepare", folder, url, str(episodes)], check=True)
    figures = {
        "bare read": timed([sys.executable, "-c", BARE_READ, *map(str, out.glob(f"*/{FILE_NAME}"))]),
        "verify": timed(real_command("verify", out), status=3),
        "metrics": timed(real_command("metrics", out)),
        "resume": timed(real_command("explore", corridor(folder, url, episodes), "--out", out)),
        "verify, sealed": timed(real_command("verify", out)),
        "metrics, sealed": timed(real_command("metrics", out)),
    }
    [(count,)] = rows(out, "SELECT count(*) FROM events")
    return f"{count} events\n" + "\n".join(f"  {name}: {s:.1f} s, {mb:.0f} MB" for name, (s, mb) in figures.items())


if __name__ == "__main__":
    if sys.argv[1] == "prepare":
        prepare(Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
    else:
        with quick_server(0) as address:
            for size in sys.argv[2:]:
                print(measure(Path(sys.argv[1]) / size, address, int(size)), flush=True)
