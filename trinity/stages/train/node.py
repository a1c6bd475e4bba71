"""One node of the tree in training: its harness, and the steps that both protocols are made of."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass

from trinity.config.task import Task
from trinity.core.concurrency import together
from trinity.core.turns import mixed
from trinity.harness.module import Harness, Module
from trinity.runtime.context import Context
from trinity.runtime.episode import Episode
from trinity.runtime.journal import Address
from trinity.runtime.player import Match
from trinity.stages.analyse.capabilities import Capability
from trinity.stages.analyse.tree import Node
from trinity.stages.evidence import failures
from trinity.stages.explore.stage import Exploration
from trinity.stages.rehearsal import Rehearsal
from trinity.stages.train.gate import Gate, Verdict
from trinity.stages.train.modules.proposals import Brief, Proposal, Rejection
from trinity.stages.train.modules.shortlist import Option, shortlist
from trinity.stages.train.results import Change
from trinity.stages.train.worlds.attempts import SCREENING_EPISODES, Attempt, NoWorld, Order
from trinity.stages.train.worlds.creator import Creator
from trinity.stages.train.worlds.lore import Lore

_LOGS_READ = 20


@dataclass(frozen=True)
class Shared:
    """What all nodes of one training run use."""

    context: Context
    exploration: Exploration
    gate: Gate
    rehearsal: Rehearsal
    #: The cases of every gate and test pool.
    sealed: Set[str]
    #: The modules of the export that training starts from. Every node is offered them, as if by its parent.
    exported: Sequence[Module]


@dataclass(frozen=True)
class Lesson:
    """A world with its training episodes, or why there is none."""

    creator: Creator
    world: Attempt | None
    episodes: list[Episode]
    problem: str | None = None

    async def learnt(self, kept: bool | None) -> Lore:
        """`kept` is the fate of the change that came of it, or None if none did."""
        fates = {True: "what was learnt there carried over", False: "what was learnt there did not carry over"}
        outcome = "no module came of it" if kept is None else fates[kept]
        return await self.creator.learnt(f"it could not be used: {self.problem}" if self.problem else outcome)


class NodeTrainer(ABC):
    def __init__(self, shared: Shared, node: Node, capability: Capability | None) -> None:
        self._shared, self._context, self._capability = shared, shared.context, capability
        self.node = node
        self._tasks = [shared.context.project.task(task) for task in node.tasks]
        self.harness = Harness()
        self.changes: list[Change] = []
        self.creators: list[Creator] = []
        #: For each task, practice episodes that stand for the current harness.
        self.practice = {task: shared.exploration.of(task) for task in node.tasks}
        self._turns = Counter[str]()
        self._rejections: list[Rejection] = []
        self._iteration = 0

    async def iterate(self, iteration: int, inherited: Harness, lore: Lore) -> Lore:
        """Gives what the Creator has newly learnt."""
        self._iteration = iteration
        address = self._context.address.at(iteration=iteration, node=self.node.id)
        exported = [module for module in self._shared.exported if not inherited.find(module.id)]
        for module in [*inherited.modules, *exported]:
            if all(
                each.behaviour != module.behaviour and each.forked_from != module.id for each in self.harness.modules
            ):
                await self._inherit(address.at(inherit=module.id), Proposal(change="inherit", module=module))
        return await self._learn(address, lore)

    @abstractmethod
    async def _inherit(self, address: Address, proposal: Proposal) -> None: ...

    @abstractmethod
    async def _learn(self, address: Address, lore: Lore) -> Lore: ...

    async def _lesson(self, address: Address, task: Task, lore: Lore) -> Lesson:
        practice = sorted(self.practice[task.id], key=lambda episode: episode.won)
        order = Order(self.node.id, self._capability, task, self.harness, practice)
        creator = Creator(self._context, address, order, lore, self._shared.sealed)
        self.creators.append(creator)
        try:
            world = await creator.build()
        except NoWorld as reason:
            await self._context.journal.record("no-world", address, {"task": task.id, "reason": str(reason)})
            return Lesson(creator, None, [], str(reason))
        self._context.progress.say(f"{task.id}: the world {world.label} passed audits and screening")
        cases = world.cases[SCREENING_EPISODES:][: self._context.project.training.episodes]
        return Lesson(creator, world, await creator.play(address.at(phase="training"), world, cases, self.harness))

    def _evidence(self, task: Task) -> list[Episode]:
        """Practice episodes, and logged ones. Those show the bare agent, so they count until a change is kept."""
        logged = [] if self.harness.modules else self._shared.exploration.logs_of(task.id)[:_LOGS_READ]
        return mixed(self.practice[task.id], logged)

    async def _starters(self, task: Task, episodes: Sequence[Episode]) -> list[Option]:
        if not self._context.project.training.starters:
            return []
        dropped = {change.module for change in self.changes if not change.kept and task.id in change.tasks}
        dropped |= {each.module.id for each in self._rejections if each.task == task.id}
        return await shortlist(self._shared.rehearsal, self.harness, failures(episodes), dropped)

    def _brief(self, task: Task, episodes: list[Episode]) -> Brief:
        tasks = sorted(self._tasks, key=lambda each: each != task)
        return Brief(self.node.id, self._capability, tasks, self.harness, episodes, self._rejections)

    async def _settle(self, address: Address, proposal: Proposal, tasks: Sequence[Task], verdict: Verdict) -> None:
        """Record a verdict, and act on it."""
        change = Change(
            node=self.node.id,
            iteration=self._iteration,
            change=proposal.change,
            module=proposal.module.id,
            tasks=tuple(task.id for task in tasks or self._tasks),
            evidence=proposal.evidence,
            **verdict.model_dump(),
        )
        self.changes.append(change)
        await self._context.journal.record("gate", address, change.as_json())
        fate = "kept" if change.kept else "dropped"
        self._context.progress.say(
            f"{', '.join(change.tasks)}: {change.change} {change.module} {fate} ({verdict.counts})"
        )
        if change.kept:
            self.harness = self._with(proposal.module)
            await self._practise(address.at(phase="practice"), tasks)

    async def _practise(self, address: Address, tasks: Sequence[Task]) -> None:
        # Cleared first: if training is finished here, old episodes must not speak for the new harness.
        self.practice |= {task.id: [] for task in tasks}
        earlier = [episode for task in tasks for episode in self._shared.exploration.of(task.id)]
        for episode in await self._play_again(address, earlier, self.harness):
            if episode.scored:
                self.practice[episode.task].append(episode)

    async def _play_again(self, address: Address, practice: Sequence[Episode], harness: Harness) -> list[Episode]:
        matches = (Match(self._context.project.task(each.task), "practice", each.case, harness) for each in practice)
        return await together(self._context.player.play(address, match) for match in matches)

    def _with(self, module: Module) -> Harness:
        return self.harness.with_module(module)
