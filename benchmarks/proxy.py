"""What `trinity proxy` adds to a call, beside LiteLLM's proxy, and how much memory it holds.

    python -m benchmarks.proxy [LITELLM]

LITELLM is the `litellm` executable of another environment, which has `litellm[proxy]` installed. The client, each
proxy and the model's server are separate processes on loopback. CPU time and memory include a proxy's children.
"""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

import aiohttp

from benchmarks.throughput import quick_server
from tests.support.exports import export_harness
from tests.support.projects import command
from trinity.core.data import parse_json
from trinity.harness.starters import starters
from trinity.models.wire import DIALECTS

#: Conversations of `STEPS` requests for each proxy, by the seconds that the model takes.
CONVERSATIONS = {0: 60, 0.02: 15}
STEPS, LONG_STEPS, LAST_STEPS, LONG_CONVERSATIONS = 5, 200, 20, 2
STREAMS, REQUESTS, STREAM_SECONDS = 200, 3000, 1.0
PROMPT = "Serve the customer by the shop's policy. " * 50
SYSTEM, REPLY, KEY = {"role": "system", "content": PROMPT}, '{"answer":"walk"}', "sk-benchmark-on-loopback"
TEXT = {"own_prompt": PROMPT, "system_prompt": f"Be brief. {PROMPT}"}
MODULE = {"modules": [each.module for each in starters() if each.module.id == "calculator"]}
#: Each keeps LiteLLM from fetching a file at its start.
LOCAL = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
REFUSED = {
    "33 MB": b" " * (33 << 20),
    "not JSON": b'{"messages": [' + b"x" * 1_000_000,
    "nested 100,000 deep": b"[" * 100_000,
    "10,001 messages": b'{"messages": [' + b",".join([b'{"role": "user", "content": "x"}'] * 10_001) + b"]}",
}


class Server(NamedTuple):
    url: str
    pid: int | None = None


@contextlib.contextmanager
def trinity(url, harness):
    variables = {"TRINITY_PROVIDER": "openai", "TRINITY_MODEL": "m", "TRINITY_BASE_URL": url, "TRINITY_PROXY_KEY": KEY}
    with tempfile.TemporaryDirectory() as folder:
        arguments = command("proxy", export_harness(Path(folder), **harness), "--port", "0")
        with subprocess.Popen(arguments, env=os.environ | variables, stdout=subprocess.PIPE, text=True) as proxy:
            try:
                yield Server(proxy.stdout.readline().split()[-1], proxy.pid)
            finally:
                proxy.terminate()


@contextlib.contextmanager
def litellm(executable, urls):
    """One worker in production mode, with a master key, no database and no logging. `urls` are by model name."""
    models = [
        {"model_name": name, "litellm_params": {"model": "openai/m", "api_base": url, "api_key": "none"}}
        for name, url in urls.items()
    ]
    config = {"model_list": models, "general_settings": {"master_key": KEY}, "litellm_settings": {"telemetry": False}}
    variables = {"PATH": os.environ["PATH"], "LITELLM_MODE": "PRODUCTION", "LITELLM_LOG": "ERROR"}
    variables |= {f"LITELLM_LOCAL_{name}": "True" for name in LOCAL}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.yaml").write_text(json.dumps(config))
        arguments = [Path(executable).absolute(), "--config", "config.yaml", "--host", "127.0.0.1", "--port", str(port)]
        with subprocess.Popen(arguments, env=variables, cwd=folder, stdout=subprocess.DEVNULL) as proxy:
            try:
                while not is_listening(port):
                    assert proxy.poll() is None, "LiteLLM did not start."
                    time.sleep(0.2)
                yield Server(f"http://127.0.0.1:{port}/v1", proxy.pid)
            finally:
                proxy.terminate()


def is_listening(port):
    with socket.socket() as line:
        return line.connect_ex(("127.0.0.1", port)) == 0


def total(pid, measure):
    """Add up `measure` over the /proc folders of a process and all its descendants."""
    try:
        process = Path(f"/proc/{pid}")
        children = [child for task in process.glob("task/*/children") for child in task.read_text().split()]
        return measure(process) + sum(total(child, measure) for child in children)
    except (FileNotFoundError, ProcessLookupError):
        return 0


