"""The user's own program or function as a model, and the documents in which it gets a request and gives a reply."""

import asyncio
import base64
import contextlib
import inspect
import json
import os
import shutil
import signal
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Any, Literal, Self

from pydantic import JsonValue, model_validator

from trinity.config.model import ModelConfig
from trinity.core import lifeline
from trinity.core.data import JsonObject, Record, compact, parse_json, sha256
from trinity.core.driver import media_type
from trinity.core.errors import BadInput
from trinity.core.files import write_atomically
from trinity.core.messages import ProviderBlock, Text
from trinity.core.model import ProviderError, Reply, Request, Usage
from trinity.core.prompts import render
from trinity.core.secrets import without_keys, without_secrets
from trinity.core.text import clip, explain
from trinity.models.providers import ProviderContext

_VERSION = 1
_MAX_OUTPUT_BYTES = 4_000_000
_POLL_SECONDS = 0.2
_MAX_THREADS = 1024


class ProgramReply(Record):
    """What a program prints, or a function returns."""

    version: Literal[1] = 1
    text: str | None = None
    action: JsonValue = None
    state: JsonValue = None
    stop: Literal["end", "max_tokens", "refusal"] = "end"
    usage: Usage | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.text is None) != ("action" in self.model_fields_set):
            raise ValueError('must hold either "text" or "action"')
        return self

    def reply(self) -> Reply:
        text = compact({"answer": self.action}) if self.text is None else self.text
        # The state is handled like thinking: recorded with the reply, and sent back with the next request.
        state = [] if self.state is None else [ProviderBlock(block={"state": self.state})]
        return Reply(parts=(*state, Text(text=text)), stop=self.stop, usage=self.usage)


def as_json(request: Request) -> JsonObject:
    """Return a request as a program reads it."""
    document: JsonObject = {
        "version": _VERSION,
        "id": request.address,
        "system": request.system,
        "messages": [
            {"role": message.role, "text": message.text, "images": [*map(_inline, message.images)]}
            for message in request.messages
        ],
        "schema": request.reply_schema,
        "max_tokens": request.max_tokens,
    }
    if turn := request.turn:
        seen = turn.observation
        observation: JsonObject = {"text": seen.text, "data": seen.data, "images": [*map(_inline, seen.images)]}
        said = [message for message in request.messages if message.role == "assistant"]
        state = said[-1].thinking[0].get("state") if said and said[-1].thinking else None
        document["turn"] = turn.as_json() | {"observation": observation, "state": state}
    return document


def as_text(request: Request, place: Callable[[bytes], str]) -> str:
    """Render a request as plain text. `place` saves an image, and returns the name that the reader finds it by."""
    turns = [(message, [*map(place, message.images)]) for message in request.messages]
    schema = None if request.reply_schema is None else json.dumps(request.reply_schema)
    return render(__package__, "request", system=request.system, turns=turns, schema=schema) + "\n"


def save_image(folder: Path, image: bytes) -> Path:
    """Save an image under a name made from its content."""
    write_atomically(file := folder / f"{sha256(image)[:16]}.{media_type(image).removeprefix('image/')}", image)
    return file


def _inline(image: bytes) -> JsonValue:
    return {"media_type": media_type(image), "base64": base64.b64encode(image).decode()}


class CommandModel:
    """Starts the program for each call, with the request on its standard input."""

    def __init__(self, config: ModelConfig, context: ProviderContext) -> None:
        assert config.command is not None
        self._config, self._command, self._folder = config, config.command, context.folder
        program = config.command[0]
        if shutil.which(str(context.folder / program) if "/" in program else program) is None:
            raise BadInput(
                f"The command's program {program!r} is missing or not executable. Name one on PATH, or give its path "
                "from the project's folder."
            )

    async def complete(self, request: Request) -> Reply:
        with TemporaryDirectory(prefix="trinity-command-") as scratch:
            if self._config.plain:
                printed = await self._run(as_text(request, lambda image: str(save_image(Path(scratch), image))))
                return Reply.of(printed.decode(errors="replace").strip())
            printed = await self._run(compact(as_json(request)) + "\n")
        try:
            return ProgramReply.model_validate(parse_json(printed)).reply()
        except ValueError as error:
            raise _failure(f"did not print one reply in the protocol ({explain(error)})") from None

    async def close(self) -> None:
        pass

    async def _run(self, text: str) -> bytes:
        # Files, not pipes: the program may leave its input unread, or leave a child that holds its output open.
        with TemporaryFile() as stdin, TemporaryFile() as stdout, TemporaryFile() as stderr:
            stdin.write(text.encode())
            stdin.seek(0)
            try:
                process = await asyncio.create_subprocess_exec(
                    *self._command, stdin=stdin, stdout=stdout, stderr=stderr, cwd=self._folder, start_new_session=True
                )
            except OSError as error:
                raise ProviderError("fatal", f"{self._command[0]} cannot be started: {error.strerror}") from None
            try:
                with lifeline.tied(process.pid):
                    await self._watch(process, stdout, stderr)
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
            if process.returncode:
                stderr.seek(0)
                last = stderr.read().decode(errors="replace").strip().splitlines()[-3:]
                raise _failure(f"ended with status {process.returncode}: {' '.join(last)}")
            stdout.seek(0)
            return without_keys(stdout.read())

    async def _watch(self, process: asyncio.subprocess.Process, *outputs: IO[bytes]) -> None:
        """Wait for the program to end. Raises ProviderError if it takes too long or prints too much."""
        deadline = asyncio.get_running_loop().time() + self._config.timeout_seconds
        while process.returncode is None:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), _POLL_SECONDS)
            if any(os.fstat(output.fileno()).st_size > _MAX_OUTPUT_BYTES for output in outputs):
                raise _failure(f"printed more than {_MAX_OUTPUT_BYTES:,} bytes")
            if process.returncode is None and asyncio.get_running_loop().time() > deadline:
                raise _failure(f"did not end within timeout_seconds = {self._config.timeout_seconds:g}")


def _failure(problem: str) -> ProviderError:
    """Build the error. It counts as maybe billed, since the program may have paid a service before it failed."""
    return ProviderError("transient", f"the program {clip(without_secrets(problem), 500)}", maybe_billed=True)


Function = Callable[[dict[str, Any]], str | dict[str, Any] | Awaitable[str | dict[str, Any]]]


class FunctionModel:
    """Each call of a plain function gets a thread. An async function runs on Trinity's own event loop."""

    def __init__(self, function: Function) -> None:
        self._function, self._threads = function, ThreadPoolExecutor(_MAX_THREADS, "trinity-model")

    async def complete(self, request: Request) -> Reply:
        call = self._threads.submit(self._function, as_json(request))
        answer = await asyncio.wrap_future(call)
        answer = await answer if inspect.isawaitable(answer) else answer
        try:
            return Reply.of(answer) if isinstance(answer, str) else ProgramReply.model_validate(answer).reply()
        except ValueError as error:
            raise ProviderError(
                "fatal", f'its function must return a str, or a dict with "text" or "action" ({explain(error)})'
            ) from None

    async def close(self) -> None:
        self._threads.shutdown(wait=False)
