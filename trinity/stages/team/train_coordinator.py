"""Trains the coordinator: separable CMA-ES searches for the head whose moves earn the highest reward."""

import asyncio
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from trinity.config.team import SavedCoordinator, SavedTeam
from trinity.core.concurrency import together
from trinity.core.data import Record, compact, digest, seed_for, sha256
from trinity.core.errors import BadInput
from trinity.core.model import Reply
from trinity.core.notices import Command
from trinity.harness.teams.coordinator import PARTS, Array, CoordinatorHead, Move, MoveOptions, coordinate
from trinity.harness.teams.crew import Crew, Leader
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.results import Profile, TeamOutcome, TeamResults
from trinity.runtime.context import Context
from trinity.stages.team.episodes import TaskCase
from trinity.stages.team.training import Lineup, Reward, TeamTraining

Vector = NDArray[np.float64]
#: Chooses a move from the reader's hidden state and the legal moves. Equal arguments must give equal moves.
MovePolicy = Callable[[Array, MoveOptions], Move]

#: The standard deviation of the first generation.
SIGMA = 1.0
#: The search starts out preferring the Worker's part by this many standard deviations, as the others cost extra calls.
_WORKER_HEAD_START = 4.0
_OFFSET_SCALE = 0.03


async def train_coordinator(context: Context, handoff: Handoff, profile: Profile) -> TeamResults:
    settings = context.project.coordinator
    if settings.baselines:
        await context.warn(
            context.address,
            "coordinator.baselines is ignored. To train those baselines, run "
            "`python -m benchmarks.coordinator_baselines` in a clone of Trinity's repository.",
        )
    context.progress.begin("coordinator", settings.generations)
    search = await HeadSearch.prepare(TeamTraining(context, handoff, profile))
    return await search.take_test({"coordinator": await context.tracker.task("train coordinator", search.evolve)})


@dataclass(frozen=True)
class HeadSearch:
    training: TeamTraining
    tree: "MoveTree"
    space: "HeadSpace"
    reward: Reward

    @classmethod
    async def prepare(cls, training: TeamTraining) -> Self:
        """Build the search space from the states of the strongest member's episodes, which the profile paid for."""
        settings, states = training.context.project.coordinator, RecordedStates(training.context)

        def strongest_member(_: Array, options: MoveOptions) -> Move:
            return Move(part="worker", member=next(iter(options["worker"]), None))

        tree = MoveTree(training, states)
        walks = await tree.walk([(strongest_member, case) for case in training.cases])
        hidden = np.array([node.state[0] for walk in walks for node, _ in walk.steps if node.state is not None])
        no_directions = np.zeros((2, 0, hidden.shape[1]), np.float32)
        directions = states[await states.read(None, settings.offsets)] if settings.offsets else no_directions
        space = HeadSpace(training.roster.names, _basis_of(hidden, settings.directions), directions)
        return cls(training, tree, space, training.reward)

    async def evolve(self) -> CoordinatorHead:
        from cmaes import SepCMA

        project = self.training.context.project
        size = project.coordinator.population
        search = SepCMA(self.space.start(), SIGMA, seed=seed_for(project.seed, "evolve"), population_size=size)
        for cases in self.generations():
            vectors = [search.ask() for _ in range(size)]
            search.tell([*zip(vectors, -await self.fitness(vectors, cases), strict=True)])
        return self.space.head(search.mean)

    def generations(self) -> Iterator[list[TaskCase]]:
        """Yield each generation's cases. All its heads play the same ones, so the draw does not affect their ranks."""
        context, cases = self.training.context, self.training.cases
        settings, stream = context.project.coordinator, itertools.cycle(cases)
        for _ in range(settings.generations):
            yield [*itertools.islice(stream, min(settings.episodes, len(cases)))]
            context.progress.advance()

    async def fitness(self, vectors: Sequence[Vector], cases: Sequence[TaskCase]) -> Vector:
        """Return each vector's mean reward. A case with a technical failure is left out for all of them."""
        policies = [self.space.head(vector).move for vector in vectors]
        walks = await self.tree.walk([*itertools.product(policies, cases)])
        rewards = np.array([self.reward(walk.end.outcome) for walk in walks if walk.end.outcome])
        rewards = rewards.reshape(len(vectors), len(cases))
        fitness: Vector = rewards[:, ~np.isnan(rewards).any(axis=0)].sum(axis=1) / len(cases)
        return fitness

    async def take_test(self, heads: Mapping[str, CoordinatorHead]) -> TeamResults:
        """Test each head under its name. The first becomes the team's."""
        roster, settings = self.training.roster, self.training.context.project.coordinator
        weights, leader = (
            next(iter(heads.values())).save(),
            SavedCoordinator(reader=settings.reader, turns=settings.turns),
        )
        arms = {name: Lineup(roster, self.tree.leader(head.move)) for name, head in heads.items()}
        return await self.training.take_test(
            SavedTeam(roster=roster, leader=leader, weights=sha256(weights)), weights, arms
        )


@dataclass(frozen=True)
class HeadSpace:
    """Maps a search vector to a head. It holds a few weights for each score, which are multiplied by `basis`."""

    members: Sequence[str]
    basis: Array
    #: The reader's singular directions. The vector ends with one offset for each.
    directions: Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.members) + len(PARTS), len(self.basis)

    def start(self) -> Vector:
        """Return the starting vector, which favours the Worker's part and no member."""
        weights = np.zeros(self.shape)
        weights[len(self.members) + PARTS.index("worker"), 0] = _WORKER_HEAD_START
        return np.concatenate([weights.ravel(), np.zeros(self.directions.shape[1])])

    def weights(self, vector: Vector) -> Vector:
        """Return the vector's weights as a matrix. It is a view, so changing it changes the vector."""
        return vector[: self.shape[0] * self.shape[1]].reshape(self.shape)

    def head(self, vector: Vector) -> CoordinatorHead:
        weights, offsets = self.weights(vector), vector[len(vector) - self.directions.shape[1] :] * _OFFSET_SCALE
        return CoordinatorHead(
            self.members, (weights @ self.basis).astype(np.float32), self.directions, offsets.astype(np.float32)
        )


