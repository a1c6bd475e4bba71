"""The one cap on calls and dollars."""

import asyncio
import contextlib
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import Field

from trinity.config.tables import Limits
from trinity.core.data import Record
from trinity.core.errors import LimitReached, TrinityError
from trinity.core.text import counted
from trinity.ledger import query
from trinity.runtime.progress import Progress

_SPENT = """
SELECT count(*), coalesce(sum(usd), 0), coalesce(sum(reserved_usd) FILTER (usd IS NULL), 0),
    count(*) FILTER (outcome <> 'refused'),
    coalesce(avg(usd) FILTER (role IN ('actor', 'environment') AND outcome = 'replied'), 0),
    coalesce(max(reserved_usd), 0)
FROM calls
"""
_BY_MODEL = """
SELECT model, count(*) FILTER (outcome = 'replied'), coalesce(max(usd) FILTER (usd > reserved_usd), 0)
FROM calls GROUP BY model
"""
#: Once a model has billed more than was reserved, each of its calls reserves this many times that bill.
_OVERRUN_MARGIN = 2


class Spend(Record):
    calls: int = 0
    usd: float = 0


@dataclass
class Billing:
    """One model's billing so far."""

    replies: int = 0
    #: The largest bill that exceeded its reservation.
    overrun: float = 0
    in_flight: int = 0


class SpendHistory(Record):
    """What some ledgers have spent."""

    spent: Spend = Spend()
    #: The reservations of the calls whose cost is unknown. They count against the cap, but are not known to be spent.
    unsettled_usd: float = 0
    #: Calls that were, or may have been, answered.
    served: int = 0
    mean_actor_usd: float = 0
    largest_reservation: float = 0
    billing: dict[str, Billing] = Field(default_factory=dict)


def history_of(folders: Iterable[Path]) -> SpendHistory:
    with query.over(folders) as connection:
        [(calls, usd, unsettled, served, mean, largest)] = query.with_memory_limit(connection, _SPENT)
        billing = {model: Billing(*figures) for model, *figures in query.with_memory_limit(connection, _BY_MODEL)}
    return SpendHistory(
        spent=Spend(calls=calls, usd=usd),
        unsettled_usd=unsettled,
        served=served,
        mean_actor_usd=mean,
        largest_reservation=largest,
        billing=billing,
    )


@dataclass
class Reservation:
    """The dollars that are held for a call in flight."""

    usd: float
    #: None while it is unknown.
    billed: float | None = None
    answered: bool = False


class Budget:
    def __init__(self, limits: Limits, history: SpendHistory, progress: Progress, *, priced: bool) -> None:
        self._limits, self._history, self._progress, self._priced = limits, history, progress, priced
        self._calls, self._usd, self._unsettled = history.spent.calls, history.spent.usd, history.unsettled_usd
        self._billing = defaultdict(Billing, {model: replace(each) for model, each in history.billing.items()})
        self._reserved: list[float] = []
        self._settled = asyncio.Event()
        self._test = self._bare_test = Spend()
        self._warned = False
        self._stop: TrinityError | None = None
        self._stage_cap: tuple[int, str] | None = None
        self._show()

    def set_aside(self, actor_calls: int) -> None:
        """Reserve budget for this many calls of the sealed test, with a margin since notes lengthen its prompts."""
        usd = 1.5 * actor_calls * self._history.mean_actor_usd + self._history.largest_reservation
        self._test = self._bare_test = Spend(calls=actor_calls, usd=usd)

    def scale_test(self, factor: float) -> None:
        """Set more aside, for a harness that makes the test this many times as dear as the bare agent would."""
        factor = max(factor, 1)
        self._test = Spend(calls=math.ceil(factor * self._bare_test.calls), usd=factor * self._bare_test.usd)

    def room(self) -> float | None:
        """What the cap leaves beside the sealed test, as a multiple of what is spent. None if no cap binds."""
        limits, usd = self._limits, self._usd + self._unsettled
        caps = [(limits.max_calls, self._calls, self._test.calls), (limits.max_usd, usd, self._test.usd)]
        return min(
            (max(cap - spent - test, 0) / spent for cap, spent, test in caps if cap is not None and spent), default=None
        )

    def stop_at(self, calls: int, why: str) -> None:
        """Set a stage's own limit on the run's total number of calls."""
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
    async def reserving(self, model: str, worst_usd: Callable[[], float]) -> AsyncIterator[Reservation]:
        """Count one call, and hold the most that it should cost while it is in flight. Raises LimitReached."""
        billing = self._billing[model]
        held = Reservation(await self._reserve(billing, worst_usd))
        try:
            yield held
        finally:
            self._reserved.remove(held.usd)
            billing.in_flight -= 1
            billing.replies += held.answered
            self._usd += held.billed or 0
            self._unsettled += held.usd if held.billed is None else 0
            if held.billed is not None and held.billed > held.usd:
                self._note_overrun(model, held.billed, held.usd)
            self._settled.set()
            self._show()

    async def _reserve(self, billing: Billing, worst_usd: Callable[[], float]) -> float:
        while True:
            self.require_running()
            if self._stage_cap and self._calls >= self._stage_cap[0]:
                raise self.stop(LimitReached(self._stage_cap[1]))
            usd = max(worst_usd(), _OVERRUN_MARGIN * billing.overrun)
            short = self._short_of(1 + self._test.calls, usd + sum(self._reserved) + self._test.usd)
            # Only a bill shows whether a server respects max_tokens, so under a cap concurrency grows as 1, 2, 4.
            too_many = self._limits.max_usd is not None and usd > 0 and billing.in_flight > billing.replies
            if short is None and not too_many:
                break
            if short == "max_calls" or (short and not self._reserved):
                raise self.stop(LimitReached(self._why_stopped(short, usd)))
            await self._next_settlement()  # Calls in flight will hand back most of what they hold.
        self._calls += 1
        billing.in_flight += 1
        self._reserved.append(usd)
        self._warn_in_time()
        return usd

    def _note_overrun(self, model: str, billed: float, reserved: float) -> None:
        billing = self._billing[model]
        if not billing.overrun:
            self._progress.warn(overrun_warning(model, billed, reserved))
        billing.overrun = max(billing.overrun, billed)

    def _short_of(self, calls: float, usd: float) -> str | None:
        if self._limits.max_calls is not None and self._calls + calls > self._limits.max_calls:
            return "max_calls"
        if self._limits.max_usd is not None and self._usd + self._unsettled + usd > self._limits.max_usd:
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
            if self._unsettled:
                text += f" A further ${self._unsettled:.4f} is reserved for calls whose cost is unknown."
            text += f" The next call would have to reserve ${next_usd:.4f}."
        if self._test.calls:
            text += f" Training leaves about {self._amount(self._test)} for the sealed test."
        text += " Raise the cap and run the same command to go on; nothing is paid twice."
        if self._test.calls and not self._short_of(self._test.calls, self._test.usd):
            text += " Or stay under it: `trinity run --finish` tests what was kept so far."
        return text

    def _amount(self, spend: Spend) -> str:
        return counted(spend.calls, "call") + (f" and ${spend.usd:.4f}" if spend.usd else "")

    def _show(self) -> None:
        self._progress.spent(self._calls, self._usd if self._priced else None, at_least=self._unsettled > 0)


def overrun_warning(model: str, billed: float, reserved: float) -> str:
    return (
        f"A reply of {model} cost ${billed:.4f}, where ${reserved:.4f} was reserved: the server bills more than "
        f"max_tokens allows. Its later calls reserve {_OVERRUN_MARGIN} times the largest such bill, but those in "
        "flight can pass limits.max_usd."
    )
