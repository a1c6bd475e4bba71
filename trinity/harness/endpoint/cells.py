"""Lending sandbox cells to requests only while their modules run, so that a slow model holds none."""

import asyncio
import contextlib
from typing import NamedTuple

from pydantic import JsonValue

from trinity.core.data import JsonObject
from trinity.core.errors import TrinityError
from trinity.sandbox.cells import Cell, Sandbox, SandboxFault

_MOST_CELLS = 8


class Loan(NamedTuple):
    cell: Cell
    stack: contextlib.AsyncExitStack
    #: It was made ready beforehand, and may have died since.
    waited: bool = False


class CellLender:
    """No cell serves two requests. Up to `spare` fresh ones wait with the modules loaded, which takes some 5 ms."""

    def __init__(self, sandbox: Sandbox, spare: int = 0) -> None:
        self._sandbox, self._free, self._spare = sandbox, asyncio.Semaphore(_MOST_CELLS), spare
        self._ready: list[Loan] = []
        self._preparing = 0
        self._returning: set[asyncio.Task[None]] = set()
        #: The sources that have run so far.
        self.sources: dict[str, None] = {}

    async def take(self, *, fresh: bool = False) -> Loan:
        await self._free.acquire()
        try:
            return self._ready.pop(0) if self._ready and not fresh else await self._open()
        except BaseException:
            self._free.release()
            raise

    def take_back(self, loan: Loan) -> None:
        """Nobody waits for the cell to be renewed."""
        self._returning.add(task := asyncio.create_task(self._renew(loan)))
        task.add_done_callback(self._returning.discard)

    async def aclose(self) -> None:
        self._spare = 0
        await asyncio.gather(*self._returning)
        while self._ready:
            await self._ready.pop().stack.aclose()

    async def _open(self) -> Loan:
        stack = contextlib.AsyncExitStack()
        return Loan(await stack.enter_async_context(self._sandbox.cell()), stack)

    async def _renew(self, used: Loan) -> None:
        try:
            await used.stack.aclose()
        finally:
            self._free.release()
        # Under load every worker is wanted at once, and loading it twice would only cost time.
        if len(self._ready) + self._preparing < self._spare and not self._free.locked():
            self._preparing += 1
            with contextlib.suppress(TrinityError):  # The next request meets that too, and reports it.
                loan = await self._open()
                for source in [*self.sources]:
                    with contextlib.suppress(SandboxFault):
                        await loan.cell.run(source, {}, None)
                self._ready.append(loan._replace(waited=True))
            self._preparing -= 1


class BorrowedCell:
    """Takes a fresh cell on its first use after each `release`. Modules keep nothing in a cell but their carries."""

    def __init__(self, lender: CellLender) -> None:
        self._lender = lender
        self._loan: Loan | None = None

    async def run(self, source: str, inputs: JsonObject, carry: JsonValue) -> tuple[JsonValue, JsonValue]:
        self._lender.sources[source] = None
        if self._loan is None:
            self._loan = await self._lender.take()
            try:
                return await self._loan.cell.run(source, inputs, carry)
            except SandboxFault as fault:
                if not self._loan.waited or str(fault) != "died":
                    raise
            self.release()
            self._loan = await self._lender.take(fresh=True)
        return await self._loan.cell.run(source, inputs, carry)

    def release(self) -> None:
        if self._loan is not None:
            self._lender.take_back(self._loan)
        self._loan = None
