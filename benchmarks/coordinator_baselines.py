"""Trains a coordinator's head in other ways than evolution, and tests each beside the evolved one.

    python -m benchmarks.coordinator_baselines PROJECT RUN [BASELINE ...]
    trinity metrics RUN

Without names, it takes those in the project's `coordinator.baselines`, or else all of them. Random search and REINFORCE
get the same cases and as many episodes as evolution does.
"""

import asyncio
import contextlib
import dataclasses
import sys
import zlib
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.printed import Printed
from trinity.config.loading import load_project
from trinity.core.data import seed_for
from trinity.harness.teams.coordinator import PARTS, best_move
from trinity.runtime.host import open_host
from trinity.stages.pipeline.run import open_run, run_pending
from trinity.stages.pipeline.stages import STAGES
from trinity.stages.team.train_coordinator import SIGMA, HeadSearch
from trinity.stages.team.training import Reward, TeamTraining

_IMITATION_STEPS, _IMITATION_RATE, _IMITATION_DECAY = 2000, 2.0, 1e-3
_REINFORCE_RATE = 0.3


async def evolve_unpriced(search):
    return await dataclasses.replace(search, reward=Reward()).evolve()


async def search_at_random(search):
    """Draw random heads, then compare each generation's best on all training cases, in addition to the budget."""
    project, start, finalists = search.training.context.project, search.space.start(), []
    rng = np.random.default_rng(seed_for(project.seed, "random"))
    for cases in search.generations():
        vectors = [start + SIGMA * rng.standard_normal(len(start)) for _ in range(project.coordinator.population)]
        finalists.append(vectors[np.argmax(await search.fitness(vectors, cases))])
    return search.space.head(finalists[np.argmax(await search.fitness(finalists, search.training.cases))])


async def imitate(search):
    """Softmax regression from each case's first state to the members that did best on it in the profile."""
    space, start = search.space, search.space.start()
    walks = await search.tree.walk([(space.head(start).move, case) for case in search.training.cases])
    rewards = np.array([[*map(search.reward, search.training.profile.outcomes[name])] for name in space.members]).T
    informative = [index for index, walk in enumerate(walks) if walk.steps and np.ptp(rewards[index]) > 0]
    features = np.array([space.basis @ walks[index].steps[0][0].state[0] for index in informative])
    best = rewards[informative] == rewards[informative].max(axis=1, keepdims=True)
    labels, weights = best / best.sum(axis=1, keepdims=True), space.weights(start)[: len(space.members)]
    for _ in range(_IMITATION_STEPS if informative else 0):
        error = labels - _softmax(features @ weights.T)
        weights += _IMITATION_RATE * (error.T @ features / len(features) - _IMITATION_DECAY * weights)
    return space.head(start)


async def reinforce(search):
    """REINFORCE with Adam, with each case's mean reward as the baseline."""
    project, vector = search.training.context.project, search.space.start()
    rng, size = np.random.default_rng(seed_for(project.seed, "reinforce")), project.coordinator.population
    weights = search.space.weights(vector)
    mean, square = np.zeros_like(weights), np.zeros_like(weights)
    for step, cases in enumerate(search.generations(), 1):
        head, seeds = search.space.head(vector), rng.integers(2**62, size=size * len(cases)).tolist()
        policies = [partial(_sample_move, head, seed) for seed in seeds]
        walks = await search.tree.walk([*zip(policies, cases * size, strict=True)])
        rewards = np.array([search.reward(walk.end.outcome) for walk in walks]).reshape(size, -1)
        gradient = np.zeros_like(weights)
        for advantage, walk in zip(np.nan_to_num(rewards - rewards.mean(axis=0)).ravel(), walks, strict=True):
            if advantage:
                gradient += advantage * _log_probability_gradient(search.space, head, walk)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        weights += _REINFORCE_RATE * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
    return search.space.head(vector)


def _sample_move(head, seed, state, options):
    """Sample from the softmax of the scores by adding Gumbel noise. The same seed and state give the same move."""
    scores = head.scores(state)
    noise = np.random.default_rng([seed, zlib.crc32(state.tobytes())]).gumbel(size=len(scores))
    return best_move(head.members, scores + noise, options)


def _log_probability_gradient(space, head, walk):
    """Return the gradient of the log-probability of the walk's moves, with respect to the weights."""
    gradient, members = np.zeros(space.shape), [*space.members]
    for node, move in walk.steps:
        scores, features = head.scores(node.state), space.basis @ node.state[0]
        choices = [([len(members) + PARTS.index(part) for part in node.options], len(members) + PARTS.index(move.part))]
        if move.member is not None:
            choices.append(([*map(members.index, node.options[move.part])], members.index(move.member)))
        for rows, chosen in choices:
            gradient[rows] += np.outer((np.array(rows) == chosen) - _softmax(scores[rows]), features)
    return gradient


def _softmax(scores):
    raised = np.exp(scores - scores.max(axis=-1, keepdims=True), dtype=np.float64)
    return raised / raised.sum(axis=-1, keepdims=True)


#: By the name that selects it: each baseline's name in the report, and how it is trained.
BASELINES = {
    "unpriced": ("coordinator without the price term", evolve_unpriced),
    "random-search": ("random search", search_at_random),
    "imitation": ("imitation", imitate),
    "reinforce": ("REINFORCE", reinforce),
}


@contextlib.contextmanager
def with_baselines(names=None):
    """Make the coordinator's stage train and test these baselines too. None takes the project's."""

    async def stage(context, handoff, profile):
        settings = context.project.coordinator
        wanted = dict.fromkeys(settings.baselines if names is None else names)
        context.progress.begin("coordinator", settings.generations * (1 + len(wanted.keys() - {"imitation"})))
        search = await HeadSearch.prepare(TeamTraining(context, handoff, profile))
        methods = [("coordinator", HeadSearch.evolve), *(BASELINES[name] for name in wanted)]
        return await search.take_test({name: await train(search) for name, train in methods})

    with mock.patch.dict(STAGES, coordinator=dataclasses.replace(STAGES["coordinator"], run=stage)):
        yield


async def main(project_folder: Path, out: Path, names: list[str]) -> None:
    project, folder = load_project(project_folder)
    with with_baselines(names or project.coordinator.baselines or BASELINES):
        async with (
            open_host(project, folder, Printed("baselines")) as host,
            open_run(host, ("discover", "profile", "coordinator"), out) as pending,
        ):
            await run_pending(host, pending)


if __name__ == "__main__":
    if len(sys.argv) < 3 or not {*sys.argv[3:]} <= BASELINES.keys():
        sys.exit(f"{__doc__}\nThe baselines are: {', '.join(BASELINES)}.")
    asyncio.run(main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
