"""Several lists as one."""

import itertools
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def interleave(*groups: Iterable[T]) -> list[T]:
    """One of each group in turn, so that a cut at the end is fair to all."""
    return [each for row in itertools.zip_longest(*groups) for each in row if each is not None]
