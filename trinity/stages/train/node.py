"""Training one node of the tree: inherit, build a world, propose a change, and let the gate decide."""

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass
from typing import Literal

from trinity.config.project import Task
from trinity.core.concurrency import together
from trinity.core.data import JsonObject, compact
from trinity.harness.module import Harness, Module
from trinity.runtime.context import Context
from trinity.runtime.episode import Episode
from trinity.runtime.journal import Address
from trinity.runtime.player import Match
from trinity.stages.analyse.capabilities import Capability
from trinity.stages.analyse.tree import Node
from trinity.stages.evidence import failures
from trinity.stages.explore.stage import Exploration
from trinity.stages.train.creator import Creator, NoWorld
from trinity.stages.train.explorer import Proposal, propose
from trinity.stages.train.gate import Gate
from trinity.stages.train.results import Change
from trinity.stages.train.shortlist import Option, Rehearsal, shortlist


@dataclass(frozen=True)
class Shared:
    """What all nodes of one training run use."""

    context: Context
    exploration: Exploration
    gate: Gate
    rehearsal: Rehearsal
    #: The cases of every gate and test pool.
    sealed: Set[str]


@dataclass(frozen=True)
class Lesson:
    """What a node learns from. With no design, there was no world."""

    design: JsonObject | None
    episodes: list[Episode]


class NodeTrainer:
    def __init__(self, shared: Shared, node: Node, capability: Capability | None) -> None:
        self._shared, self._context, self._capability = shared, shared.context, capability
        self.node = node
        self._tasks = [shared.context.project.task(task) for task in node.tasks]
        self.harness = Harness()
        self.changes: list[Change] = []
        #: For each task, practice episodes that stand for the current harness.
        self.practice = {task: shared.exploration.of(task) for task in node.tasks}
        self.world_cases: set[str] = set()
        self._offered: set[str] = set()
        self._turns = Counter[str]()
        self._lessons: dict[tuple[str, str], Lesson] = {}
        self._carried_over: list[tuple[str, JsonObject, bool]] = []
        self._iteration = 0

    async def iterate(self, iteration: int, inherited: Harness) -> None:
        self._iteration = iteration
        address = self._context.address.at(iteration=iteration, node=self.node.id)
        for module in inherited.modules:
            if module.behaviour not in self._offered:
                self._offered.add(module.behaviour)
                await self._put_to_gate(address.at(inherit=module.id), "inherit", Proposal(module=module))
        if (task := await self._weakest_task()) is None:
            return
        self._turns[task.id] += 1
        lesson = await self._lesson(address, task)
        lost = failures(lesson.episodes) + failures(self.practice[task.id])
        options = await self._options(task, lost)
        if proposal := await propose(self._context, address.at(step="propose"), lost, options, self.changes):
            kept = await self._install(address, proposal)
            if lesson.design is not None:
                self._carried_over.append((task.id, lesson.design, kept))

    async def _weakest_task(self) -> Task | None:
        """The task to work on, of those whose failures some module can speak to. Each gets its turn."""
        ranked = []
        for task in self._tasks:
            lost = failures(self.practice[task.id])
            if options := await self._options(task, lost):
                ranked.append((self._turns[task.id], -len(lost) * options[0].reach, task.id))
        return self._context.project.task(min(ranked)[2]) if ranked else None

    async def _options(self, task: Task, lost: list[Episode]) -> list[Option]:
        dropped = {change.module for change in self.changes if not change.kept and task.id in change.tasks}
        return await shortlist(self._shared.rehearsal, self.harness, lost, dropped)

    async def _lesson(self, address: Address, task: Task) -> Lesson:
        """Training episodes in a tuned world. They stay good for as long as the harness stays the same."""
        key = task.id, self.harness.id
        if key not in self._lessons:
            told = [(design, kept) for owner, design, kept in self._carried_over if owner == task.id]
            creator = Creator(
                self._context, address, self.node.id, self._capability, task, self.harness, self._shared.sealed, told
            )
            try:
                world = await creator.build()
                self._context.progress.say(f"{task.id}: the world {compact(world.design)} passed audits and screening")
                self._lessons[key] = Lesson(world.design, await creator.train_in(world))
                self.world_cases.update(case.id for case in world.cases)
            except NoWorld as reason:
                self._lessons[key] = Lesson(None, [])
                await self._context.journal.record("no-world", address, {"task": task.id, "reason": str(reason)})
                self._context.progress.say(f"{task.id}: no world ({reason}); learning from practice episodes")
        return self._lessons[key]

    async def _install(self, address: Address, proposal: Proposal) -> bool:
        earlier = self.harness.find(proposal.module.id)
        owned = {"node": self.node.id, "version": earlier.version + 1 if earlier else 1}
        proposal = proposal.model_copy(update={"module": proposal.module.model_copy(update=owned)})
        return await self._put_to_gate(address.at(step="gate"), "revise" if earlier else "install", proposal)

    async def _put_to_gate(
        self, address: Address, kind: Literal["inherit", "install", "revise"], proposal: Proposal
    ) -> bool:
        module = proposal.module
        tasks = await self._affected(module)
        if not tasks and kind == "inherit":
            return False
        new = self.harness.with_module(module)
        verdict = await self._shared.gate.judge(address, tasks, self.harness, new)
        change = Change(
            node=self.node.id,
            iteration=self._iteration,
            change=kind,
            module=module.id,
            tasks=tuple(task.id for task in tasks or self._tasks),
            evidence=proposal.evidence,
            **verdict.model_dump(),
        )
        self.changes.append(change)
        await self._context.journal.record("gate", address, change.as_json())
        self._context.progress.say(
            f"{', '.join(change.tasks)}: {kind} {module.id} {'kept' if change.kept else 'dropped'} "
            f"({change.wins} better, {change.losses} worse, of {change.pairs} pairs)"
        )
        if change.kept:
            self.harness = new
            await self._practise(address.at(phase="practice"), tasks)
        return change.kept

    async def _affected(self, module: Module) -> list[Task]:
        """Where a module is silent both arms get the same prompts, so pairs there would only dilute the gate."""
        rehearsal = self._shared.rehearsal
        return [task for task in self._tasks if await rehearsal.matters(module, self.harness, self.practice[task.id])]

    async def _practise(self, address: Address, tasks: list[Task]) -> None:
        # Cleared first: if training is finished here, old episodes must not speak for the new harness.
        self.practice |= {task.id: [] for task in tasks}
        matches = [
            Match(task, "practice", episode.case, self.harness)
            for task in tasks
            for episode in self._shared.exploration.of(task.id)
        ]
        for episode in await together(self._context.player.play(address, match) for match in matches):
            if episode.scored:
                self.practice[episode.task].append(episode)
