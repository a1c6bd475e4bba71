"""What a run's folder has spent, from its ledgers: the run as it is now, and its earlier versions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from trinity.core.data import Record
from trinity.ledger import query
from trinity.ledger import run as runs
from trinity.ledger.chain import FILE_NAME

_SPENT = """
SELECT count(*), coalesce(sum(usd), 0),
    count(*) FILTER (NOT reused), coalesce(sum(usd) FILTER (NOT reused), 0),
    coalesce(sum(reserved_usd) FILTER (usd IS NULL AND NOT reused), 0),
    count(*) FILTER (outcome <> 'refused'),
    coalesce(avg(usd) FILTER (role IN ('actor', 'environment') AND outcome = 'replied'), 0),
    coalesce(max(reserved_usd), 0)
FROM calls
"""
_BY_MODEL = """
SELECT model, count(*) FILTER (outcome = 'replied'), coalesce(max(usd) FILTER (usd > coalesce(reserved_usd, 0)), 0),
    coalesce(max(output_tokens) FILTER (role = 'actor'), 0)
FROM calls GROUP BY model
"""
#: A ledger and its copies begin with the same event, and the longest holds every call of the others.
_COPIES = """
SELECT list(ledger ORDER BY last DESC, ledger) FROM (
    SELECT ledger, arg_min(hash, seq) AS first, max(seq) FILTER (kind <> 'seal') AS last FROM logged GROUP BY ledger
) GROUP BY first
"""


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


def history_of(folders: Iterable[Path]) -> SpendHistory:
    with query.over(folders) as connection:
        [(calls, usd, sent, paid, unsettled, served, mean, largest)] = query.with_memory_limit(connection, _SPENT)
        billing = {model: Billing(*figures) for model, *figures in query.with_memory_limit(connection, _BY_MODEL)}
    return SpendHistory(
        used=Spend(calls=calls, usd=usd),
        paid=Spend(calls=sent, usd=paid),
        unsettled_usd=unsettled,
        served=served,
        mean_actor_usd=mean,
        largest_reservation=largest,
        billing=billing,
    )


def history_of_run(run: Path) -> SpendHistory:
    """The run's history, in which `paid` and `unsettled_usd` also cover its earlier-N folders."""
    history = history_of(own := _ledgers_in(run))
    if not (versions := [copy for copy in runs.copies_of(run) if _ledgers_in(copy)]):
        return history
    earlier = [folder for copy in versions for folder in _ledgers_in(copy)]
    whole, before = history_of(_without_copies([*own, *earlier])), history_of(_without_copies(earlier))
    retraced = history_of(_ledgers_in(versions[-1])).used if whole.paid.calls == before.paid.calls else None
    return history.model_copy(update={"paid": whole.paid, "unsettled_usd": whole.unsettled_usd, "retraced": retraced})


def _ledgers_in(run: Path) -> list[Path]:
    return [run / stage for stage in runs.stages_in(run) if (run / stage / FILE_NAME).is_file()]


def _without_copies(folders: Sequence[Path]) -> list[Path]:
    with query.over(folders) as connection:
        return [folders[copies[0]] for (copies,) in query.with_memory_limit(connection, _COPIES)]
