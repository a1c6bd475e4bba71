"""What a run's folder has spent, from its ledgers: the run as it is now, and its earlier versions."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from trinity.core.data import Record
from trinity.ledger import query
from trinity.ledger import run as runs
from trinity.ledger.chain import FILE_NAME, read_head

_BY_MODEL = """
SELECT model,
    count(*), coalesce(sum(usd), 0),
    count(*) FILTER (NOT reused), coalesce(sum(usd) FILTER (NOT reused), 0),
    coalesce(sum(reserved_usd) FILTER (usd IS NULL AND NOT reused), 0),
    count(*) FILTER (outcome <> 'refused'),
    count(actor_usd), coalesce(sum(actor_usd), 0),
    coalesce(max(reserved_usd), 0),
    count(*) FILTER (outcome = 'replied'),
    coalesce(max(usd) FILTER (usd > coalesce(reserved_usd, 0)), 0),
    coalesce(max(output_tokens) FILTER (role = 'actor'), 0)
FROM (SELECT *, if(role IN ('actor', 'environment') AND outcome = 'replied', usd, NULL) AS actor_usd FROM calls)
GROUP BY model
"""
_EXTENT = "SELECT arg_min(hash, seq), coalesce(max(seq) FILTER (kind <> 'seal'), 0) FROM logged"


class Spend(Record):
    calls: int = 0
    usd: float = 0

    def __add__(self, other: "Spend") -> "Spend":
        return Spend(calls=self.calls + other.calls, usd=self.usd + other.usd)


@dataclass
class Billing:
    """One model's billing so far."""

    replies: int = 0
    #: The largest bill that exceeded its reservation.
    overrun: float = 0
    #: The tokens of its longest reply as the actor.
    longest: int = 0
    in_flight: int = 0


class SpendHistory(Record):
    """What some ledgers have spent."""

    #: All of their calls, with each reused reply at the price that it once had.
    used: Spend = Spend()
    #: What counts against the cap: each call that was sent, once.
    paid: Spend = Spend()
    #: The reservations of the calls whose cost is unknown. They count against the cap, but are not known to be spent.
    unsettled_usd: float = 0
    #: Calls that were, or may have been, answered.
    served: int = 0
    mean_actor_usd: float = 0
    largest_reservation: float = 0
    billing: dict[str, Billing] = Field(default_factory=dict)
    #: What the run used before its last edit. None once it has sent a new call, and so is not repeating old steps.
    retraced: Spend | None = None


class _ModelCalls(NamedTuple):
    """The totals of one model's calls in one ledger, in the order of `_BY_MODEL`."""

    model: str
    calls: int
    usd: float
    sent: int
    paid_usd: float
    unsettled_usd: float
    served: int
    actor_calls: int
    actor_usd: float
    largest_reservation: float
    replies: int
    overrun: float
    longest: int


class _Ledger(NamedTuple):
    #: The hash of its first event, which its copies share.
    origin: str | None
    length: int
    models: list[_ModelCalls]


#: By their head hash. Each stage starts from the history of all sealed ledgers, and those never change.
_SEALED: dict[str, _Ledger] = {}


def history_of(folders: Iterable[Path]) -> SpendHistory:
    return _total(map(_read, folders))


def history_of_run(run: Path) -> SpendHistory:
    """The run's history, in which `paid` and `unsettled_usd` also cover its earlier-N folders."""
    history = _total(own := _ledgers_in(run))
    if not (versions := [ledgers for copy in runs.copies_of(run) if (ledgers := _ledgers_in(copy))]):
        return history
    earlier = [ledger for ledgers in versions for ledger in ledgers]
    whole, before = _total(_without_copies([*own, *earlier])), _total(_without_copies(earlier))
    retraced = _total(versions[-1]).used if whole.paid.calls == before.paid.calls else None
    return history.model_copy(update={"paid": whole.paid, "unsettled_usd": whole.unsettled_usd, "retraced": retraced})


def _ledgers_in(run: Path) -> list[_Ledger]:
    return [_read(run / stage) for stage in runs.stages_in(run) if (run / stage / FILE_NAME).is_file()]


def _read(folder: Path) -> _Ledger:
    head = read_head(folder)
    if head and head.sealed and head.hash in _SEALED:
        return _SEALED[head.hash]
    with query.over([folder]) as connection:
        [(origin, length)] = query.with_memory_limit(connection, _EXTENT)
        ledger = _Ledger(origin, length, [*map(_ModelCalls._make, query.with_memory_limit(connection, _BY_MODEL))])
    if head and head.sealed:
        _SEALED[head.hash] = ledger
    return ledger


def _without_copies(ledgers: Iterable[_Ledger]) -> Iterable[_Ledger]:
    """Keep the longest of a ledger's copies, since it holds every call of the others."""
    return {ledger.origin: ledger for ledger in sorted(ledgers, key=lambda each: each.length)}.values()


def _total(ledgers: Iterable[_Ledger]) -> SpendHistory:
    rows, billing = [row for ledger in ledgers for row in ledger.models], dict[str, Billing]()
    for row in rows:
        own = billing.setdefault(row.model, Billing())
        own.replies += row.replies
        own.overrun, own.longest = max(own.overrun, row.overrun), max(own.longest, row.longest)
    return SpendHistory(
        used=Spend(calls=sum(row.calls for row in rows), usd=sum(row.usd for row in rows)),
        paid=Spend(calls=sum(row.sent for row in rows), usd=sum(row.paid_usd for row in rows)),
        unsettled_usd=sum(row.unsettled_usd for row in rows),
        served=sum(row.served for row in rows),
        mean_actor_usd=sum(row.actor_usd for row in rows) / max(sum(row.actor_calls for row in rows), 1),
        largest_reservation=max((row.largest_reservation for row in rows), default=0),
        billing=billing,
    )
