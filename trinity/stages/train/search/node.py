"""Training one node of the tree: its harness, and the steps that both protocols share."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass

from trinity.config.project import Project
from trinity.config.task import Task
from trinity.core.grouping import interleave
from trinity.core.model import Address
from trinity.harness.module import Harness, Module
from trinity.harness.starters import starters
from trinity.ledger.records.episodes import Capability, Episode, Exploration, Node
from trinity.ledger.records.training import Attempt, Change, GateResult, Proposal
from trinity.runtime.context import Context
from trinity.runtime.dry_run import DryRun
from trinity.runtime.evaluate import evaluate
from trinity.runtime.player import EpisodeSpec
from trinity.stages.evidence import failures
from trinity.stages.train.gate import Gate
from trinity.stages.train.proposers.proposals import Brief, Proposer, Rejection
from trinity.stages.train.proposers.shortlist import Option, shortlist
from trinity.stages.train.worlds.creator import Creator
from trinity.stages.train.worlds.request import SCREENING_EPISODES, CreatorMemory, NoWorld, WorldChecks, WorldRequest

_LOGS_READ = 20


@dataclass(frozen=True)
class TrainingParts:
    """The replaceable parts of training. A protocol is a preset of them."""

    search: type["NodeTrainer"]
    #: In the order in which they are asked.
    proposers: tuple[Proposer, ...]
    worlds: WorldChecks
    #: Does the router get the bare agent as a candidate of its own?
    offers_bare: bool
    #: How many gate cases a task needs for a change to be kept.
    gate_cases: Callable[[Project], int]
    #: What the project's owner should know before training, if anything.
    caveat: Callable[[Project], str | None]


@dataclass(frozen=True)
class Shared:
    """What all nodes of one training run use."""

    context: Context
    parts: TrainingParts
    exploration: Exploration
    gate: Gate
    dry_run: DryRun
    #: The cases of every gate and test pool.
    sealed: Set[str]
    #: The modules of the export that training starts from. Every node is offered them, as if by its parent.
    exported: Sequence[Module]


@dataclass(frozen=True)
class WorldPractice:
    """A world with its training episodes, or why there is none."""

    creator: Creator
    world: Attempt | None
    episodes: list[Episode]
    problem: str | None = None

    async def learnt(self, kept: bool | None) -> CreatorMemory:
        """Return what the Creator learnt. `kept` says if the resulting change was kept, and is None without one."""
        outcomes = {True: "what was learnt there carried over", False: "what was learnt there did not carry over"}
        outcome = "no module came of it" if kept is None else outcomes[kept]
        return await self.creator.learnt(f"it could not be used: {self.problem}" if self.problem else outcome)


class NodeTrainer(ABC):
    def __init__(self, shared: Shared, node: Node, capability: Capability | None) -> None:
        self._shared, self._context, self._capability = shared, shared.context, capability
        self.node = node
        self._tasks = [shared.context.project.task(task) for task in node.tasks]
        self.harness = Harness()
        self.changes: list[Change] = []
        self.creators: list[Creator] = []
        #: For each task, practice episodes that show how the current harness does.
        self.practice = {task: shared.exploration.of(task) for task in node.tasks}
        self._turns = Counter[str]()
        self._rejections: list[Rejection] = []
        self._iteration = 0

    async def iterate(self, iteration: int, inherited: Harness, memory: CreatorMemory) -> CreatorMemory:
        """Try the inherited modules, then one new change. Return what the Creator newly learnt."""
        self._iteration = iteration
        address = self._context.address.at(iteration=iteration, node=self.node.id)
        exported = [module for module in self._shared.exported if not inherited.find(module.id)]
        for module in [*inherited.modules, *exported]:
            if all(
                each.behaviour != module.behaviour and each.forked_from != module.id for each in self.harness.modules
            ):
                await self._inherit(address.at(inherit=module.id), Proposal(change="inherit", module=module))
        return await self._learn(address, memory)

    @abstractmethod
    async def _inherit(self, address: Address, proposal: Proposal) -> None: ...

    @abstractmethod
    async def _learn(self, address: Address, memory: CreatorMemory) -> CreatorMemory: ...

    async def _practise_in_world(self, address: Address, task: Task, memory: CreatorMemory) -> WorldPractice:
        practice = sorted(self.practice[task.id], key=lambda episode: episode.value)
        request = WorldRequest(self.node.id, self._capability, task, self.harness, practice)
        creator = Creator(self._context, address, request, memory, self._shared.sealed, self._shared.parts.worlds)
        self.creators.append(creator)
        try:
            world = await creator.build()
        except NoWorld as reason:
            await self._context.journal.record("no-world", address, {"task": task.id, "reason": str(reason)})
            return WorldPractice(creator, None, [], str(reason))
        self._context.progress.say(f"{task.id}: the world {world.label} passed audits and screening")
        cases = world.cases[SCREENING_EPISODES:][: self._context.project.training.episodes]
        episodes = await creator.play(address.at(phase="training"), world, cases, self.harness)
        return WorldPractice(creator, world, episodes)

    def _evidence(self, task: Task) -> list[Episode]:
        """Return the task's practice episodes and, while the harness is still bare, its logged ones too."""
        logged = [] if self.harness.modules else self._shared.exploration.logs_of(task.id)[:_LOGS_READ]
        return interleave(self.practice[task.id], logged)

    async def _starters(self, task: Task, episodes: Sequence[Episode]) -> list[Option]:
        if not self._context.project.training.starters:
            return []
        dropped = {change.module for change in self.changes if not change.kept and task.id in change.tasks}
        dropped |= {each.module.id for each in self._rejections if each.task == task.id}
        # These protocols keep no examples, and do not price a module's calls.
        dropped |= {starter.module.id for starter in starters() if starter.module.calls_host}
        return await shortlist(self._shared.dry_run, self.harness, failures(episodes), dropped)

    def _brief(self, task: Task, episodes: list[Episode], starters: Sequence[Option]) -> Brief:
        tasks = sorted(self._tasks, key=lambda each: each != task)
        return Brief(self.node.id, self._capability, tasks, self.harness, episodes, self._rejections, starters)

    async def _apply(self, address: Address, proposal: Proposal, tasks: Sequence[Task], result: GateResult) -> None:
        """Record the gate's result. If the change is kept, apply it and play the practice cases again."""
        change = Change(
            node=self.node.id,
            iteration=self._iteration,
            change=proposal.change,
            module=proposal.module.id,
            tasks=tuple(task.id for task in tasks or self._tasks),
            evidence=proposal.evidence,
            **result.model_dump(),
        )
        self.changes.append(change)
        await self._context.journal.record("gate", address, change.as_json())
        outcome = "kept" if change.kept else "dropped"
        self._context.progress.say(
            f"{', '.join(change.tasks)}: {change.change} {change.module} {outcome} ({result.counts})"
        )
        await self._warn_of_ignored(address, proposal.module, tasks, result.ignored_rise)
        if change.kept:
            self.harness = self._with(proposal.module)
            await self._practise(address.at(phase="practice"), tasks)

    async def _practise(self, address: Address, tasks: Sequence[Task]) -> None:
        # Cleared first, so that if training ends here the old episodes are not credited to the new harness.
        self.practice |= {task.id: [] for task in tasks}
        earlier = [episode for task in tasks for episode in self._shared.exploration.of(task.id)]
        for episode in await self._play_again(address, earlier, self.harness):
            if episode.scored:
                self.practice[episode.task].append(episode)

    async def _play_again(self, address: Address, practice: Sequence[Episode], harness: Harness) -> list[Episode]:
        cases = (EpisodeSpec(self._context.project.task(each.task), "practice", each.case) for each in practice)
        return await evaluate(self._context, address, harness, cases)

    async def _warn_of_ignored(self, address: Address, module: Module, tasks: Sequence[Task], rise: str | None) -> None:
        if rise and (unset := [task.id for task in tasks if task.objective is None]):
            await self._context.warn(
                address,
                f"{module.id} {rise}, but was not kept: only wins count in {', '.join(unset)}. To train on the score, "
                'set objective = "score" for the task, with its score_range, and start a new run.',
            )

    def _with(self, module: Module) -> Harness:
        return self.harness.with_module(module)
