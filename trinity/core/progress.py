"""How a run tells the outside what it is doing."""

import time
from collections.abc import Awaitable, Callable
from typing import Self, TypeVar

from rich import progress as bars
from rich.console import Console

from trinity.core.notices import Notice, TerminalWording
from trinity.core.text import printable, spend_so_far

T = TypeVar("T")


class Progress:
    """Shows nothing. Each front end overrides it."""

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


_LINE_SECONDS = 20


class ProgressDisplay(Progress):
    """Progress on standard error: bars on a terminal, and plain lines in a log."""

    def __init__(self, wording: TerminalWording | None = None) -> None:
        self._wording = wording or TerminalWording()
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bars = bars.Progress(
            bars.TextColumn("{task.description:<8}"),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeElapsedColumn(),
            bars.TextColumn("so far {task.fields[spend]}"),
            console=self._console,
            disable=not self._console.is_terminal,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self.spend = "0 calls"
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bars.stop()

    def begin(self, stage: str, total: int) -> None:
        self._bars.add_task(stage, total=total, spend=self.spend)
        self._log(force=True)

    def advance(self) -> None:
        self._bars.advance(self._bars.task_ids[-1])
        self._log(force=self._bars.tasks[-1].finished)

    def spent(self, calls: int, usd: float | None, *, at_least: bool = False) -> None:
        self.spend = spend_so_far(calls, usd, at_least=at_least)
        if self._bars.tasks:
            self._bars.update(self._bars.task_ids[-1], spend=self.spend)
            self._log(force=False)
        elif calls and time.monotonic() > self._last_line + _LINE_SECONDS:  # A search for tasks spends before any bar.
            self._last_line = time.monotonic()
            self.say(f"So far {self.spend}")

    def say(self, text: str | Notice) -> None:
        self._console.print(printable(self._wording.of(text)))

    def warn(self, text: str | Notice) -> None:
        self._console.print(f"Warning: {printable(self._wording.of(text))}", style="yellow")

    def _log(self, *, force: bool) -> None:
        if not self._console.is_terminal and (force or time.monotonic() > self._last_line + _LINE_SECONDS):
            self._last_line, task = time.monotonic(), self._bars.tasks[-1]
            self.say(f"{task.description} {task.completed:.0f}/{task.total} ({task.elapsed:.0f} s) so far {self.spend}")