def _basis_of(states: Array, count: int) -> Array:
    """Return a row that gives about 1 for any state, and then the states' `count` principal directions.

    The first row takes the place of a bias, which the head does not have. The others are scaled to equal spread. With
    a `count` of 0, every coordinate is a direction.
    """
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
    return np.vstack([constant, rows]).astype(np.float32)


class _StoredState(Record):
    artifact: str
    shape: tuple[int, ...]


class RecordedStates:
    """The reader's hidden states, by name. Each is computed once and recorded, as batching changes its last bits."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._loaded: dict[str, Array] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def read(self, transcript: str | None, rows: int | None = None) -> str:
        """Compute a transcript's state and return its name. For None, take the first `rows` singular directions."""
        context, name = self._context, digest(transcript)[:24]

        async def compute() -> _StoredState:
            state = (await context.readers.read(context.project.coordinator.reader, transcript))[:, :rows]
            artifact = context.journal.artifacts.put(state.astype("<f4").tobytes())
            return _StoredState(artifact=artifact, shape=state.shape)

        async with self._locks.setdefault(name, asyncio.Lock()):
            if name not in self._loaded:
                await context.journal.once("state", context.address.at(state=name), _StoredState, compute)
        return name

    def __getitem__(self, name: str) -> Array:
        if name not in self._loaded:
            stored = self._context.journal.find("state", self._context.address.at(state=name))
            data = self._context.journal.artifacts.get(stored["artifact"])
            self._loaded[name] = np.frombuffer(data, "<f4").reshape(stored["shape"])
        return self._loaded[name]


class _RecordedMove(Record):
    state: str
    options: MoveOptions
    move: Move


@dataclass
class MoveNode:
    """A point in an episode. A choice has a `state`, an end has an `outcome`, and an unexplored point has neither."""

    name: str
    state: Array | None = None
    options: MoveOptions = field(default_factory=dict)
    children: dict[Move, "MoveNode"] = field(default_factory=dict)
    outcome: TeamOutcome | None = None

    def after(self, move: Move) -> "MoveNode":
        if move not in self.children:
            self.children[move] = MoveNode(digest([self.name, move.as_json()])[:16])
        return self.children[move]


class Walk(NamedTuple):
    """The moves that a policy makes on one case, and where they lead."""

    steps: list[tuple[MoveNode, Move]]
    end: MoveNode


class MoveTree:
    """All moves that have been played on each case. A policy that only repeats them is scored without playing."""

    def __init__(self, training: TeamTraining, states: RecordedStates) -> None:
        self._training, self._states = training, states
        self._roots = {(task.id, case.id): MoveNode("start") for task, case in training.cases}

    async def walk(self, wanted: Sequence[tuple[MovePolicy, TaskCase]]) -> list[Walk]:
        """Follow each policy to the end of its case. An unexplored point is played once, by the first to reach it."""
        walks = [self._follow(*each) for each in wanted]
        while unfinished := [index for index, walk in enumerate(walks) if walk.end.outcome is None]:
            firsts = {id(walks[index].end): index for index in reversed(unfinished)}.values()
            await together(self._explore(*wanted[index], walks[index].end) for index in firsts)
            for index in unfinished:
                walks[index] = self._follow(*wanted[index])
        return walks

    def leader(self, policy: MovePolicy) -> Leader:
        """Return a coordinator that plays `policy`, and lists its moves in the crew's trace."""

        async def lead(crew: Crew) -> Reply:
            choices = crew.trace["choices"] = []

            async def decide(transcript: str, options: MoveOptions, _turn: int) -> Move:
                state = await self._states.read(transcript)
                move = policy(self._states[state], options)
                choices.append(_RecordedMove(state=state, options=options, move=move).as_json())
                return move

            return await coordinate(self._training.context.project.coordinator.turns, decide, crew)

        return lead

    def _follow(self, policy: MovePolicy, task_case: TaskCase) -> Walk:
        task, case = task_case
        node, steps = self._roots[task.id, case.id], list[tuple[MoveNode, Move]]()
        while node.state is not None and node.outcome is None:
            steps.append((node, move := policy(node.state, node.options)))
            node = node.after(move)
        return Walk(steps, node)

    async def _explore(self, policy: MovePolicy, task_case: TaskCase, end: MoveNode) -> None:
        """Play an episode that passes through the unexplored point `end`, and add its moves to the tree."""
        played = await self._training.episodes.play(end.name, self._training.roster, self.leader(policy), task_case)
        if played.outcome.won is None:
            end.outcome = played.outcome
            return
        task, case = task_case
        node = self._roots[task.id, case.id]
        for choices in (answer.trace["choices"] for answer in played.answers):
            for choice in map(_RecordedMove.model_validate, choices if isinstance(choices, list) else ()):
                node.state, node.options = self._states[choice.state], choice.options
                node = node.after(choice.move)
        node.outcome = played.outcome
        if end.state is None and end.outcome is None:
            problem = f"tasks[{task.id}]: the instance {compact(case.instance)[:100]} did not play the same way twice. "
            raise BadInput(problem, Command("check"), " says more.")
