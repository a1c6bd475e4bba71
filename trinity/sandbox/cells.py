"""Running untrusted code in cells. A cell is a fresh process, forked by a warm worker inside bubblewrap or Docker."""

import asyncio
import contextlib
import os
import signal
import sys
from collections import deque
from collections.abc import AsyncIterator, Sequence
from typing import Protocol

from pydantic import JsonValue

from trinity.core.data import JsonObject, compact
from trinity.core.errors import BadInput, TrinityError
from trinity.core.pipe import Pipe, PipeBroken
from trinity.core.secrets import without_keys
from trinity.core.text import clip
from trinity.sandbox import bubblewrap, guest

MAX_OUTPUT_BYTES = 1_000_000
_BACK_ENDS = ("bubblewrap", "docker")
_START_SECONDS, _BUILD_SECONDS = 60, 900


class SandboxFault(Exception):
    """The sandboxed code raised, died or broke a limit."""


class SandboxTimeout(SandboxFault):
    """The sandboxed code ran out of time."""


class Cell(Protocol):
    """A fresh process in the sandbox. Nothing that happens in it outlives it."""

    async def run(self, source: str, inputs: JsonObject, carry: JsonValue) -> tuple[JsonValue, JsonValue]:
        """Call the `run(inputs, carry)` that `source` defines, and return its output and carry. Raises SandboxFault.

        `inputs["images"]`, if there, holds base64 text, and reaches the function as Pillow images.
        """


class Sandbox(Protocol):
    def cell(self) -> contextlib.AbstractAsyncContextManager[Cell]: ...

    async def close(self) -> None: ...


class LocalCell:
    def __init__(self, worker: Pipe, seconds: float) -> None:
        self._worker, self._seconds = worker, seconds

    async def run(self, source: str, inputs: JsonObject, carry: JsonValue) -> tuple[JsonValue, JsonValue]:
        # The user's own agent may have put a key in a message.
        self._worker.send(without_keys(compact({"source": source, "inputs": inputs, "carry": carry}).encode()).decode())
        try:
            reply = await self._worker.receive(self._seconds)
        except PipeBroken as error:
            raise (SandboxTimeout if error.overdue else SandboxFault)(str(error)) from None
        if reply.keys() == {"output", "carry"}:
            return reply["output"], reply["carry"]
        if "error" in reply:
            raise SandboxFault(f"raised {clip(str(reply['error']), 500)}")
        self._worker.kill()
        raise SandboxFault("died")


class LocalSandbox:
    """A sandbox on this machine, in the first back end that works. Each of its workers serves one cell at a time."""

    def __init__(self, seconds: float, preload: Sequence[str] = ()) -> None:
        """`seconds` limits each call. `preload` names packages that a worker imports once, for all its cells."""
        self._seconds, self._preload = seconds, preload
        #: The worker that has been idle longest goes first, since the latest may still be forking its next cell.
        self._idle: deque[Pipe] = deque()
        #: Sources that each new worker compiles once, for all its cells.
        self.precompiled: set[str] = set()
        #: The back end, once a worker has started.
        self.kind: str | None = None

    @contextlib.asynccontextmanager
    async def cell(self) -> AsyncIterator[LocalCell]:
        while self._idle and not self._idle[0].running:
            await self._idle.popleft().close()
        worker = self._idle.popleft() if self._idle else await self._start()
        try:
            yield LocalCell(worker, self._seconds)
        finally:
            if worker.alive and await _end_cell(worker, self._seconds):
                self._idle.append(worker)
            else:
                await worker.close()

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().close()

    async def _start(self) -> Pipe:
        problems = []
        for kind in [self.kind] if self.kind else _back_ends_to_try():
            try:
                worker = await self._start_in(kind)
                self.kind = kind
                return worker
            except TrinityError as error:
                problems.append(str(error))
        raise TrinityError("\n".join([*problems, bubblewrap.ADVICE]))

    async def _start_in(self, kind: str) -> Pipe:
        if kind == "docker":
            # The relay removes its container on SIGTERM. Its first start may have to build the image.
            command = [sys.executable, "-P", "-B", "-m", "trinity.sandbox.docker", str(os.getpid()), *self._preload]
            worker, seconds = await Pipe.start(command, os.environ, MAX_OUTPUT_BYTES, signal.SIGTERM), _BUILD_SECONDS
        else:
            # --die-with-parent follows the starting thread. This one runs the event loop, and outlives every worker.
            worker, seconds = await Pipe.start(bubblewrap.command(self._preload), {}, MAX_OUTPUT_BYTES), _START_SECONDS
        sources = compact(sorted(self.precompiled))
        worker.send(f"{len(sources) + 1:0{guest.LENGTH_DIGITS}}{sources}")
        if await _end_cell(worker, seconds):
            return worker
        await worker.close()
        printed = clip((await worker.stderr.read()).decode(errors="replace").strip(), 500)
        raise TrinityError(f"{kind} cannot start a sandbox here: {printed}")


class SandboxedFunction:
    """A blocking call of `source`'s `run` in a new cell each time, for scorers that evaluate a model's text."""

    def __init__(self, source: str, sandbox: LocalSandbox) -> None:
        self._source, self._loop, self._sandbox = source, asyncio.Runner(), sandbox

    def __call__(self, inputs: JsonObject) -> JsonValue:
        """Return its output. Raises SandboxFault."""

        async def in_a_cell() -> JsonValue:
            async with self._sandbox.cell() as cell:
                return (await cell.run(self._source, inputs, None))[0]

        return self._loop.run(in_a_cell())

    def discard_worker(self) -> None:
        self._loop.run(self._sandbox.close())


def _back_ends_to_try() -> Sequence[str]:
    chosen = os.environ.get("TRINITY_SANDBOX", "").strip().lower() or "auto"
    if chosen not in ("auto", *_BACK_ENDS):
        raise BadInput(f"The variable TRINITY_SANDBOX must be auto, {' or '.join(_BACK_ENDS)}.")
    return _BACK_ENDS if chosen == "auto" else [chosen]


async def _end_cell(worker: Pipe, seconds: float) -> bool:
    """End the worker's current cell, and return whether the worker can be used again.

    The cell could fake an answer on standard output, so the worker must confirm on standard error too.
    """
    try:
        if await worker.exchange(None, seconds) != {"ended": 0}:
            return False
        async with asyncio.timeout(seconds):
            await worker.stderr.readuntil(b"ended\n")
    except (PipeBroken, TimeoutError, asyncio.IncompleteReadError):
        return False
    return True
