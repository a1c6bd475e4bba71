"""Warm bubblewrap workers, each lent to one cell at a time."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

from pydantic import JsonValue

from trinity.core.data import JsonObject, clip
from trinity.core.errors import TrinityError
from trinity.core.pipe import Pipe, PipeBroken
from trinity.core.sandbox import SandboxFault, SandboxTimeout
from trinity.sandbox import jail

MAX_OUTPUT_BYTES = 1_000_000
_START_SECONDS = 60


class BubblewrapCell:
    def __init__(self, worker: Pipe, seconds: float) -> None:
        self._worker, self._seconds = worker, seconds

    async def run(self, source: str, inputs: JsonObject, carry: JsonValue) -> tuple[JsonValue, JsonValue]:
        try:
            reply = await self._worker.exchange({"source": source, "inputs": inputs, "carry": carry}, self._seconds)
        except PipeBroken as error:
            raise (SandboxTimeout if error.overdue else SandboxFault)(str(error)) from None
        if reply.keys() == {"output", "carry"}:
            return reply["output"], reply["carry"]
        if "error" in reply:
            raise SandboxFault(f"raised {clip(str(reply['error']), 500)}")
        self._worker.kill()
        raise SandboxFault("died")


class Bubblewrap:
    def __init__(self, seconds: float, preload: Sequence[str] = ()) -> None:
        self._seconds, self._preload = seconds, preload
        self._idle: list[Pipe] = []

    @contextlib.asynccontextmanager
    async def cell(self) -> AsyncIterator[BubblewrapCell]:
        worker = self._idle.pop() if self._idle else await self._start()
        try:
            yield BubblewrapCell(worker, self._seconds)
        finally:
            if worker.alive and await _renew(worker, self._seconds):
                self._idle.append(worker)
            else:
                await worker.close()

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().close()

    async def _start(self) -> Pipe:
        # --die-with-parent follows the starting thread. This one runs the event loop, and outlives every worker.
        worker = await Pipe.start(jail.command(self._preload), {}, MAX_OUTPUT_BYTES)
        if await _renew(worker, _START_SECONDS):
            return worker
        await worker.close()
        said = clip((await worker.stderr.read()).decode(errors="replace").strip(), 500)
        raise TrinityError(f"bubblewrap cannot start a sandbox here: {said}\n{jail.ADVICE}")


async def _renew(worker: Pipe, seconds: float) -> bool:
    """End the worker's child, and take only its parent's word for that."""
    try:
        if await worker.exchange(None, seconds) != {"ended": 0}:
            return False
        await asyncio.wait_for(worker.stderr.readuntil(b"ended\n"), seconds)
    except (PipeBroken, TimeoutError, asyncio.IncompleteReadError):
        return False
    return True
