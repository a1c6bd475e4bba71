"""Putting items into groups, and merging groups into one list."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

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
