"""A case that notes which of its fields are read, so that the others can be kept from the author."""

from collections.abc import Iterator
from typing import Any

from trinity.adapters.builtin.cases import AnySpelling
from trinity.core.data import JsonObject


class WatchedCase(AnySpelling):
    """A deep copy of a case. Going over all of it, as `items()` or `**case` does, reads every field."""

    def __init__(self, case: JsonObject) -> None:
        super().__init__({key: _watched(value) for key, value in case.items()})
        self._original, self._read = case, set[str]()

    def read(self) -> JsonObject:
        """The fields that were read, as they were at first. An inner object is whole unless parts of it were read."""
        return {key: _read(value, dict.get(self, key)) for key, value in self._original.items() if key in self._read}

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


def _read(original: Any, watched: Any) -> Any:
    if isinstance(original, list) and isinstance(watched, list) and len(original) == len(watched):
        parts = [*map(_read, original, watched)]
        return [part for part, each in zip(parts, watched, strict=True) if _was_opened(each)] or parts
    return watched.read() if _was_opened(watched) else original


def _was_opened(value: Any) -> bool:
    return isinstance(value, WatchedCase) and bool(value.read())
