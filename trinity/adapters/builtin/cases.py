"""An agent's cases: reading them as JSON objects, and the dicts in which the agent and its scorer get them."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trinity.adapters.builtin.tables import MAX_ROWS, Row, json_value, read_rows, require_no_summary
from trinity.core.data import JsonObject, compact, parse_json
from trinity.core.errors import BadInput
from trinity.core.text import matching_key


class AnySpelling(dict[str, Any]):
    """A case in which `case["order_id"]` also finds the field "Order ID". It lists its fields as they were written."""

    def __missing__(self, name: str) -> Any:
        if (key := matching_key(self, str(name))) is None:
            raise KeyError(name)
        return self[key]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or matching_key(self, str(name)) is not None

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def copy(self) -> "AnySpelling":
        return AnySpelling(self)


def copy_of_case(case: JsonObject) -> dict[str, Any]:
    """A copy for an agent or a scorer. It is a plain dict if its keys have no capitals and no spaces."""
    copied = copy.deepcopy(case)
    return copied if all(key == key.lower() and " " not in key for key in case) else AnySpelling(copied)


def read_cases(file: Path, *, records: str | None = None, columns: Sequence[str] | None = None) -> list[JsonObject]:
    rows = read_rows(file, records=records, columns=columns)
    require_no_summary(rows[-1])
    return [*map(_case_of, rows)]


def cases_in(given: Iterable[object]) -> list[JsonObject]:
    """Validate and copy the cases that were passed to `optimize`."""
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


class WatchedCase(AnySpelling):
    """A deep copy of a case that records which fields are read, so that the others can be kept from the author.

    Iterating over its values, as `items()` or `**case` does, reads every field.
    """

    def __init__(self, case: JsonObject) -> None:
        super().__init__({key: _watched(value) for key, value in case.items()})
        self._original, self._read = case, set[str]()

    def fields_read(self) -> JsonObject:
        """The original values of the fields that were read. Of an inner object, only the parts read, if any were."""
        return {
            key: _parts_read(value, dict.get(self, key)) for key, value in self._original.items() if key in self._read
        }

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        return super().__getitem__(key)

    def pop(self, key: str, *default: Any) -> Any:
        self._read.add(key)
        return super().pop(key, *default)

    def items(self) -> Any:
        self._read.update(self._original)
        return super().items()

    def values(self) -> Any:
        self._read.update(self._original)
        return super().values()

    def __iter__(self) -> Iterator[str]:
        # Only with this does `**case` go through __getitem__.
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy and pickle it as a case that is not watched."""
        return AnySpelling, (dict(self),)


def _watched(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_watched, value)]
    return WatchedCase(value) if isinstance(value, dict) else value


def _parts_read(original: Any, watched: Any) -> Any:
    if isinstance(original, list) and isinstance(watched, list) and len(original) == len(watched):
        parts = [*map(_parts_read, original, watched)]
        return [part for part, each in zip(parts, watched, strict=True) if _was_opened(each)] or parts
    return watched.fields_read() if _was_opened(watched) else original


def _was_opened(value: Any) -> bool:
    return isinstance(value, WatchedCase) and bool(value.fields_read())
