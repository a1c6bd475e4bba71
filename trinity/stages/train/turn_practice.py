"""Practice under `sequential` and `paper`: each turn of a node is given to one task, and to a world for that task."""

import sys
from collections import Counter
from statistics import fmean
from typing import NoReturn

from trinity.config.task import Task
from trinity.core.data import interleave
from trinity.core.errors import TrinityError
from trinity.core.notices import NEW_FOLDER, PROJECT, THIS_RUN, Command
from trinity.ledger.records.episodes import Episode
from trinity.runtime.calls import Unrecorded
from trinity.stages.evidence import failures
from trinity.stages.train.archive import TrainingCandidate
from trinity.stages.train.loop import Practice
from trinity.stages.train.proposers.picker import StarterOption, untried_starters, usable_starters
from trinity.stages.train.state import NodeState, PlayedEpisode
from trinity.stages.train.worlds.creator import SCREENING_EPISODES

_LOGS_READ = 20


class NoWorldToTrainIn(TrinityError):
    """As published, training ends where a world cannot be built."""


def current_practice(node: NodeState, leader: TrainingCandidate, task: Task) -> list[Episode]:
    """How the leader does on the task's explored cases. An ancestor's episode stands if no later change touched it."""
    played = (each for by, each in node.episodes("practice") if by.changes <= leader.changes and each.task == task.id)
    return [*{each.case.id: each for each in played}.values()]


async def _train_in_new_world(node: NodeState, leader: TrainingCandidate, task: Task) -> list[Episode] | None:
    """Build a world for the task, and return the leader's training episodes there. None if none could be built."""
    evidence = sorted(current_practice(node, leader, task), key=lambda each: each.value)
    if (world := await node.build_world(task.id, leader, evidence, sys.maxsize)) is None:
        return None
    cases = world.cases[SCREENING_EPISODES:][: node.project.training.episodes]
    return await node.play([(leader, spec) for spec in cases], phase="training")


class SequentialPractice(Practice):
    """The turn goes to a task that still has losses. Its world serves for as long as the leader stays the same."""

    def __init__(self, node: NodeState) -> None:
        super().__init__(node)
        self._turns = Counter[str]()
        self._iteration = 0
        self._task: Task | None = None
        #: The training episodes in each world, by its task and the leader that it was built for.
        self._in_world: dict[tuple[str, TrainingCandidate], list[Episode]] = {}

    async def play(self, leader: TrainingCandidate, *, stuck: bool) -> None:
        settings = self.node.project.training
        if is_new_turn := self._iteration != self.node.training.iteration:
            self._iteration, self._task = self.node.training.iteration, await self._weakest_task(leader)
        if (task := self._task) is None:
            return
        self._turns[task.id] += is_new_turn
        # A starter seldom needs a world, so it gets one chance before any world is paid for.
        is_first_attempt = is_new_turn and self._turns[task.id] == 1
        if is_first_attempt and not settings.worlds_first and await self._starters(leader, task):
            return
        if settings.world_attempts and (task.id, leader) not in self._in_world:
            self._in_world[task.id, leader] = await _train_in_new_world(self.node, leader, task) or []

    def to_show(self, leader: TrainingCandidate, *, stuck: bool) -> list[Episode]:
        """The task's losses. An author that writes code also sees the other tasks', which its module may serve."""
        if (task := self._task) is None:
            return []
        in_world, real = failures(self._in_world.get((task.id, leader), [])), self._losses(leader, task)
        if not self.node.project.author_codes:
            return in_world + real
        return interleave(in_world, real, *(self._losses(leader, each) for each in self.node.tasks if each != task))

    async def _weakest_task(self, leader: TrainingCandidate) -> Task | None:
        """Of the tasks whose losses a module might fix, take the one with the fewest turns, then the most to gain."""
        gains = {}
        for task in self.node.tasks:
            if not (lost := self._losses(leader, task)):
                continue
            if self.node.project.author_codes:
                gains[task.id] = float(len(lost))
            elif options := await self._starters(leader, task):
                # A starter is worth the share of lost steps at which it speaks, over the calls that an episode takes.
                gains[task.id] = len(lost) * options[0].reach / fmean(max(each.calls, 1) for each in lost)
        weakest = min(gains, key=lambda task: (self._turns[task], -gains[task], task), default=None)
        return None if weakest is None else self.node.project.task(weakest)

    def _losses(self, leader: TrainingCandidate, task: Task) -> list[Episode]:
        """The lost practice episodes and, while the leader is the bare agent, the lost logged ones."""
        logs = self.node.training.exploration.logs_of(task.id)[:_LOGS_READ] if leader.harness.is_bare else []
        return failures(interleave(current_practice(self.node, leader, task), logs))

    async def _starters(self, leader: TrainingCandidate, task: Task) -> list[StarterOption]:
        node, offered = self.node, usable_starters(self.node.project, one_module=True)
        dry_run = node.screen([]).dry_run
        return await untried_starters(offered, dry_run, leader.harness, self._losses(leader, task), node.own_candidates)


class PublishedPractice(Practice):
    """The tasks take turns in order. Every turn has a new world, and the proposer reads nothing else."""

    def __init__(self, node: NodeState) -> None:
        super().__init__(node)
        self._iteration = 0
        self._training: list[PlayedEpisode] = []

    async def play(self, leader: TrainingCandidate, *, stuck: bool) -> None:
        node = self.node
        if self._iteration == node.training.iteration:
            return
        self._iteration = node.training.iteration
        task = node.tasks[(self._iteration - 1) % len(node.tasks)]
        if (episodes := await _train_in_new_world(node, leader, task)) is None:
            self._end_training(task)
        self._training = [(leader, each) for each in sorted(episodes, key=lambda each: each.value) if each.steps]

    def to_show(self, leader: TrainingCandidate, *, stuck: bool) -> list[Episode]:
        return [each for _, each in self._training]

    def readable(self) -> list[PlayedEpisode]:
        return self._training

    def _end_training(self, task: Task) -> NoReturn:
        training = self.node.training
        with training.period.step() as address:
            # Under --finish calls are closed, and this step then ends training as one that needed a call would.
            if training.context.calls.is_closed:
                raise Unrecorded(address)
        accounts = training.builder.accounts
        problem = (
            accounts[-1].problem if accounts and not task.has_own_agent else "the user's own agent cannot play in one"
        )
        raise NoWorldToTrainIn(
            f'No world could be built for {task.id} at {self.node.id}: {problem}.\nWith protocol = "paper" training '
            "ends there. Test what was kept so far with ",
            Command("run", finish=True),
            ", or train with another protocol: ",
            Command("train", PROJECT, source=THIS_RUN, out=NEW_FOLDER),
            ".",
        )
