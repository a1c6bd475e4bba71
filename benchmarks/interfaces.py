"""Time each interface on a small input, and on one that is a hundred times larger.

    python benchmarks/interfaces.py [runs|optimize|serving ...]

It uses only what the manual shows, so it also measures another release: put that checkout on PYTHONPATH. Every
interface runs in a new process, against a model on loopback that answers at once. CPU time includes the process's
children, but not the model. Memory is the peak of the largest process.
"""

import contextlib
import functools
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

import psutil

SCALES = (1, 100)
#: The small input. The episodes are the budget of training, and the examples are those in an export.
EPISODES, TEST_CASES, EXAMPLES = 16, 4, 50
EXAMPLE_WORDS, LATER_REQUESTS = 300, 100
CAREFUL = "Think carefully."

DRIVER = """
from trinity import Driver, Observation, Receipt, Session

class Questions(Driver):
    shares_process = True

    def reset(self, world, instance=None):
        seen = Observation(text=f"Question {instance['seed']}")
        return Session(observation=seen, action_schema={"type": "string", "enum": ["no", "yes"]})

    def step(self, session, action):
        return Receipt(observation=Observation(text="Over."), done=True, success=action == "yes")

def create_driver(options):
    return Questions(options)
"""
PROJECT = """
models.server = {{ provider = "openai", model = "m", base_url = "{url}", usd_per_mtok = {{ input = 1, output = 5 }} }}
training = {{ max_episodes = {episodes}, world_attempts = 0, starters = false, proposer = "interfaces:propose" }}
evaluation = {{ instances = {test_cases} }}
tasks = [{{ id = "questions", driver = "./driver.py" }}]
"""
NEAREST_EXAMPLE = {
    "id": "nearest",
    "kind": "inference",
    "hook": "advise",
    "description": "Shows the answer of the most similar example.",
    "inputs": ["observation", "examples"],
    "source": "def run(inputs, carry):\n    return inputs['examples'](inputs['observation']['text'])[0]['answer'], 0\n",
}


