"""Follows a page of the manual as a reader would, and runs every one of its code blocks in order.

| block                                             | what is done with it                                       |
|---------------------------------------------------|------------------------------------------------------------|
| `sh`                                              | Each line is run, and must succeed.                        |
| `python`                                          | It is run, with the names of the page's earlier blocks.    |
| `python` or `toml` that begins `# NAME.py|toml`   | It is saved. A project must load, and a program be used.   |
| `python` that begins `# From NAME.py`             | That file must hold it.                                    |
| `text`                                            | Each line must have been printed, apart from its figures.  |

Any other block fails. One scripted server stands in for every hosted service and for the embedded model.
"""

import contextlib
import functools
import io
import json
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from tests.support import commands
from tests.support.server import follower, last_text, schema_of
from trinity.config import loading
from trinity.config.model import PROVIDERS, ModelConfig

ROOT = Path(__file__).parents[2]
TRINITY = [sys.executable, "-P", "-m", "tests.support.manual"]
#: These install packages or run this suite. They cannot run inside it, so CI must run them as the manual shows them.
LEFT_TO_CI = ("pip ", "scripts/setup", "scripts/test", ". .venv/")
#: These settings replace a page's own, to keep its runs cheap. Each further episode at once would start a process.
SMALL = {
    "limits": {"concurrency": 1},
    "training": {"max_episodes": 30},
    "evaluation": {"instances": 8},
    "coordinator": {"generations": 2, "population": 4},
}


class Block(NamedTuple):
    language: str
    text: str


def blocks_of(page):
    found = re.findall(r"(?ms)^ *(```+|~~~+)([^\n]*)\n(.*?)^ *\1", page.read_text())
    return [Block(language, text) for _, language, text in found]


def without_figures(text):
    return " ".join(re.sub(r"[-+]?\d[\d,.]*", "N", text).split())


def cashier(body):
    """A hosted model works out a total, and the embedded one only copies it from a note. An author picks a starter."""
    text, schema = last_text(body), schema_of(body)
    if schema and "answer" not in schema["properties"]:
        return follower(body)
    notes, terms = re.findall(r"Note: .* = (\d+)", text), re.search(r"(\d+) \* (\d+) \+ (\d+)", text)
    if terms and body["model"] != "embedded":
        notes = [int(terms[1]) * int(terms[2]) + int(terms[3])]
    total = int(notes[-1]) if notes else 1
    if not schema:
        return f"The total is {total}."
    return json.dumps({"answer": str(total) if schema["properties"]["answer"].get("type") == "string" else total})


def embedded_stand_in(_, context):
    from trinity.models.openai import OpenAIModel

    return OpenAIModel(ModelConfig(provider="openai", model="embedded"), context)


@contextlib.contextmanager
def stand_ins(settings=SMALL):
    project_from = loading.project_from

    def small_project_from(table, source):
        project_from(table, source)
        return project_from(table | {name: table.get(name, {}) | own for name, own in settings.items()}, source)

    local = PROVIDERS["local"]._replace(factory="tests.support.manual:embedded_stand_in")
    with mock.patch.dict(PROVIDERS, local=local), mock.patch.object(loading, "project_from", small_project_from):
        yield small_project_from


@functools.cache
def port_for(_shown):
    """A free port in place of one that the manual shows. It is the same on all pages, since they share files."""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return str(taken.getsockname()[1])


class Reader:
    def __init__(self, folder, server, printed="", settings=None):
        self.folder, self.printed, self._server, self._settings = folder, printed, server, SMALL | (settings or {})
        self._names, self._background = {}, {}

    def follow(self, page):
        variables = {"OPENAI_BASE_URL": self._server.url, "ANTHROPIC_BASE_URL": self._server.url.removesuffix("/v1")}
        variables |= {"PYTHONPATH": str(ROOT), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        variables |= {"SSL_CERT_DIR": str(self.folder)}  # Reading certificates is most of the cost of each new client.
        blocks = blocks_of(page)
        with (
            stand_ins(self._settings) as small_project_from,
            mock.patch("trinity.api.project_from", small_project_from),
            mock.patch.dict(os.environ, variables),
            mock.patch.object(sys, "path", ["", *sys.path]),
        ):
            for name in ("VENV", "SSL_CERT_FILE"):
                os.environ.pop(name, None)
            try:
                for number, (language, text) in enumerate(blocks):
                    text = re.sub(r"\b(4300|8786)\b", lambda port: port_for(port[0]), text)
                    with contextlib.chdir(self.folder):
                        self._run(language, text, "".join(each.text for each in blocks[number + 1 :]))
            finally:
                sys.modules.pop("agent", None)
                for name in [*self._background][::-1]:
                    self._stop(name)
        return self

    def _run(self, language, text, later):
        first, _, rest = text.partition("\n")
        how, name = (re.findall(r"^# (From |)(\S+\.(?:py|toml))$", first) or [(None, None)])[0]
        match language, how:
            case "sh", None:
                for line in text.splitlines():
                    self._command(line.partition("  #")[0].strip())
            case "python", None:
                with contextlib.redirect_stdout(io.StringIO()) as out:
                    exec(text, self._names)
                self.printed += out.getvalue()
            case "python", "From ":
                assert rest in Path(name).read_text()
            case "python", "":
                assert name in later, f"No later block uses {name}."
                Path(name).write_text(text)
            case "toml", "":
                Path(name).write_text(text)
                loading.load_project(Path(name))
            case "text", None:
                printed = without_figures(self.printed)
                for line in text.splitlines():
                    assert without_figures(line) in printed, f"{line}\nis not in:\n{self.printed}"
            case _:
                raise AssertionError(f"No test runs this block. See tests/support/manual.py.\n```{language}\n{text}")

    def _command(self, line):
        program, *words = shlex.split(line)
        if line.startswith(LEFT_TO_CI):
            run_by_ci = (ROOT / ".ci/run").read_text() + (ROOT / "scripts/test").read_text()
            assert any(each.startswith(line) for each in run_by_ci.splitlines()), f"CI does not run: {line}"
        elif program == "cd":
            os.chdir(words[0])
            self.folder = Path.cwd()
        elif words[-1:] == ["&"]:
            self._start(line, [program, *words[:-1]], stderr=subprocess.DEVNULL)
        elif line.startswith("trinity proxy"):
            # It keeps its terminal until the reader starts the next one.
            self._stop("proxy")
            proxy = self._start("proxy", [*TRINITY, *words, "--port", port_for("4300")], stdout=subprocess.PIPE)
            self.printed += (serving := proxy.stdout.readline() + proxy.stdout.readline())
            assert serving.startswith("Serving"), line
        else:
            if program == "trinity":
                done = commands.trinity(*words)
            else:
                done = subprocess.run(["bash", "-c", line], capture_output=True, text=True)
            assert done.returncode == 0, (line, done.stdout, done.stderr)
            self.printed += done.stderr + done.stdout

    def _start(self, name, arguments, **streams):
        self._background[name] = subprocess.Popen(arguments, text=True, **streams)
        return self._background[name]

    def _stop(self, name):
        if process := self._background.pop(name, None):
            with process:
                process.terminate()


if __name__ == "__main__":
    with stand_ins():
        commands.main_without_prefect(sys.argv[1:])
