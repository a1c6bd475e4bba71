"""Check that a repair fixes what failed, and does not dodge an audit by becoming a different world."""

from collections.abc import Sequence

from pydantic import JsonValue

from trinity.ledger.records.worlds import Attempt, Audit

NAME = "repair in scope"
_KEEP_OPENINGS = "Each seed must open with the same observation and action schema as before."
_KEEP_SOLUTIONS = "Each seed must keep the same solution as before."


def scope_of(earlier: Sequence[Attempt]) -> tuple[Attempt, str] | None:
    """The version that is being repaired, and what its repair must keep. None if it may change any code."""
    base = next((attempt for attempt in reversed(earlier) if attempt.openings and NAME not in attempt.failed), None)
    if base is None or not base.failed:
        return None
    if base.failed <= {"wrong route loses", "detour wins"}:
        return base, _KEEP_OPENINGS
    return (base, _KEEP_SOLUTIONS) if base.failed == {"no leak"} else None


def audit_scope(earlier: Sequence[Attempt], repair: Attempt) -> list[Audit]:
    if repair.openings is None or (scope := scope_of(earlier)) is None:
        return []
    base, rule = scope
    kept = base.openings == repair.openings if rule == _KEEP_OPENINGS else _solutions(base) == _solutions(repair)
    return [Audit(name=NAME, problem=None if kept else f"it changed more than had failed. {rule}".removesuffix("."))]


def _solutions(attempt: Attempt) -> list[list[JsonValue]]:
    return [[step.action for step in play.steps] for play in attempt.plays if play.kind == "solution"]
