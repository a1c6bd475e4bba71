"""What `trinity proxy` adds to a call, and what it holds, with one advising module.

    python -m benchmarks.proxy

The client, the proxy and the server are three processes. Memory is the resident size of the proxy and its sandboxes.
"""

import asyncio
import contextlib
import itertools
import os
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median, quantiles

import aiohttp

from benchmarks.throughput import quick_server
from tests.support.exports import export_harness
from tests.support.projects import command
from trinity.harness.starters import starters

STREAMS, REQUESTS, STEPS, STREAM_SECONDS = 200, 20_000, 5, 2.0
SYSTEM = {"role": "system", "content": "Serve the customer by the shop's policy. " * 50}
REFUSED = {
    "33 MB": b" " * (33 << 20),
    "not JSON": b'{"messages": [' + b"x" * 1_000_000,
    "nested 100,000 deep": b"[" * 100_000,
    "10,001 messages": b'{"messages": [' + b",".join([b'{"role": "user", "content": "x"}'] * 10_001) + b"]}",
}


@contextlib.contextmanager
def proxied(url):
    [module] = [each.module for each in starters() if each.module.id == "calculator"]
    variables = os.environ | {"TRINITY_PROVIDER": "openai", "TRINITY_MODEL": "m", "TRINITY_BASE_URL": url}
    with tempfile.TemporaryDirectory() as folder:
        arguments = command("proxy", export_harness(Path(folder), modules=[module]), "--port", "0")
        with subprocess.Popen(arguments, env=variables, stdout=subprocess.PIPE, text=True) as proxy:
            try:
                yield proxy.stdout.readline().split()[-1], proxy.pid
            finally:
                proxy.terminate()


def megabytes(pid):
    process = Path(f"/proc/{pid}")
    children = [child for task in process.glob("task/*/children") for child in task.read_text().split()]
    own = int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
    return own + sum(map(megabytes, children))


def conversation(number, reply):
    """Each request of one conversation. No two conversations are alike."""
    messages = [SYSTEM]
    for step in range(STEPS):
        messages = [*messages, {"role": "user", "content": f"What is {number} * {step + 2}? " + "Do tell. " * 30}]
        yield {"model": "m", "messages": messages}
        messages = [*messages, {"role": "assistant", "content": reply}]


async def latency(client, direct, served):
    times = {direct: [], served: []}
    for number, url in itertools.product(range(200), times):
        for body in conversation(number, '{"answer":"walk"}'):
            start = time.perf_counter()
            async with client.post(f"{url}/chat/completions", json=body) as response:
                assert "choices" in await response.json() and "x-trinity" not in response.headers
            times[url].append(1000 * (time.perf_counter() - start))
    for name, own in zip(("direct", "through the proxy"), times.values(), strict=True):
        print(f"{name}: median {median(own):.2f} ms, 99th percentile {quantiles(own, n=100)[-1]:.2f} ms")


async def refusals(client, served):
    for name, body in REFUSED.items():
        start = time.perf_counter()
        async with client.post(f"{served}/chat/completions", data=aiohttp.BytesPayload(body)) as response:
            print(f"{name}: {response.status} in {1000 * (time.perf_counter() - start):.0f} ms")


async def streams(client, served, pid):
    numbers, begun, ended, most = iter(range(REQUESTS // STEPS)), 0, 0, 0

    async def talk():
        nonlocal begun, ended, most
        for body in (body for number in numbers for body in conversation(number, f"So{' on' * 20}.")):
            async with client.post(f"{served}/chat/completions", json=body | {"stream": True}) as response:
                first = await response.content.readany()
                begun += 1
                most = max(most, begun - ended)
                assert (first + await response.read()).endswith(b"data: [DONE]\n\n")
            if (ended := ended + 1) % (REQUESTS // 10) == 0:
                print(f"after {ended} requests: {megabytes(pid):.0f} MB, up to {most} streams open", flush=True)

    await asyncio.gather(*(talk() for _ in range(STREAMS)))


async def main():
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as client:
        for seconds in (0, 0.02):
            print(f"A model that takes {1000 * seconds:.0f} ms")
            with quick_server(seconds) as direct, proxied(direct) as (served, _):
                await latency(client, direct, served)
        with quick_server(STREAM_SECONDS) as direct, proxied(direct) as (served, pid):
            await refusals(client, served)
            await streams(client, served, pid)


if __name__ == "__main__":
    asyncio.run(main())
