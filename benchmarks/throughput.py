"""Calls per second against a slow server, and CPU time per call against an instant one, beside Inspect AI.

    python -m benchmarks.throughput OUT [PYTHON]

PYTHON is an interpreter with `inspect-ai` and `openai` installed. CPU time is that of the whole command and of all its
children, which for Trinity are the driver's worker and the Prefect server.
"""

import asyncio
import contextlib
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import aiohttp
import httpx2

from benchmarks.corridor import STEPS
from tests.support.commands import real_command
from tests.support.projects import rows, write_project

HERE = Path(__file__).parent
AT_ONCE, FEW, MANY = 64, 64, 384
#: Seconds of latency, and episodes.
SLOW = ((0.2, 1280), (1.0, 256))


@contextlib.contextmanager
def quick_server(latency: float) -> Iterator[str]:
    arguments = [sys.executable, "-m", "tests.support.quick_server", str(latency)]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def corridor(folder: Path, url: str, episodes: int, **limits: int) -> Path:
    folder.parent.mkdir(parents=True, exist_ok=True)
    tables = {"exploration": {"episodes": episodes}, "limits": {"concurrency": AT_ONCE} | limits}
    write_project(folder, url, driver=(HERE / "corridor_driver.py").read_text(), tasks=[{"id": "corridor"}], **tables)
    (folder / "corridor.py").write_text((HERE / "corridor.py").read_text())
    return folder


def measured(arguments: list[str], url: str, episodes: int) -> tuple[float, float]:
    """Seconds of CPU, and calls per second as the server saw them."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    calls, seconds, _ = httpx2.get(f"{url}/tally").json()
    assert calls == episodes * STEPS, calls
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, calls / seconds


def trinity(folder: Path, url: str, episodes: int) -> tuple[float, float]:
    figures = measured(real_command("explore", corridor(folder, url, episodes), "--out", folder / "run"), url, episodes)
    assert rows(folder / "run", "SELECT count(*) FROM calls WHERE outcome = 'replied'") == [(episodes * STEPS,)]
    return figures


def first_call(folder: Path) -> float:
    """Seconds from `trinity run` to its first model call, which is all that its cap allows."""
    with quick_server(0) as url:
        arguments, began = (
            real_command("run", corridor(folder, url, 1, max_calls=1), "--out", folder / "run"),
            time.monotonic(),
        )
        subprocess.run(arguments, capture_output=True)
        return httpx2.get(f"{url}/tally").json()[2] - began


async def bare_client(url: str, calls: int) -> None:
    """Requests and nothing else: the most that this machine allows."""

    async def episode() -> None:
        for _ in range(calls // AT_ONCE):
            async with session.post(f"{url}/chat/completions", data=b" " * 2000) as response:
                await response.read()

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(episode() for _ in range(AT_ONCE)))


def main(out: Path, python: str | None = None) -> None:
    def inspect_ai(folder: Path, url: str, episodes: int) -> tuple[float, float]:
        return measured([python, str(HERE / "corridor_inspect.py"), url, str(episodes), str(folder)], url, episodes)

    print(f"first call after {median(first_call(out / f'first-{n}') for n in range(5)):.1f} s", flush=True)
    with quick_server(latency := SLOW[0][0]) as url:
        asyncio.run(bare_client(url, 100 * AT_ONCE))
        calls, seconds, _ = httpx2.get(f"{url}/tally").json()
        print(f"{latency} s, a bare client: {calls / seconds * latency / AT_ONCE:.1%} of the ideal", flush=True)
    for latency, episodes in SLOW:
        with quick_server(latency) as url:
            _, rate = trinity(out / f"slow-{latency}", url, episodes)
        print(f"{latency} s: {rate:.1f} calls a second, {rate * latency / AT_ONCE:.1%} of the ideal", flush=True)
    with quick_server(0) as url:
        for tool in (trinity, inspect_ai) if python else (trinity,):
            (few, _), (many, rate) = (tool(out / f"{tool.__name__}-{count}", url, count) for count in (FEW, MANY))
            whole, further = many / (MANY * STEPS), (many - few) / ((MANY - FEW) * STEPS)
            print(
                f"{tool.__name__}: {1000 * whole:.2f} ms of CPU a call over {MANY * STEPS} calls, "
                f"{1000 * further:.2f} ms for each further call, {rate:.0f} calls a second",
                flush=True,
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
