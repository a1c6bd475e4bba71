"""A tuned world's design: one level on each of a driver's difficulty axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from trinity.core.data import JsonObject, compact
from trinity.core.driver import Axis

Direction = Literal["easier", "harder"]


@dataclass(frozen=True)
class Design:
    axes: Sequence[Axis]
    settings: JsonObject

    def moves(self, direction: Direction) -> list["Design"]:
        """Every design that differs from this one on a single axis, in the given direction, the nearest first."""
        found = []
        for axis in self.axes:
            here = self._place(axis)
            levels = list(axis.levels[:here])[::-1] if direction == "easier" else axis.levels[here + 1 :]
            found += [(distance, self._with(axis, level)) for distance, level in enumerate(levels)]
        return [design for _, design in sorted(found, key=lambda move: move[0])]

    def neighbour(self, axis: Axis) -> "Design":
        here = self._place(axis)
        return self._with(axis, axis.levels[here - 1 if here else 1])

    def change_from(self, other: "Design") -> str:
        changed = {name: level for name, level in self.settings.items() if level != other.settings[name]}
        return ", ".join(f"{name}={compact(level)}" for name, level in changed.items())

    def _place(self, axis: Axis) -> int:
        return axis.levels.index(self.settings[axis.name])

    def _with(self, axis: Axis, level: int | float | str | bool) -> "Design":
        return Design(self.axes, self.settings | {axis.name: level})
