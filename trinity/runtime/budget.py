"""The one cap on calls and dollars."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from pathlib import Path

from trinity.config.tables import Limits
from trinity.core.data import Record
from trinity.core.errors import LimitReached, TrinityError
from trinity.core.text import counted
from trinity.ledger import query
from trinity.runtime.progress import Progress

_SPENT = """
SELECT count(*), coalesce(sum(coalesce(usd, reserved_usd)), 0), count(*) FILTER (outcome <> 'refused'),
    coalesce(avg(usd) FILTER (role IN ('actor', 'environment') AND outcome = 'replied'), 0),
    coalesce(max(reserved_usd), 0)
FROM calls
"""


class Spend(Record):
    calls: int = 0
    usd: float = 0


class History(Record):
    """What some ledgers have spent. A call of unknown outcome stands at its reservation."""

    spent: Spend = Spend()
    #: Calls that were, or may have been, answered.
    served: int = 0
    mean_actor_usd: float = 0
    largest_reservation: float = 0


def history_of(folders: Iterable[Path]) -> History:
    with query.over(folders) as connection:
        [(calls, usd, served, mean, largest)] = query.frugally(connection, _SPENT)
    return History(spent=Spend(calls=calls, usd=usd), served=served, mean_actor_usd=mean, largest_reservation=largest)


@dataclass
class Hold:
    """What a call is charged: its worst cost, unless its real one becomes known."""

    usd: float

    def charge(self, usd: float) -> float:
        self.usd = usd
        return usd


class Budget:
    def __init__(self, limits: Limits, history: History, progress: Progress, *, priced: bool) -> None:
        self._limits, self._history, self._progress, self._priced = limits, history, progress, priced
        self._calls, self._usd = history.spent.calls, history.spent.usd
        self._reserved: list[float] = []
        self._settled = asyncio.Event()
        self._test = Spend()
        self._warned = False
        self._stop: TrinityError | None = None
        self._stage_cap: tuple[int, str] | None = None
        self._show()

    def set_aside(self, actor_calls: int) -> None:
        """Keep enough for this many calls of the sealed test. Notes make its prompts longer than the bare ones."""
        usd = 1.5 * actor_calls * self._history.mean_actor_usd + self._history.largest_reservation
        self._test = Spend(calls=actor_calls, usd=usd)

    def stop_at(self, calls: int, why: str) -> None:
        """A stage's own limit on the run's calls."""
        self._stage_cap = calls, why

    def stop(self, reason: TrinityError) -> TrinityError:
        """Let no further call start. Calls in flight finish, and are recorded."""
        self._stop = self._stop or reason
        return self._stop

    async def drain(self) -> None:
        """Wait until no call is in flight."""
        while self._reserved:
            await self._next_settlement()

    async def _next_settlement(self) -> None:
        self._settled.clear()
        await self._settled.wait()

    def require_running(self) -> None:
        if self._stop is not None:
            raise self._stop

    @contextlib.asynccontextmanager
    async def holding(self, usd: float) -> AsyncIterator[Hold]:
        """Count one call, and hold its worst cost while it is in flight. Raises LimitReached."""
        await self._reserve(usd)
        hold = Hold(usd)
        try:
            yield hold
        finally:
            self._reserved.remove(usd)
            self._usd += hold.usd
            self._settled.set()
            self._show()

    async def _reserve(self, usd: float) -> None:
        while True:
            self.require_running()
            if self._stage_cap and self._calls >= self._stage_cap[0]:
                raise self.stop(LimitReached(self._stage_cap[1]))
            short = self._short_of(1 + self._test.calls, usd + sum(self._reserved) + self._test.usd)
            if short is None:
                break
            if short == "max_calls" or not self._reserved:
                raise self.stop(LimitReached(self._why_stopped(short, usd)))
            await self._next_settlement()  # Calls in flight will hand back most of what they hold.
        self._calls += 1
        self._reserved.append(usd)
        self._warn_in_time()

    def _short_of(self, calls: float, usd: float) -> str | None:
        if self._limits.max_calls is not None and self._calls + calls > self._limits.max_calls:
            return "max_calls"
        if self._limits.max_usd is not None and self._usd + usd > self._limits.max_usd:
            return "max_usd"
        return None

    def _warn_in_time(self) -> None:
        if (
            self._test.calls
            and not self._warned
            and (short := self._short_of(self._test.calls * 2, self._test.usd * 2))
        ):
            self._warned = True
            self._progress.warn(
                f"limits.{short} is near. The sealed test needs about {self._amount(self._test)}, and training will "
                "stop while that is left. Then raise the cap, or test what was kept with `trinity run --finish`."
            )

    def _why_stopped(self, limit: str, next_usd: float) -> str:
        spent = self._amount(Spend(calls=self._calls, usd=self._usd))
        text = f"Stopped at limits.{limit} = {getattr(self._limits, limit)}, after {spent}."
        if limit == "max_usd":
            text += f" The next call could cost up to ${next_usd:.4f}, if it used all of its max_tokens."
        if self._test.calls:
            text += f" Training leaves about {self._amount(self._test)} for the sealed test."
        text += " Raise the cap and run the same command to go on; nothing is paid twice."
        if self._test.calls and not self._short_of(self._test.calls, self._test.usd):
            text += " Or stay under it: `trinity run --finish` tests what was kept so far."
        return text

    def _amount(self, spend: Spend) -> str:
        return counted(spend.calls, "call") + (f" and ${spend.usd:.4f}" if spend.usd else "")

    def _show(self) -> None:
        self._progress.spent(self._calls, self._usd if self._priced else None)
