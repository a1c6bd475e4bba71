"""How far a run's search has come, read from its ledger."""

from dataclasses import dataclass
from pathlib import Path

from trinity.core.errors import BadInput
from trinity.ledger.reader import reading
from trinity.ledger.verify import Inspection
from trinity.stages.discover.library import Library
from trinity.stages.discover.terms import Terms


@dataclass(frozen=True)
class SearchStatus:
    stage: Inspection
    terms: Terms
    turns: int
    searches: int
    #: Rounds begun, whether complete or not.
    rounds: int
    #: The library after the latest complete round.
    library: Library | None


def standing_of(stage: Inspection | None) -> SearchStatus | None:
    """Return the status of a discover stage's search, or None if there is no stage or it has no search."""
    if stage is None:
        return None
    with reading(stage.folder) as ledger:
        terms = [*ledger.payloads("terms")]
        if not terms:
            return None
        turns = sum(1 for _ in ledger.events("call"))
        searches, rounds = (len([*ledger.payloads(kind, stage.begun_at)]) for kind in ("searching", "round"))
        by_round = {each["address"]: each["library"] for each in ledger.payloads("library", stage.begun_at)}
        library = Library.model_validate_json(ledger.artifact([*by_round.values()][-1])) if by_round else None
    latest = Terms.model_validate({name: terms[-1][name] for name in Terms.model_fields})
    return SearchStatus(stage, latest, turns, searches, rounds, library)


def require_standing(stages: dict[str, Inspection], run: Path) -> SearchStatus:
    if (status := standing_of(stages.get("discover"))) is None:
        raise BadInput(
            f"{run} holds no search for tasks. Give its project a [discover] table, and run `trinity discover`."
        )
    return status
