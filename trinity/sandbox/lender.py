"""Lends sandbox cells to the requests that a server is answering."""

import asyncio
import contextlib
from typing import NamedTuple

from pydantic import JsonValue

from trinity.core.data import JsonObject
from trinity.core.errors import TrinityError
from trinity.sandbox.cells import Cell, Sandbox, SandboxFault

_MAX_CELLS = 8


class Loan(NamedTuple):
    cell: Cell
    stack: contextlib.AsyncExitStack
    #: Whether the cell was opened in advance. If so, it may have died while it waited.
    was_spare: bool = False


class CellLender:
    """Lends sandbox cells to requests only while their modules run, so that a slow model does not tie any up.

    No cell serves two requests. Forking and loading the modules take milliseconds, so up to `spare` fresh cells are
    kept ready.
    """

    def __init__(self, sandbox: Sandbox, spare: int = 0) -> None:
        self._sandbox, self._free, self._spare = sandbox, asyncio.Semaphore(_MAX_CELLS), spare
        self._ready: list[Loan] = []
        self._preparing = 0
        self._replacing: set[asyncio.Task[None]] = set()
        #: The sources that have run so far, which a spare cell loads in advance.
        self.sources: dict[str, None] = {}

    async def lend(self, *, fresh: bool = False) -> Loan:
        await self._free.acquire()
        try:
            return self._ready.pop(0) if self._ready and not fresh else await self._open()
        except BaseException:
            self._free.release()
            raise

    def take_back(self, loan: Loan) -> None:
        """Close and replace a cell in the background."""
        self._replacing.add(task := asyncio.create_task(self._replace(loan)))
        task.add_done_callback(self._replacing.discard)

    async def aclose(self) -> None:
        self._spare = 0
        await asyncio.gather(*self._replacing)
        while self._ready:
            await self._ready.pop().stack.aclose()

    async def _open(self) -> Loan:
        stack = contextlib.AsyncExitStack()
        return Loan(await stack.enter_async_context(self._sandbox.cell()), stack)

    async def _replace(self, used: Loan) -> None:
        try:
            await used.stack.aclose()
        finally:
            self._free.release()
        # Under load each cell is needed at once, and loading it in advance would only delay the request that waits.
        if len(self._ready) + self._preparing < self._spare and not self._free.locked():
            self._preparing += 1
            with contextlib.suppress(TrinityError):  # The next request meets the same error, and reports it.
                loan = await self._open()
                for source in [*self.sources]:
                    with contextlib.suppress(SandboxFault):
                        await loan.cell.run(source, {}, None)
                self._ready.append(loan._replace(was_spare=True))
            self._preparing -= 1


class BorrowedCell:
    """A cell that is borrowed on first use, and again after each `release`. Modules keep no state in a cell."""

    def __init__(self, lender: CellLender) -> None:
        self._lender = lender
        self._loan: Loan | None = None

    async def run(self, source: str, inputs: JsonObject, carry: JsonValue) -> tuple[JsonValue, JsonValue]:
        self._lender.sources[source] = None
        if self._loan is None:
            self._loan = await self._lender.lend()
            try:
                return await self._loan.cell.run(source, inputs, carry)
            except SandboxFault as fault:
                if not self._loan.was_spare or str(fault) != "died":
                    raise
            self.release()
            self._loan = await self._lender.lend(fresh=True)
        return await self._loan.cell.run(source, inputs, carry)

    def release(self) -> None:
        if self._loan is not None:
            self._lender.take_back(self._loan)
        self._loan = None
