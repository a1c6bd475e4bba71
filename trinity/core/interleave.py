"""Merging lists round-robin."""

import itertools
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def interleave(*groups: Iterable[T]) -> list[T]:
    """Take one item from each group in turn, so that truncating the result is fair to all groups."""
    return [each for row in itertools.zip_longest(*groups) for each in row if each is not None]
