"""A driver in any language: a program that reads and writes one JSON object a line."""

import contextlib
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field

from trinity.adapters.loading import read_options
from trinity.core.data import Record, compact, digest, parse_json, sha256
from trinity.core.driver import Driver, Observation, Receipt, Session
from trinity.core.errors import BadInput, TrinityError
from trinity.core.text import clip

VERSION, MAX_LINE_BYTES = 1, 48 << 20


class ProgramOptions(Record):
    """A driver in any language. Further options are passed to it."""

    model_config = ConfigDict(extra="allow")

    command: tuple[str, ...] = Field(min_length=1)
    """The program and its arguments, as a list."""


class Program(Driver):
    """Runs the program, one episode at a time. It is in the worker's process group, and so ends with the worker."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self._command = read_options(ProgramOptions, options).command
        self._start()

    def fingerprint(self) -> str:
        return digest([self._start_reply, hashes_of_files(self._command)])

    def load_benchmark(self, world: dict[str, Any]) -> list[dict[str, Any]] | None:
        return self._start_reply.get("cases")

    def reset(self, world: dict[str, Any], instance: dict[str, Any] | None = None) -> Session:
        if self._process.poll() is not None:
            self._start()
        answer = self._call("reset", world=_without_command(world), instance=instance)
        answer["observation"] = _observation(answer)
        return Session(**answer)

    def step(self, session: Session, action: Any) -> Receipt:
        turn = {"agent_turn": session.agent_turn.as_json()} if session.agent_turn else {}
        answer = self._call("step", action=action, **turn)
        session.tools = answer.pop("tools", session.tools)
        return Receipt.model_validate(answer | {"observation": _observation(answer)})

    def close(self, session: Session) -> None:
        if self._process.poll() is None:
            self._call("close")

    def _start(self) -> None:
        try:
            self._process = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        except OSError as error:
            raise BadInput(f"options.command: {self._command[0]} cannot be started ({error.strerror})") from None
        self._start_reply = self._call("start", version=VERSION, options=_without_command(self.options))

    def _call(self, call: str, **fields: object) -> dict[str, Any]:
        answer = self._exchange({"call": call} | fields)
        while "ask" in answer:
            try:
                result = self.ask(**answer["ask"])
            except Exception:
                self._end()  # It would wait for ever for the answer.
                raise
            answer = self._exchange({"result": result})
        if "error" in answer:
            raise TrinityError(f"its program says: {answer['error']}")
        return answer

    def _exchange(self, message: object) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(compact(message).encode() + b"\n")
            self._process.stdin.flush()
        line = self._process.stdout.readline(MAX_LINE_BYTES)
        with contextlib.suppress(ValueError):
            if line.endswith(b"\n") and isinstance(answer := parse_json(line), dict):
                return answer
        self._end()
        if not line:
            raise TrinityError(f"its program ended with status {self._process.returncode}. Run it by hand to see why")
        raise TrinityError(
            f"its program wrote {clip(line[:1000].decode(errors='replace').strip(), 100)!r}. Write one JSON object a "
            f"line, of at most {MAX_LINE_BYTES >> 20} MB, and log to standard error"
        )

    def _end(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.2)
        self._process.kill()
        self._process.wait()


def hashes_of_files(command: Sequence[str]) -> list[str]:
    """The hashes of the files that a command names by a relative path, for a fingerprint."""
    named = (Path(word) for word in command if len(word) < 255)
    return [sha256(file.read_bytes()) for file in named if not file.is_absolute() and file.is_file()]


def _without_command(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != "command"}


def _observation(answer: Mapping[str, Any]) -> Observation:
    if "observation" not in answer:
        raise TrinityError('its program\'s answer has no "observation". Add one, as text or as an object')
    seen = answer["observation"]
    return Observation.model_validate_json(compact({"text": seen} if isinstance(seen, str) else seen))
