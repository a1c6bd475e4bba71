"""Warm workers, each lent to one cell at a time, in whichever sandbox works here."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import AsyncIterator, Sequence

from pydantic import JsonValue

from trinity.core.data import JsonObject, compact
from trinity.core.errors import BadInput, TrinityError
from trinity.core.pipe import Pipe, PipeBroken
from trinity.core.sandbox import SandboxFault, SandboxTimeout
from trinity.core.secrets import without_keys
from trinity.core.text import clip
from trinity.sandbox import bubblewrap

MAX_OUTPUT_BYTES = 1_000_000
KINDS = ("bubblewrap", "docker")
_START_SECONDS, _BUILD_SECONDS = 60, 900


class WorkerCell:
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


class Workers:
    def __init__(self, seconds: float, preload: Sequence[str] = ()) -> None:
        self._seconds, self._preload = seconds, preload
        self._idle: list[Pipe] = []
        #: The back end, once a worker has started.
        self.kind: str | None = None

    @contextlib.asynccontextmanager
    async def cell(self) -> AsyncIterator[WorkerCell]:
        while self._idle and not self._idle[-1].running:
            await self._idle.pop().close()
        worker = self._idle.pop() if self._idle else await self._start()
        try:
            yield WorkerCell(worker, self._seconds)
        finally:
            if worker.alive and await _renew(worker, self._seconds):
                self._idle.append(worker)
            else:
                await worker.close()

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().close()

    async def _start(self) -> Pipe:
        problems = []
        for kind in [self.kind] if self.kind else _choices():
            try:
                worker = await self._start_in(kind)
                self.kind = kind
                return worker
            except TrinityError as error:
                problems.append(str(error))
        raise TrinityError("\n".join([*problems, bubblewrap.ADVICE]))

    async def _start_in(self, kind: str) -> Pipe:
        if kind == "docker":
            # The relay removes its container when it is told to end. Its first start may build the image.
            command = [sys.executable, "-P", "-B", "-m", "trinity.sandbox.docker", str(os.getpid()), *self._preload]
            worker, seconds = await Pipe.start(command, os.environ, MAX_OUTPUT_BYTES, signal.SIGTERM), _BUILD_SECONDS
        else:
            # --die-with-parent follows the starting thread. This one runs the event loop, and outlives every worker.
            worker, seconds = await Pipe.start(bubblewrap.command(self._preload), {}, MAX_OUTPUT_BYTES), _START_SECONDS
        if await _renew(worker, seconds):
            return worker
        await worker.close()
        said = clip((await worker.stderr.read()).decode(errors="replace").strip(), 500)
        raise TrinityError(f"{kind} cannot start a sandbox here: {said}")


def _choices() -> Sequence[str]:
    wish = os.environ.get("TRINITY_SANDBOX", "").strip().lower() or "auto"
    if wish not in ("auto", *KINDS):
        raise BadInput(f"The variable TRINITY_SANDBOX must be auto, {' or '.join(KINDS)}.")
    return KINDS if wish == "auto" else [wish]


async def _renew(worker: Pipe, seconds: float) -> bool:
    """End the worker's child process, and return whether its parent confirmed that. The child is not trusted."""
    try:
        if await worker.exchange(None, seconds) != {"ended": 0}:
            return False
        await asyncio.wait_for(worker.stderr.readuntil(b"ended\n"), seconds)
    except (PipeBroken, TimeoutError, asyncio.IncompleteReadError):
        return False
    return True