class Model(ThreadingHTTPServer):
    """Each sentence that tells it to be careful makes it right on a few more questions, so a search keeps going."""

    request_queue_size, daemon_threads = 256, True

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Completions)
        self.url, self.calls = f"http://127.0.0.1:{self.server_port}/v1", []
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Completions(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.calls.append(None)
        careful = str(body["messages"][0]).count(CAREFUL)
        text = "yes" if random.Random(str(body["messages"][-1])).random() < 1 - 0.8 ** (1 + careful) else "no"
        if schema := body.get("response_format", {}).get("json_schema", {}).get("schema"):
            text = json.dumps({"answer": text} if "answer" in schema["properties"] else plainest(schema, schema))
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
        reply = json.dumps({"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 10}}).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_: object) -> None:
        pass


def plainest(schema: dict[str, Any], root: dict[str, Any]) -> object:
    """A value that fits the schema, which is all that the analysis needs of its author."""
    if "$ref" in schema:
        return plainest(functools.reduce(dict.get, schema["$ref"].split("/")[1:], root), root)
    if "anyOf" in schema:
        return plainest(schema["anyOf"][0], root)
    if "enum" in schema or "const" in schema:
        return schema.get("enum", [schema.get("const")])[0]
    if schema["type"] == "object":
        return {name: plainest(field, root) for name, field in schema.get("properties", {}).items()}
    if schema["type"] == "array":
        return [plainest(schema["items"], root)] * max(schema.get("minItems", 1), 1)
    return {"string": "plain", "boolean": True, "null": None}.get(schema["type"], schema.get("minimum", 0))


def ask(base_url: str, key: str, text: str) -> str:
    messages = [{"role": "system", "content": "Answer."}, {"role": "user", "content": text}]
    body, headers = json.dumps({"model": "m", "messages": messages}).encode(), {"authorization": f"Bearer {key}"}
    with urlopen(Request(f"{base_url}/chat/completions", body, headers), timeout=300) as response:
        assert "x-trinity" not in response.headers, "The harness failed, and the request went through unchanged."
        return json.load(response)["choices"][0]["message"]["content"]


def long_texts(seed: int) -> Iterator[str]:
    letters, chance = random.Random(0), random.Random(seed)
    vocabulary = ["".join(letters.choices("abcdefghijklmnop", k=6)) for _ in range(8000)]
    while True:
        yield " ".join(chance.choices(vocabulary, k=EXAMPLE_WORDS))


# These four run in the measured processes. The benchmark's own never imports Trinity, since a child's peak memory
# starts at its parent's.


def propose(harness: Any, episodes: object) -> Any:
    return harness.model_copy(update={"system_prompt": f"{harness.system_prompt or 'Answer.'} {CAREFUL}"})


def optimize(url: str, scale: int) -> None:
    import trinity

    trinity.optimize(
        lambda case, llm: ask(llm.base_url, llm.api_key, case["question"]),
        [{"question": f"Question {number}", "answer": "yes"} for number in range(scale * (EPISODES + TEST_CASES))],
        model={"provider": "openai", "model": "m", "base_url": url, "usd_per_mtok": {"input": 1, "output": 5}},
        max_episodes=scale * EPISODES,
        propose=propose,
        settings={"evaluation": {"instances": scale * TEST_CASES}},
    ).export("export")


def add_examples(count: int) -> None:
    """Give the export a harness that searches this many examples. A run that solved them all would take too long."""
    import trinity

    texts = zip(range(count), long_texts(0), strict=False)
    bank = {"cases": [{"case": f"c{number}", "text": text, "answer": "yes"} for number, text in texts]}
    harness = trinity.Harness.model_validate({"modules": [NEAREST_EXAMPLE], "examples": bank})
    export = json.loads((file := Path("export/export.json")).read_text())
    export["routing"]["candidates"][-1]["harness"] = harness.model_dump(mode="json")
    export["tasks"]["agent"]["harness"] = harness.id
    file.write_text(json.dumps(export))


def load(url: str) -> None:
    import trinity

    trinity.load("export", model={"provider": "openai", "model": "m", "base_url": url}).close()


def calling(function: Callable[..., None], *arguments: object) -> list[str]:
    return [sys.executable, "-c", f"import interfaces; interfaces.{function.__name__}(*{arguments!r})"]


def command(*arguments: str) -> list[str]:
    return [sys.executable, "-m", "trinity", *arguments]


def finish(arguments: list[str]) -> tuple[float, float, float]:
    """Run a command to its end. Return its seconds, its seconds of CPU and its peak megabytes."""
    began = time.monotonic()
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        said = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0, said
    return time.monotonic() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def show(interface: str, size: str, seconds: float, cpu: float, megabytes: float) -> None:
    print(f"| {interface} | {size} | {seconds:.3g} s | {cpu:.3g} s | {megabytes:,.0f} MB |", flush=True)


def time_runs(model: Model, scale: int) -> None:
    Path("driver.py").write_text(DRIVER)
    sizes = {"episodes": scale * EPISODES, "test_cases": scale * TEST_CASES}
    Path("trinity.toml").write_text(PROJECT.format(url=model.url, **sizes))
    figures = finish(command("run", ".", "--out", "run"))
    show("`run`", size := f"{len(model.calls):,} calls", *figures)
    show("`metrics`", size, *finish(command("metrics", "run")))
    show("`export`", size, *finish(command("export", "run", "--out", "export")))


def time_optimize(model: Model, scale: int) -> None:
    figures = finish(calling(optimize, model.url, scale))
    show("`optimize`", f"{len(model.calls):,} calls", *figures)


def time_serving(model: Model, scale: int) -> None:
    finish(calling(optimize, model.url, 1))
    finish(calling(add_examples, scale * EXAMPLES))
    show("`load`", size := f"{scale * EXAMPLES:,} examples", *finish(calling(load, model.url)))
    variables = os.environ | {"TRINITY_PROVIDER": "openai", "TRINITY_MODEL": "m", "TRINITY_BASE_URL": model.url}
    texts = [*itertools.islice(long_texts(1), 1 + LATER_REQUESTS)]
    with psutil.Popen(command("proxy", "export", "--port", "0"), env=variables, stdout=subprocess.PIPE) as proxy:
        try:
            with watching(proxy, "the proxy's start", size):
                url = proxy.stdout.readline().split()[-1].decode()
            with watching(proxy, "its first request", size):
                ask(url, "none", texts[0])
            with watching(proxy, f"its next {LATER_REQUESTS} requests", size):
                for text in texts[1:]:
                    ask(url, "none", text)
        finally:
            proxy.terminate()


@contextlib.contextmanager
def watching(process: psutil.Process, interface: str, size: str) -> Iterator[None]:
    """Show what a process that keeps running uses meanwhile. Its memory is its peak so far."""
    began, cpu = time.monotonic(), cpu_so_far(process)
    yield
    kilobytes = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    show(interface, size, time.monotonic() - began, cpu_so_far(process) - cpu, int(kilobytes) * 1024 / 1e6)


def cpu_so_far(process: psutil.Process) -> float:
    seconds = 0.0
    for each in [process, *process.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds += sum(each.cpu_times()[:4])
    return seconds


PARTS = {"optimize": time_optimize, "runs": time_runs, "serving": time_serving}


def main(parts: list[str]) -> None:
    places = [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), Path(__file__).parent]
    os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(place).resolve()) for place in places)
    print("| interface | input | wall | CPU | peak memory |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, Model() as model:
        # Every release is timed with compiled bytecode, as it is when pip has installed it.
        finish([sys.executable, "-P", "-c", "import compileall, trinity; compileall.compile_dir(trinity.__path__[0])"])
        for part, scale in itertools.product(parts or PARTS, SCALES):
            (folder := Path(scratch, f"{part}-{scale}")).mkdir()
            model.calls.clear()
            with contextlib.chdir(folder):
                PARTS[part](model, scale)
        model.shutdown()


if __name__ == "__main__":
    main(sys.argv[1:])
