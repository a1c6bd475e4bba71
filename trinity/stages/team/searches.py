"""Ways to find a head: separable CMA-ES, and its three baselines. Those that play get the same cases and episodes."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from trinity.core.data import seed_for
from trinity.harness.teams.coordinator import PARTS, Array, CoordinatorHead, Move, MoveOptions, best_move
from trinity.stages.team.paths import MovePolicy, Paths, Walk
from trinity.stages.team.pool import TaskCase
from trinity.stages.team.space import Space, Vector
from trinity.stages.team.training_data import Reward, TeamTrainingData

_SIGMA = 1.0
_IMITATION_STEPS, _IMITATION_RATE, _IMITATION_DECAY = 2000, 2.0, 1e-3
_REINFORCE_RATE = 0.3


@dataclass(frozen=True)
class HeadSearch:
    training: TeamTrainingData
    paths: Paths
    space: Space
    reward: Reward

    async def evolve(self) -> CoordinatorHead:
        from cmaes import SepCMA

        project = self.training.player.context.project
        size = project.coordinator.population
        search = SepCMA(self.space.start(), _SIGMA, seed=seed_for(project.seed, "evolve"), population_size=size)
        for cases in self._generations():
            vectors = [search.ask() for _ in range(size)]
            search.tell([*zip(vectors, -await self._fitness(vectors, cases), strict=True)])
        return self.space.head(search.mean)

    async def search_at_random(self) -> CoordinatorHead:
        """Draw random heads, then compare each generation's best on all training cases, in addition to the budget."""
        rng, start, finalists = self._rng("random"), self.space.start(), []
        for cases in self._generations():
            size = self.training.player.context.project.coordinator.population
            vectors = [start + _SIGMA * rng.standard_normal(len(start)) for _ in range(size)]
            finalists.append(vectors[int(np.argmax(await self._fitness(vectors, cases)))])
        return self.space.head(finalists[int(np.argmax(await self._fitness(finalists, self.training.cases)))])

    async def imitate(self) -> CoordinatorHead:
        """Softmax regression from each case's first state to the members that did best on it in the profile."""
        start, members = self.space.start(), self.space.members
        walks = await self.paths.walk(
            [(greedy(self.space.head(start)), task_case) for task_case in self.training.cases]
        )
        rewards = np.array([[*map(self.reward, self.training.profile.outcomes[name])] for name in members]).T
        informative = [place for place, walk in enumerate(walks) if walk.steps and np.ptp(rewards[place]) > 0]
        features = np.array([self._features(walks[place], 0) for place in informative]).reshape(-1, self.space.shape[1])
        best = rewards[informative] == rewards[informative].max(axis=1, keepdims=True)
        labels, weights = best / best.sum(axis=1, keepdims=True), self.space.weights(start)[: len(members)]
        for _ in range(_IMITATION_STEPS if informative else 0):
            error = labels - _softmax(features @ weights.T)
            weights += _IMITATION_RATE * (error.T @ features / len(features) - _IMITATION_DECAY * weights)
        return self.space.head(start)

    async def reinforce(self) -> CoordinatorHead:
        """Train by REINFORCE with Adam, with each case's mean reward as the baseline."""
        vector, rng = self.space.start(), self._rng("reinforce")
        weights, size = self.space.weights(vector), self.training.player.context.project.coordinator.population
        mean, square = np.zeros_like(weights), np.zeros_like(weights)
        for step, cases in enumerate(self._generations(), 1):
            head, seeds = self.space.head(vector), rng.integers(2**62, size=(size, len(cases))).tolist()
            wanted = [
                (partial(_sampled, head, seed), task_case)
                for row in seeds
                for seed, task_case in zip(row, cases, strict=True)
            ]
            rewards = self._rewards(walks := await self.paths.walk(wanted), size)
            advantages = np.nan_to_num(rewards - rewards.mean(axis=0)).ravel()
            gradient = sum(
                (
                    advantage * self._gradient(head, walk)
                    for advantage, walk in zip(advantages, walks, strict=True)
                    if advantage
                ),
                np.zeros_like(weights),
            )
            mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
            weights += _REINFORCE_RATE * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
        return self.space.head(vector)

    def _generations(self) -> Iterator[list[TaskCase]]:
        """Yield each generation's cases. All its heads play the same ones, so the draw does not affect their ranks."""
        context, cases = self.training.player.context, self.training.cases
        settings, stream = context.project.coordinator, itertools.cycle(cases)
        for _ in range(settings.generations):
            yield [*itertools.islice(stream, min(settings.episodes, len(cases)))]
            context.progress.advance()

    async def _fitness(self, vectors: Sequence[Vector], cases: Sequence[TaskCase]) -> Vector:
        """Return each vector's mean reward. A case with a technical failure is left out for all."""
        policies = [greedy(self.space.head(vector)) for vector in vectors]
        rewards = self._rewards(await self.paths.walk([*itertools.product(policies, cases)]), len(vectors))
        fitness: Vector = rewards[:, ~np.isnan(rewards).any(axis=0)].sum(axis=1) / len(cases)
        return fitness

    def _rewards(self, walks: Sequence[Walk], rows: int) -> Vector:
        return np.array([self.reward(walk.end.outcome) for walk in walks if walk.end.outcome]).reshape(rows, -1)

    def _gradient(self, head: CoordinatorHead, walk: Walk) -> Vector:
        """Return the gradient of the log-probability of the walk's moves, with respect to the weights."""
        gradient, members = np.zeros(self.space.shape), [*self.space.members]
        for place, (fork, move) in enumerate(walk.steps):
            assert fork.state is not None
            scores, features = head.scores(fork.state), self._features(walk, place)
            groups = [
                ([len(members) + PARTS.index(part) for part in fork.options], len(members) + PARTS.index(move.part))
            ]
            if move.member is not None:
                groups.append(([*map(members.index, fork.options[move.part])], members.index(move.member)))
            for rows, chosen in groups:
                gradient[rows] += np.outer((np.array(rows) == chosen) - _softmax(scores[rows]), features)
        return gradient

    def _features(self, walk: Walk, place: int) -> Array:
        state = walk.steps[place][0].state
        assert state is not None
        features: Array = self.space.basis @ state[0]
        return features

    def _rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng(seed_for(self.training.player.context.project.seed, purpose))


def greedy(head: CoordinatorHead) -> MovePolicy:
    return lambda state, options, _: head.move(state, options)


def _sampled(head: CoordinatorHead, seed: int, state: Array, options: MoveOptions, moves: int) -> Move:
    """Sample a move from the softmax of the scores, by taking the largest after adding Gumbel noise."""
    scores = head.scores(state)
    noise = np.random.default_rng([seed, moves]).gumbel(size=len(scores)).astype(np.float32)
    return best_move(head.members, scores + noise, options)


def _softmax(scores: Array | Vector) -> Vector:
    raised = np.exp(scores - scores.max(axis=-1, keepdims=True), dtype=np.float64)
    shares: Vector = raised / raised.sum(axis=-1, keepdims=True)
    return shares
