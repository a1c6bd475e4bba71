"""Connected components."""

from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def clusters(items: Sequence[T], links: Iterable[tuple[Hashable, Hashable]]) -> dict[T, T]:
    """Map each item to the first item that a chain of links joins it to. A link may also end outside `items`."""
    parents: dict[Hashable, Hashable] = {}

    def root(node: Hashable) -> Hashable:
        while (parent := parents.get(node, node)) != node:
            parents[node] = node = parents.get(parent, parent)
        return node

    for one, other in links:
        parents[root(one)] = root(other)
    firsts: dict[Hashable, T] = {}
    return {item: firsts.setdefault(root(item), item) for item in items}
