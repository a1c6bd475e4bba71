"""Progress in the Prefect UI: lines in the flow's log, a card for each stage, and the spend beside the flow's name."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from uuid import UUID

from prefect import get_run_logger
from prefect.artifacts import acreate_progress_artifact, aupdate_progress_artifact
from prefect.client.orchestration import get_client
from prefect.runtime import flow_run

from trinity.core.notices import Notice
from trinity.core.progress import Progress
from trinity.core.text import counted, dollars, printable, spend_so_far
from trinity.flows.wording import for_forms

_SHOW_SECONDS, _BAR_CHARS = 5, 16
_SPENT = " spent"


@dataclass
class _Bar:
    stage: str
    total: int
    done: int = 0
    #: The run's spend when this stage last worked.
    spend: str = ""
    logged: str = ""
    drawn: str = ""
    artifact: UUID | None = None

    @property
    def percent(self) -> int:
        return min(100 * self.done // self.total, 100) if self.total else 100

    @property
    def line(self) -> str:
        return f"{self.stage} {self.done}/{self.total}, so far {self.spend}"

    @property
    def card(self) -> str:
        """The card shows an artifact's description and not its value, so the description draws the bar."""
        full = self.percent * _BAR_CHARS // 100
        bar = "\N{FULL BLOCK}" * full + "\N{LIGHT SHADE}" * (_BAR_CHARS - full)
        return f"`{bar}` **{self.percent}%**\n\n{self.done} of {self.total} done\n\nSo far {self.spend}"


class FlowProgress(Progress):
    def __init__(self) -> None:
        self._log = get_run_logger()
        self._bars: list[_Bar] = []
        self._spend = self._logged_spend = spend_so_far(0, 0)
        self._tag = self._shown_tag = ""

    def begin(self, stage: str, total: int) -> None:
        self._log_changes()
        self._bars.append(_Bar(stage, total, spend=self._spend))

    def advance(self) -> None:
        self._bars[-1].done += 1

    def spent(self, calls: int, usd: float | None, *, at_least: bool = False) -> None:
        self._spend = spend_so_far(calls, usd, at_least=at_least)
        self._tag = (counted(calls, "call") if usd is None else dollars(usd) + "+" * at_least) + _SPENT
        if self._bars:
            self._bars[-1].spend = self._spend

    def say(self, text: str | Notice) -> None:
        self._log.info("%s", printable(for_forms(text)))

    def warn(self, text: str | Notice) -> None:
        self._log.warning("%s", printable(for_forms(text)))

    @contextlib.asynccontextmanager
    async def shown(self) -> AsyncIterator[None]:
        ended = asyncio.Event()

        # It is not cancelled, since a card that was cut off while being created would be created twice.
        async def keep_showing() -> None:
            while not ended.is_set():
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(ended.wait(), _SHOW_SECONDS)
                await self._show()

        showing = asyncio.create_task(keep_showing())
        try:
            yield
        finally:
            ended.set()
            await showing
            await self._show()

    async def _show(self) -> None:
        self._log_changes()
        with contextlib.suppress(Exception):  # The run goes on while its server is away.
            await self._show_tag()
            for bar in self._bars:
                await self._draw(bar)

    def _log_changes(self) -> None:
        """Log the current stage if it has moved or the spend has. One piece of work may take thousands of calls."""
        if self._bars and (bar := self._bars[-1]).line != bar.logged:
            bar.logged = bar.line
            self.say(bar.line)
        elif not self._bars and self._spend != self._logged_spend:
            self._logged_spend = self._spend
            self.say(f"So far {self._spend}")

    async def _show_tag(self) -> None:
        if (tag := self._tag) != self._shown_tag:
            others = [each for each in flow_run.tags if not each.endswith(_SPENT)]
            async with get_client() as client:
                await client.update_flow_run(flow_run.id, tags=[tag, *others])
            self._shown_tag = tag

    async def _draw(self, bar: _Bar) -> None:
        if (card := bar.card) != bar.drawn:
            if bar.artifact is None:
                bar.artifact = await acreate_progress_artifact(bar.percent, key=bar.stage, description=card)
            else:
                await aupdate_progress_artifact(bar.artifact, bar.percent, description=card)
            bar.drawn = card
