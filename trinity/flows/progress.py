"""Progress in the Prefect UI: lines in the flow's log, and a bar for each stage."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from uuid import UUID

from prefect import get_run_logger
from prefect.artifacts import acreate_progress_artifact, aupdate_progress_artifact

from trinity.core.text import printable
from trinity.reports.words import spend_so_far
from trinity.runtime.progress import Progress

_SHOW_SECONDS = 5


@dataclass
class _Bar:
    stage: str
    total: int
    done: int = 0
    shown: str = ""
    artifact: UUID | None = None


class FlowProgress(Progress):
    def __init__(self) -> None:
        self._log = get_run_logger()
        self._bars: list[_Bar] = []
        self._spend = spend_so_far(0, 0)

    def begin(self, stage: str, total: int) -> None:
        self._bars.append(_Bar(stage, total))

    def advance(self) -> None:
        self._bars[-1].done += 1

    def spent(self, calls: int, usd: float | None, *, at_least: bool = False) -> None:
        self._spend = spend_so_far(calls, usd, at_least=at_least)

    def say(self, text: str) -> None:
        self._log.info("%s", printable(text))

    def warn(self, text: str) -> None:
        self._log.warning("%s", printable(text))

    @contextlib.asynccontextmanager
    async def shown(self) -> AsyncIterator[None]:
        async def keep_showing() -> None:
            while True:
                await asyncio.sleep(_SHOW_SECONDS)
                await self._show()

        showing = asyncio.create_task(keep_showing())
        try:
            yield
        finally:
            showing.cancel()
            await self._show()

    async def _show(self) -> None:
        for bar in self._bars:
            if (line := f"{bar.stage} {bar.done}/{bar.total}") != bar.shown:
                bar.shown, percent = line, min(100 * bar.done / bar.total, 100) if bar.total else 100
                self.say(f"{line}, so far {self._spend}")
                with contextlib.suppress(Exception):  # The run goes on while its server is away.
                    if bar.artifact is None:
                        bar.artifact = await acreate_progress_artifact(percent, description=bar.stage)
                    else:
                        await aupdate_progress_artifact(bar.artifact, percent)
