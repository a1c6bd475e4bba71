"""Which tokens' keys and values are in memory, and in which slot. Sequences share every common prefix."""

from collections import OrderedDict
from collections.abc import Iterable

_ROOT = -1


class Prefixes:
    """A trie over tokens with one slot for each node. It holds no tensors."""

    def __init__(self, capacity: int) -> None:
        self._free = list(range(capacity))[::-1]
        self._slots: dict[tuple[int, int], int] = {}
        # Oldest first. A slot is always older than its parent, so eviction takes leaves and orphans nothing.
        self._by_age: OrderedDict[int, tuple[int, int]] = OrderedDict()

    def child(self, path: list[int], token: int) -> int | None:
        """The slot of `token` after the slots in `path`, if it is held."""
        return self._slots.get((path[-1] if path else _ROOT, token))

    def add(self, path: list[int], token: int) -> int:
        """Give `token` a slot. The caller has made room, and calls `touch` on the path before making room again."""
        key = (path[-1] if path else _ROOT, token)
        slot = self._slots[key] = self._free.pop()
        self._by_age[slot] = key
        return slot

    def touch(self, path: list[int]) -> None:
        for slot in reversed(path):
            self._by_age.move_to_end(slot)

    def make_room(self, count: int, in_use: Iterable[list[int]]) -> int:
        """Free up to `count` slots, sparing the paths in use. Returns how many are free."""
        if len(self._free) < count:
            spared: set[int] = set()
            for path in in_use:
                self.touch(path)
                spared.update(path)
            while len(self._free) < count and len(self._by_age) > len(spared):
                slot, key = self._by_age.popitem(last=False)
                del self._slots[key]
                self._free.append(slot)
        return len(self._free)
