"""An agent's cases: JSON objects, which reach it as they were written."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from trinity.adapters.builtin.tables import MAX_ROWS, read_rows, require_no_summary
from trinity.core.data import JsonObject, compact, parse_json
from trinity.core.errors import BadInput


def read_cases(file: Path) -> list[JsonObject]:
    rows = read_rows(file, ())
    require_no_summary(rows[-1], next(iter(rows[-1].cells.values()), None))
    return [_as_case(row.place, row.written) for row in rows]


def cases_in(given: Iterable[object]) -> list[JsonObject]:
    cases = [_as_case(f"cases[{place}]", each) for place, each in zip(range(MAX_ROWS + 1), given, strict=False)]
    if not 0 < len(cases) <= MAX_ROWS:
        raise BadInput(f"cases: must hold from 1 to {MAX_ROWS:,} cases.")
    return cases


def _as_case(place: str, given: object) -> JsonObject:
    if not isinstance(given, Mapping):
        raise BadInput(f"{place}: must be a dict, and is a {type(given).__name__}.")
    try:
        case: JsonObject = parse_json(compact({**given}))
    except (TypeError, ValueError, RecursionError) as error:
        raise BadInput(f"{place}: must hold only JSON values ({error}).") from None
    return case
