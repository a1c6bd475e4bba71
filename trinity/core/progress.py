"""How a run tells the outside what it is doing."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from trinity.core.notices import Notice

T = TypeVar("T")


class Progress:
    """Reports nothing. The command line overrides it to draw progress bars."""

    def begin(self, stage: str, total: int) -> None:
        """A stage has `total` pieces of work."""

    def advance(self) -> None:
        """One piece is done."""

    def spent(self, calls: int, usd: float | None, *, at_least: bool = False) -> None:
        """Report the run's totals. `usd` is None if a price is unknown; `at_least` means that a call's cost is."""

    def say(self, text: str | Notice) -> None: ...

    def warn(self, text: str | Notice) -> None: ...


class Tracker:
    """Runs each named part of a run directly. The flows override it to run them as Prefect flows and tasks."""

    async def stage(self, name: str, work: Callable[[], Awaitable[T]]) -> T:
        return await work()

    async def task(self, name: str, work: Callable[[], Awaitable[T]]) -> T:
        return await work()
