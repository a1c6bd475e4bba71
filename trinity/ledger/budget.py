"""The cap on a run's calls and dollars.

Before a call is sent, the most that it can cost is reserved. Its bill then replaces the reservation. So the cap holds
however many calls are in flight.
"""

import asyncio
import contextlib
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace

from trinity.config.tables import Limits
from trinity.core.errors import LimitReached, TrinityError
from trinity.core.notices import AGAIN, Command, Detail, Notice, NoticePart
from trinity.core.progress import Progress
from trinity.core.text import counted
from trinity.ledger.records import OVERRUN_MARGIN, overrun_warning
from trinity.ledger.spending import Billing, Spend, SpendHistory
from trinity.models.bounds import Bound, MaxCost

HOW_TO_SET = 'Set it with max_usd, under [limits] or in trinity.optimize: a number of dollars, or "unlimited".'


@dataclass
class Reservation:
    """The dollars that are held for a call in flight."""

    usd: float
    #: The limit on tokens that the request must be sent with.
    added_limit: int | None = None
    #: None while it is unknown.
    billed: float | None = None
    answered: bool = False
    #: The tokens of the reply, if it is the actor's.
    written: int = 0


class Budget:
    def __init__(self, limits: Limits, history: SpendHistory, progress: Progress, *, priced: bool) -> None:
        self._limits, self._history, self._progress, self._priced = limits, history, progress, priced
        self._calls, self._usd, self._unsettled = history.paid.calls, history.paid.usd, history.unsettled_usd
        self._used, self._retraced = history.used, history.retraced
        self._billing = defaultdict(Billing, {model: replace(each) for model, each in history.billing.items()})
        self._reserved: list[float] = []
        self._settled = asyncio.Event()
        self._test = self._bare_test = self._likely_test = Spend()
        self._warned = False
        self._stop: TrinityError | None = None
        self._stage_cap: tuple[int, str] | None = None
        self._show()

    def reserve_for_test(self, most_calls: int, likely_calls: int) -> None:
        """Reserve budget for the most calls of the sealed test, with a margin since notes lengthen its prompts."""
        usd = 1.5 * most_calls * self._history.mean_actor_usd + self._history.largest_reservation
        self._test = self._bare_test = Spend(calls=most_calls, usd=usd)
        self._likely_test = Spend(calls=likely_calls, usd=likely_calls * self._history.mean_actor_usd)

    def scale_test_reserve(self, factor: float) -> None:
        """Multiply the budget reserved for the test by `factor`, for a harness that costs more than the bare agent."""
        factor = max(factor, 1)
        self._test = Spend(calls=math.ceil(factor * self._bare_test.calls), usd=factor * self._bare_test.usd)

    def headroom(self) -> float | None:
        """How much of the user's cap is left after the test's reserve, as a multiple of what the run has used.

        None if the user set no cap. The default cap does not count: a search would spend it all on a cheap model.
        """
        limits, used, test = self._limits, self._used, self._test
        # While an edited run only reuses replies, it must plan as it did before. Or else it would ask for new ones.
        again = self._retraced or Spend()
        calls = self._calls - max(again.calls - used.calls, 0)
        usd = self._usd + self._unsettled - max(again.usd - used.usd, 0)
        caps = [
            (limits.max_calls, calls + test.calls, used.calls),
            (limits.chosen_usd_cap, usd + test.usd, used.usd + self._unsettled),
        ]
        return min((max(cap - taken, 0) / own for cap, taken, own in caps if cap is not None and own), default=None)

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

    def reuse(self, model: str, usd: float | None) -> None:
        """Count a reply that was paid for before an edit. It takes nothing more from the cap."""
        self._require_stage_running()
        self._billing[model].replies += 1
        self._used += Spend(calls=1, usd=usd or 0)

    @contextlib.asynccontextmanager
    async def reserving(self, model: str, bound: Callable[[], Bound], cut_at: int = 0) -> AsyncIterator[Reservation]:
        """Count one call, and hold the most that it can cost while it is in flight. Raises LimitReached.

        `cut_at` is the added limit that cut off the last attempt at this call.
        """
        billing = self._billing[model]
        most, held = await self._reserve(model, bound, cut_at)
        try:
            yield held
        finally:
            self._reserved.remove(held.usd)
            billing.in_flight -= 1
            billing.replies += held.answered
            billing.longest = max(billing.longest, held.written)
            self._usd += held.billed or 0
            self._used += Spend(usd=held.billed or 0)
            self._unsettled += held.usd if held.billed is None else 0
            if held.billed is not None and held.billed > held.usd and most.usd < math.inf:
                if most.usd and not billing.overrun:
                    self._progress.warn(overrun_warning(model, held.billed, held.usd))
                billing.overrun = max(billing.overrun, held.billed)
            self._settled.set()
            self._show()

    async def _reserve(self, model: str, bound: Callable[[], Bound], cut_at: int) -> tuple[MaxCost, Reservation]:
        billing, cap = self._billing[model], self._limits.usd_cap
        while True:
            self._require_stage_running()
            left = None if cap is None else cap - self._usd - self._unsettled - self._test.usd
            most = bound().max_cost(left, self._limits.concurrency, billing.longest, cut_at)
            if cap is not None and most.usd == math.inf:
                raise self.stop(LimitReached(self._why_refused(model, most)))
            usd = max(most.usd, OVERRUN_MARGIN * billing.overrun) if most.usd < math.inf else 0
            # The test's reserve includes one reservation. This call releases its own before the test begins.
            test = max(self._test.usd - min(usd, self._history.largest_reservation), 0)
            short = self._short_of(1 + self._test.calls, usd and usd + sum(self._reserved) + test)
            # Only a bill shows whether a server respects max_tokens, so under a cap concurrency grows as 1, 2, 4.
            too_many = cap is not None and usd > 0 and billing.in_flight > billing.replies
            if short is None and not too_many:
                break
            # Even at max_calls it waits for the calls in flight, so that the message counts their bills.
            if short and not self._reserved:
                raise self.stop(LimitReached(self._why_stopped(short, usd, most.why)))
            await self._next_settlement()  # Calls in flight will release most of their reservations.
        self._calls += 1
        self._used, self._retraced = self._used + Spend(calls=1), None
        billing.in_flight += 1
        self._reserved.append(usd)
        self._warn_in_time()
        return most, Reservation(usd, most.added_limit)

    def _require_stage_running(self) -> None:
        self.require_running()
        if self._stage_cap and self._used.calls >= self._stage_cap[0]:
            raise self.stop(LimitReached(self._stage_cap[1]))

    def _short_of(self, calls: float, usd: float) -> str | None:
        if self._limits.max_calls is not None and self._calls + calls > self._limits.max_calls:
            return "max_calls"
        if usd and self._limits.usd_cap is not None and self._usd + self._unsettled + usd > self._limits.usd_cap:
            return "max_usd"
        return None

    def _warn_in_time(self) -> None:
        if (
            self._test.calls
            and not self._warned
            and (short := self._short_of(self._test.calls * 2, self._test.usd * 2))
        ):
            self._warned = True
            near = f"limits.{short} is near. {self._price_of_test(short)} When training stops, raise the cap"
            finish = Detail("project", ", or test what was kept with ", Command("run", finish=True))
            self._progress.warn(Notice(near, finish, "."))

    def _price_of_test(self, limit: str) -> str:
        """The reserve covers the worst case, so on its own it would read as many times the test's price."""
        factor = self._test.calls / self._bare_test.calls
        likely = Spend(calls=round(factor * self._likely_test.calls), usd=factor * self._likely_test.usd)
        held = f"${self._test.usd:.4f}" if limit == "max_usd" else counted(self._test.calls, "call")
        return f"The sealed test should take about {self._amount(likely)}. For the worst case, training leaves {held}."

    def _why_refused(self, model: str, most: MaxCost) -> Notice:
        return Notice(
            f"Stopped, since {self._named('max_usd')} cannot hold a call of {model} whose cost has no bound: "
            f'{most.why}, or set max_usd = "unlimited" and cap the run with max_calls. Then ',
            AGAIN,
            " to go on.",
        )

    def _named(self, limit: str) -> str:
        if limit == "max_usd" and self._limits.max_usd is None:
            return f"the default limits.max_usd of ${self._limits.usd_cap:g}"
        return f"limits.{limit} = {getattr(self._limits, limit)}"

    def _why_stopped(self, limit: str, next_usd: float, why: str) -> Notice:
        spent = self._amount(Spend(calls=self._calls, usd=self._usd))
        text = f"Stopped at {self._named(limit)}, after {spent}."
        if self._calls > self._used.calls:
            text += " That includes what the run's earlier-N folders paid."
        if limit == "max_usd":
            if self._unsettled:
                text += f" A further ${self._unsettled:.4f} is reserved for calls whose cost is unknown."
            text += f" The next call would have to reserve ${next_usd:.4f}{why and f', since {why}'}."
        if self._test.calls:
            text += f" {self._price_of_test(limit)}"
            text += f" It goes on only under a cap above {self._calls + self._test.calls:,}." * (limit == "max_calls")
        advice: list[NoticePart] = [" Raise the cap and ", AGAIN, " to go on; nothing is paid twice."]
        if limit == "max_usd" and self._limits.max_usd is None:
            advice.append(f" {HOW_TO_SET}")
        if self._test.calls and not self._short_of(self._test.calls, self._test.usd):
            finish = Command("run", finish=True)
            advice.append(Detail("project", " Or stay under it: ", finish, " tests what was kept so far."))
        return Notice(text, *advice)

    def _amount(self, spend: Spend) -> str:
        return counted(spend.calls, "call") + (f" and ${spend.usd:.4f}" if spend.usd else "")

    def _show(self) -> None:
        self._progress.spent(self._calls, self._usd if self._priced else None, at_least=self._unsettled > 0)
