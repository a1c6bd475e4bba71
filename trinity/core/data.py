"""Plain data: writing, hashing, parsing and comparing JSON, grouping items, and the base class of records."""

import hashlib
import itertools
import json
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, JsonValue
from pydantic.alias_generators import to_camel

from trinity.core.text import clip

JsonObject: TypeAlias = dict[str, JsonValue]

#: DuckDB settings under which no query makes it download an extension.
DUCKDB_OFFLINE: dict[str, Any] = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
MAX_DEPTH = 64
_CONTAINERS = (dict, list)
_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False)
_COMPACT = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


class Record(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, ser_json_bytes="base64", val_json_bytes="base64"
    )

    def as_json(self) -> JsonObject:
        return self.model_dump(mode="json")


class CamelCaseRecord(Record):
    """A record whose keys are in camel case in JSON, as those of reports and routing plans are."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True)


def canonical(value: object) -> str:
    """JSON text with sorted keys, for hashing and comparing."""
    return _CANONICAL.encode(value)


def compact(value: object) -> str:
    """JSON text in the value's own key order, which matters for schemas and prompts."""
    return _COMPACT.encode(value)


def legible(value: object) -> str:
    """JSON text for people and models to read, with non-ASCII characters left unescaped."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False, ensure_ascii=False)


def readable(record: Record) -> bytes:
    """The content of a JSON file that holds the record, indented for people to read."""
    return record.model_dump_json(indent=1).encode() + b"\n"


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digest(value: object) -> str:
    """The hash of a JSON value. Stored ids are made with it, so its result must never change."""
    return sha256(canonical(value).encode())


def seed_for(*scope: object) -> int:
    """A random seed that depends only on the arguments."""
    return int(digest(scope)[:7], 16)


def parse_json(text: str | bytes) -> Any:
    """Parse untrusted JSON. Raises ValueError for anything that could not be stored and read back."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(f"nested more than {MAX_DEPTH} deep") from None
    _require_storable(value, MAX_DEPTH)
    return value


def _require_storable(value: object, depth: int) -> None:
    if isinstance(value, str):
        value.encode()  # A lone surrogate raises UnicodeEncodeError, which is a ValueError.
    elif isinstance(value, _CONTAINERS):
        if depth == 0:
            raise ValueError(f"nested more than {MAX_DEPTH} deep")
        for item in ["".join(value), *value.values()] if isinstance(value, dict) else value:
            if type(item) is not str or not item.isascii():  # Most items are ASCII text, which needs no call.
                _require_storable(item, depth - 1)
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError("holds a number that is not finite")


def leaves(value: JsonValue) -> Iterator[JsonValue]:
    """The strings, numbers, booleans and nulls inside a JSON value, in order."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def differences(old: object, new: object, path: str = "") -> list[str]:
    """One line for each place where two JSON values differ, such as "limits.seed was 0 and is now 1"."""
    if isinstance(old, dict) and isinstance(new, dict):
        keys = dict.fromkeys([*old, *new])
        return [line for key in keys for line in differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))]
    if canonical(old) == canonical(new):
        return []
    texts = [compact(old), compact(new)]
    # For long values, show the place where the two first differ.
    first = next((at for at, (one, other) in enumerate(zip(*texts, strict=False)) if one != other), 0)
    start = first - 20 if clip(texts[0], 60) == clip(texts[1], 60) else 0
    then, now = (f"... {text[start : start + 56]}" if start > 0 else clip(text, 60) for text in texts)
    return [f"{path or 'the value'} was {then} and is now {now}"]


T = TypeVar("T")
H = TypeVar("H", bound=Hashable)


def clusters(items: Sequence[H], links: Iterable[tuple[Hashable, Hashable]]) -> dict[H, H]:
    """Map each item to the first item of its connected component. A link may also end outside `items`."""
    parents: dict[Hashable, Hashable] = {}

    def root(node: Hashable) -> Hashable:
        while (parent := parents.get(node, node)) != node:
            parents[node] = node = parents.get(parent, parent)
        return node

    for one, other in links:
        parents[root(one)] = root(other)
    firsts: dict[Hashable, H] = {}
    return {item: firsts.setdefault(root(item), item) for item in items}


def interleave(*groups: Iterable[T]) -> list[T]:
    """Take one item from each group in turn, so that truncating the result is fair to all groups."""
    return [each for row in itertools.zip_longest(*groups) for each in row if each is not None]
