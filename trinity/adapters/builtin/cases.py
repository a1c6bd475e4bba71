"""An agent's cases: JSON objects, which reach it as they were written."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from trinity.adapters.builtin.tables import MAX_ROWS, Row, json_value, read_rows, require_no_summary
from trinity.core.data import JsonObject, compact, parse_json
from trinity.core.errors import BadInput
from trinity.core.text import column_name


class AnySpelling(dict[str, Any]):
    """A case in which `case["order_id"]` also finds the field "Order ID". It lists its fields as they were written."""

    def __missing__(self, name: str) -> Any:
        if (key := self._key_for(name)) is None:
            raise KeyError(name)
        return self[key]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self._key_for(name) is not None

    def _key_for(self, name: object) -> str | None:
        return next((key for key in self if column_name(str(key)) == column_name(str(name))), None)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def copy(self) -> "AnySpelling":
        return AnySpelling(self)


def own_copy(case: JsonObject) -> dict[str, Any]:
    """The copy of a case that an agent or a scorer gets. It is a plain dict if its names are spelt as code would."""
    copied = copy.deepcopy(case)
    return copied if all(key == key.lower() and " " not in key for key in case) else AnySpelling(copied)


def read_cases(file: Path, *, records: str | None = None, columns: Sequence[str] | None = None) -> list[JsonObject]:
    rows = read_rows(file, records=records, columns=columns)
    require_no_summary(rows[-1])
    return [*map(_case_of, rows)]


def cases_in(given: Iterable[object]) -> list[JsonObject]:
    cases = [_as_case(f"cases[{place}]", each) for place, each in zip(range(MAX_ROWS + 1), given, strict=False)]
    if not 0 < len(cases) <= MAX_ROWS:
        raise BadInput(f"cases: must hold from 1 to {MAX_ROWS:,} cases.")
    return cases


def _case_of(row: Row) -> JsonObject:
    case: JsonObject = {}
    for name, cell in row.written.items():
        try:
            case[name] = json_value(cell)
        except ValueError:
            raise BadInput(
                f"{row.place}: {name} holds bytes that are not a PNG or JPEG image. Store them as text, or remove it."
            ) from None
    return case


def _as_case(place: str, given: object) -> JsonObject:
    if not isinstance(given, Mapping):
        raise BadInput(f"{place}: must be a dict, and is a {type(given).__name__}.")
    try:
        case: JsonObject = parse_json(compact({**given}))
    except (TypeError, ValueError, RecursionError) as error:
        raise BadInput(f"{place}: must hold only JSON values ({error}).") from None
    return case
