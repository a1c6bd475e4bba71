"""Progress on standard error: bars on a terminal, and plain lines in a log."""

import time
from typing import Self

from rich import progress as bars
from rich.console import Console

from trinity.core.notices import Notice, TerminalWording
from trinity.core.progress import Progress
from trinity.core.text import printable
from trinity.reports.words import spend_so_far

_LINE_SECONDS = 20


class ProgressDisplay(Progress):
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
