"""The search space: parameter vectors, and the coordinator head that each one stands for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from trinity.harness.teams.coordinator import PARTS, Array, CoordinatorHead

Vector = NDArray[np.float64]

#: The Worker's head start, in standard deviations of the first generation. Every other part costs further calls.
_WORKER_LEAD = 4.0
_OFFSET_SCALE = 0.03


@dataclass(frozen=True)
class Space:
    """Maps a vector to a head: a few weights per score, times `basis`. The head stays linear, with no bias."""

    members: Sequence[str]
    #: Its first row gives about 1 for any state. The others give the ways in which states differ, at equal spread.
    basis: Array
    directions: Array

    @classmethod
    def over(cls, members: Sequence[str], states: Array, count: int, directions: Array) -> Self:
        """Build the space on `count` principal directions of the hidden states, or on every coordinate if it is 0."""
        mean = states.mean(axis=0)
        constant = mean / (mean @ mean)
        centred = states - np.outer(states @ constant, mean)
        if count:
            _, spread, axes = np.linalg.svd(centred, full_matrices=False)
            axes = axes[:count][spread[:count] > 1e-4 * np.linalg.norm(mean)]
        else:
            axes = np.eye(len(mean), dtype=np.float32)
        scale = (centred @ axes.T).std(axis=0) * np.sqrt(len(axes)) + 1e-9
        rows = (axes - np.outer(axes @ mean, constant)) / scale[:, None]
        return cls(members, np.vstack([constant, rows]).astype(np.float32), directions)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.members) + len(PARTS), len(self.basis)

    def start(self) -> Vector:
        """Return the starting vector, which favours the Worker's part and no member."""
        weights = np.zeros(self.shape)
        weights[len(self.members) + PARTS.index("worker"), 0] = _WORKER_LEAD
        return np.concatenate([weights.ravel(), np.zeros(self.directions.shape[1])])

    def weights(self, vector: Vector) -> Vector:
        """Return the vector's weights as a matrix. It is a view, so changing it changes the vector."""
        return vector[: self.shape[0] * self.shape[1]].reshape(self.shape)

    def head(self, vector: Vector) -> CoordinatorHead:
        weights, offsets = self.weights(vector), vector[len(vector) - self.directions.shape[1] :] * _OFFSET_SCALE
        return CoordinatorHead(
            self.members, (weights @ self.basis).astype(np.float32), self.directions, offsets.astype(np.float32)
        )
