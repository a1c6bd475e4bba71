"""How a run tells the outside what it is doing."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")


class Progress:
    """Says nothing. The command line draws bars instead."""

    def begin(self, stage: str, total: int) -> None:
        """A stage has `total` pieces of work."""

    def advance(self) -> None:
        """One piece is done."""

    def spent(self, calls: int, usd: float | None, *, at_least: bool = False) -> None:
        """The run's totals so far. Dollars are None when a price is unknown, and `at_least` when a call's cost is."""

    def say(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...


class Tracker:
    """Runs each named part of a run as it is. The flows run them as Prefect flows and tasks instead."""

    async def stage(self, name: str, work: Callable[[], Awaitable[T]]) -> T:
        return await work()

    async def task(self, name: str, work: Callable[[], Awaitable[T]]) -> T:
        return await work()