def megabytes(pid):
    return total(pid, lambda each: int((each / "statm").read_text().split()[1])) * os.sysconf("SC_PAGE_SIZE") / 1e6


def cpu_milliseconds(pid):
    ticks = total(pid, lambda each: sum(map(int, (each / "stat").read_text().rpartition(")")[2].split()[11:15])))
    return 1000 * ticks / os.sysconf("SC_CLK_TCK")


def conversation(number, reply=REPLY, steps=STEPS, model="m"):
    """Each request of one conversation. No two conversations are alike."""
    messages = [SYSTEM]
    for step in range(steps):
        messages = [*messages, {"role": "user", "content": f"What is {number} * {step + 2}? " + "Do tell. " * 30}]
        yield {"model": model, "messages": messages}
        messages = [*messages, {"role": "assistant", "content": reply}]


async def timed(client, server, bodies):
    """The milliseconds that each request takes, with no pause between them."""
    times = []
    for data in [json.dumps(body).encode() for body in bodies]:
        start = time.perf_counter()
        async with client.post(f"{server.url}/chat/completions", data=data) as response:
            assert "choices" in await response.json() and "x-trinity" not in response.headers
        times.append(1000 * (time.perf_counter() - start))
    return times


async def compare(client, servers, conversations, counted):
    """Play each conversation on each server in turn. Print the figures of its last `counted` requests."""
    times, cpu = {name: [] for name in servers}, {}
    for name, server in servers.items():
        await timed(client, server, conversation(-1, model=conversations[0][0]["model"]))
        cpu[name] = cpu_milliseconds(server.pid)
    for bodies in conversations:
        for name, server in servers.items():
            times[name] += (await timed(client, server, bodies))[-counted:]
    for name, own in times.items():
        used = (cpu_milliseconds(servers[name].pid) - cpu[name]) / sum(map(len, conversations))
        figures = f"median {median(own):.2f} ms, 99th percentile {quantiles(own, n=100, method='inclusive')[-1]:.2f} ms"
        added = f", added {median(own) - median(times['direct']):.2f} ms, mean CPU over all turns {used:.2f} ms"
        print(f"  {name}: {figures}{added * (name != 'direct')}", flush=True)


def reading_milliseconds(body):
    """How long Trinity takes to parse and check a request, whatever the harness."""
    data = json.dumps(body).encode()
    return 1000 * median(timeit.repeat(lambda: DIALECTS["chat"].read(parse_json(data), {}), number=1, repeat=21))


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


async def latency(client, executable):
    with contextlib.ExitStack() as stack:
        urls = {seconds: stack.enter_context(quick_server(seconds)) for seconds in CONVERSATIONS}
        # One LiteLLM serves both models, since it is slow to start.
        names = {seconds: f"m{seconds}" if seconds else "m" for seconds in urls}
        models = {names[seconds]: url for seconds, url in urls.items()}
        others = {"LiteLLM": stack.enter_context(litellm(executable, models))} if executable else {}
        for seconds, url in urls.items():
            with trinity(url, TEXT) as text, trinity(url, MODULE) as module:
                servers = {"direct": Server(url), "text changes": text, "a module": module} | others
                print(f"Conversations of {STEPS} turns, with a model that takes {1000 * seconds:.0f} ms")
                short = [[*conversation(number, model=names[seconds])] for number in range(CONVERSATIONS[seconds])]
                await compare(client, servers, short, STEPS)
                if not seconds:
                    long = [[*conversation(1000 + number, steps=LONG_STEPS)] for number in range(LONG_CONVERSATIONS)]
                    reading = reading_milliseconds(long[0][-LAST_STEPS // 2])
                    print(f"The last {LAST_STEPS} of {LONG_STEPS} turns. Reading one request takes {reading:.2f} ms")
                    await compare(client, servers, long, LAST_STEPS)


async def main(executable=None):
    headers = {"authorization": f"Bearer {KEY}", "content-type": "application/json"}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers) as client:
        await latency(client, executable)
        with quick_server(STREAM_SECONDS) as url, trinity(url, MODULE) as server:
            await refusals(client, server.url)
            await streams(client, *server)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
