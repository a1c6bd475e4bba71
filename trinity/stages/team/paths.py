"""A tree of the moves that coordinators have played on each case, so that a known path is scored without playing."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import numpy as np

from trinity.core.concurrency import together
from trinity.core.data import Record, compact, digest
from trinity.core.errors import BadInput
from trinity.core.model import Reply
from trinity.core.notices import Command
from trinity.harness.teams.coordinator import Array, Move, MoveOptions, coordinate
from trinity.harness.teams.crew import Crew
from trinity.ledger.records.episodes import Pool
from trinity.ledger.records.results import Outcome
from trinity.runtime.context import Context
from trinity.stages.team.episodes import Played
from trinity.stages.team.pool import TaskCase
from trinity.stages.team.training_data import TeamTrainingData

#: Takes a state, the options, and how many moves the episode has had. It must give the same move each time.
MovePolicy = Callable[[Array, MoveOptions, int], Move]


class _Stored(Record):
    artifact: str
    shape: tuple[int, ...]


class _RecordedMove(Record):
    state: str
    options: MoveOptions
    move: Move


class RecordedStates:
    """The reader's hidden states. Each is computed once and recorded, as another batch changes its last bits."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._known: dict[str, Array] = {}
        self._reading: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def read(self, transcript: str | None, rows: int | None = None) -> str:
        """Compute a transcript's state and return its name. For None, take the first `rows` singular directions."""
        context, name = self._context, digest(transcript)[:24]

        async def compute() -> _Stored:
            found = (await context.readers.read(context.project.coordinator.reader, transcript))[:, :rows]
            return _Stored(artifact=context.journal.artifacts.put(found.astype("<f4").tobytes()), shape=found.shape)

        async with self._reading.setdefault(name, asyncio.Lock()):
            if name not in self._known:
                await context.journal.once("state", context.address.at(state=name), _Stored, compute)
        return name

    def __getitem__(self, name: str) -> Array:
        if name not in self._known:
            stored = self._context.journal.find("state", self._context.address.at(state=name))
            data = self._context.journal.artifacts.get(stored["artifact"])
            self._known[name] = np.frombuffer(data, "<f4").reshape(stored["shape"])
        return self._known[name]


@dataclass
class Fork:
    """A point in an episode: a choice to make, an end, or neither while it is unexplored."""

    name: str
    state: Array | None = None
    options: MoveOptions = field(default_factory=dict)
    after: dict[Move, "Fork"] = field(default_factory=dict)
    outcome: Outcome | None = None

    def next(self, move: Move) -> "Fork":
        if move not in self.after:
            self.after[move] = Fork(digest([self.name, move.as_json()])[:16])
        return self.after[move]


@dataclass(frozen=True)
class Walk:
    steps: list[tuple[Fork, Move]]
    end: Fork


class Paths:
    def __init__(self, training: TeamTrainingData, states: RecordedStates) -> None:
        self._training, self._states = training, states
        self._roots: dict[tuple[str, str], Fork] = {}

    async def walk(self, wanted: Sequence[tuple[MovePolicy, TaskCase]]) -> list[Walk]:
        """Follow each policy to the end of its case. An unexplored point is played once, by the first to reach it."""
        walks = [self._follow(*each) for each in wanted]
        while open_ends := [place for place, walk in enumerate(walks) if walk.end.outcome is None]:
            firsts = {id(walks[place].end): place for place in reversed(open_ends)}.values()
            await together(self._explore(*wanted[place], walks[place].end) for place in firsts)
            for place in open_ends:
                walks[place] = self._follow(*wanted[place])
        return walks

    async def play(self, label: str, policy: MovePolicy, task_case: TaskCase, pool: Pool) -> Played:
        player, moves = self._training.player, itertools.count()

        async def lead(crew: Crew) -> Reply:
            choices = crew.trace["choices"] = []

            async def decide(transcript: str, options: MoveOptions, _turn: int) -> Move:
                state = await self._states.read(transcript)
                move = policy(self._states[state], options, next(moves))
                choices.append(_RecordedMove(state=state, options=options, move=move).as_json())
                return move

            return await coordinate(player.context.project.coordinator.turns, decide, crew)

        return await player.play(label, self._training.roster, lead, task_case, pool)

    def _root(self, task_case: TaskCase) -> Fork:
        return self._roots.setdefault((task_case[0].id, task_case[1].id), Fork("start"))

    def _follow(self, policy: MovePolicy, task_case: TaskCase) -> Walk:
        fork, steps = self._root(task_case), list[tuple[Fork, Move]]()
        while fork.state is not None and fork.outcome is None:
            steps.append((fork, move := policy(fork.state, fork.options, len(steps))))
            fork = fork.next(move)
        return Walk(steps, fork)

    async def _explore(self, policy: MovePolicy, task_case: TaskCase, end: Fork) -> None:
        played, fork = await self.play(end.name, policy, task_case, "practice"), self._root(task_case)
        if played.outcome.won is None:
            end.outcome = played.outcome
            return
        for choice in _choices(played):
            fork.state, fork.options = self._states[choice.state], choice.options
            fork = fork.next(choice.move)
        fork.outcome = played.outcome
        if end.state is None and end.outcome is None:
            task, case = task_case
            raise BadInput(
                f"tasks[{task.id}]: the instance {compact(case.instance)[:100]} did not play the same way twice. ",
                Command("check"),
                " says more.",
            )


def _choices(played: Played) -> list[_RecordedMove]:
    recorded = [answer.trace["choices"] for answer in played.answers]
    return [_RecordedMove.model_validate(each) for choices in recorded if isinstance(choices, list) for each in choices]
