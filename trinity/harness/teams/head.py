"""The coordinator's head: a linear map, without bias, from a hidden state to a score for each member and each part."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from trinity.harness.teams.coordinator import Move, MoveOptions
from trinity.harness.teams.crew import TeamRole

Array = NDArray[np.float32]
PARTS: tuple[TeamRole, ...] = ("thinker", "worker", "verifier")


@dataclass(frozen=True)
class CoordinatorHead:
    members: Sequence[str]
    #: A row for each member, then one for each of PARTS.
    weights: Array
    #: The reader's first singular directions, before and after its final norm, and how much each value is raised.
    directions: Array
    offsets: Array

    def scores(self, state: Array) -> Array:
        """Score each member and part. With offsets, this omits the norm's factor, which changes no choice."""
        hidden, added = state
        if len(self.offsets):
            hidden = hidden + (self.offsets * (self.directions[0] @ added)) @ self.directions[1]
        scores: Array = self.weights @ hidden
        return scores

    def move(self, state: Array, options: MoveOptions) -> Move:
        return best_move(self.members, self.scores(state), options)

    def save(self) -> bytes:
        arrays = {"weights": self.weights, "directions": self.directions, "offsets": self.offsets}
        return safetensors.numpy.save({name: np.ascontiguousarray(each, np.float32) for name, each in arrays.items()})

    @classmethod
    def load(cls, members: Sequence[str], data: bytes) -> Self:
        return cls(members, **safetensors.numpy.load(data))


def best_move(members: Sequence[str], scores: Array, options: MoveOptions) -> Move:
    score = scores.tolist()
    part = max(options, key=lambda each: score[len(members) + PARTS.index(each)])
    return Move(part=part, member=max(options[part], key=lambda each: score[members.index(each)], default=None))
