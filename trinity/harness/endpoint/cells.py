"""Lending sandbox cells to requests only while their modules run, so that a slow model holds none."""

import asyncio
import contextlib

from pydantic import JsonValue

from trinity.core.data import JsonObject
from trinity.core.sandbox import Cell, Sandbox

_MOST_CELLS = 8


class CellLender:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._free = sandbox, asyncio.Semaphore(_MOST_CELLS)
        self._returning: set[asyncio.Task[None]] = set()

    async def take(self, stack: contextlib.AsyncExitStack) -> Cell:
        await stack.enter_async_context(self._free)
        return await stack.enter_async_context(self._sandbox.cell())

    def take_back(self, stack: contextlib.AsyncExitStack) -> None:
        """Nobody waits for the cell to be renewed."""
        self._returning.add(task := asyncio.create_task(stack.aclose()))
        task.add_done_callback(self._returning.discard)

    async def aclose(self) -> None:
        await asyncio.gather(*self._returning)


class BorrowedCell:
    """Takes a fresh cell on its first use after each `release`. Modules keep nothing in a cell but their carries."""

    def __init__(self, lender: CellLender) -> None:
        self._lender = lender
        self._stack: contextlib.AsyncExitStack | None = None
        self._cell: Cell | None = None

    async def run(self, source: str, inputs: JsonObject, carry: JsonValue) -> tuple[JsonValue, JsonValue]:
        if self._cell is None:
            self._stack = contextlib.AsyncExitStack()
            self._cell = await self._lender.take(self._stack)
        return await self._cell.run(source, inputs, carry)

    def release(self) -> None:
        if self._stack is not None:
            self._lender.take_back(self._stack)
        self._stack = self._cell = None
