"""The `sequential` protocol: every change and every inheritance has to pass the gate."""

from functools import partial
from statistics import fmean

from trinity.config.project import Project
from trinity.config.task import Task
from trinity.core.concurrency import together
from trinity.core.grouping import interleave
from trinity.core.model import Address
from trinity.harness.module import Module
from trinity.ledger.records.episodes import Capability, Episode, Node
from trinity.ledger.records.training import GateResult, Proposal, Vetted
from trinity.runtime.evaluate import ignored_rise, total
from trinity.stages.evidence import failures
from trinity.stages.train.gate import SequentialTest
from trinity.stages.train.proposers.explorer import Explorer
from trinity.stages.train.proposers.picker import pick
from trinity.stages.train.proposers.proposals import Rejection
from trinity.stages.train.proposers.shortlist import Option
from trinity.stages.train.search.node import NodeTrainer, Shared, WorldPractice
from trinity.stages.train.worlds.request import CreatorMemory


def gate_cases(project: Project) -> int:
    return SequentialTest(project.training.gate_wealth, project.training.gate_pairs).wins_needed


class SequentialTrainer(NodeTrainer):
    def __init__(self, shared: Shared, node: Node, capability: Capability | None) -> None:
        super().__init__(shared, node, capability)
        self._offered: set[str] = set()
        self._in_world: dict[tuple[str, str], WorldPractice] = {}

    async def _inherit(self, address: Address, proposal: Proposal) -> None:
        if proposal.module.behaviour not in self._offered:
            self._offered.add(proposal.module.behaviour)
            if tasks := await self._affected(proposal.module):
                await self._put_to_gate(address, Vetted(proposal=proposal), tasks)

    async def _learn(self, address: Address, memory: CreatorMemory) -> CreatorMemory:
        if (task := await self._weakest_task()) is None:
            return CreatorMemory()
        self._turns[task.id] += 1
        eager = self._context.project.training.worlds_first or self._turns[task.id] > 1
        if offered := [] if eager else await self._starters(task, self._evidence(task)):
            picked = await self._explorer(task, None, offered).propose(address, [pick])
            if await self._judge(address, picked) is not None or not self._context.project.author_codes:
                return CreatorMemory()
        in_world = await self._world_practice(address, task, memory)
        starters = [] if offered else await self._starters(task, in_world.episodes + self._evidence(task))
        vetted = await self._explorer(task, in_world, starters).propose(address, self._shared.parts.proposers)
        return await in_world.learnt(await self._judge(address, vetted))

    def _explorer(self, task: Task, in_world: WorldPractice | None, starters: list[Option]) -> Explorer:
        brief = self._brief(task, self._failures_to_show(task, in_world.episodes if in_world else []), starters)
        return Explorer(self._context, brief, partial(self._vet, in_world))

    async def _judge(self, address: Address, vetted: Vetted | None) -> bool | None:
        """Put the change to the gate and return whether it is kept, or None if there is no change."""
        if vetted is None:
            return None
        tasks = await self._affected(vetted.proposal.module)
        return (await self._put_to_gate(address.at(step="gate"), vetted, tasks)).kept

    async def _weakest_task(self) -> Task | None:
        """Pick a task with failures that a module might fix: the one with the fewest turns, then the most to gain."""
        ranked = []
        for task in self._tasks:
            lost = failures(self._evidence(task))
            starters = [] if self._context.project.author_codes else await self._starters(task, lost)
            if lost and (starters or self._context.project.author_codes):
                # A starter's worth is the share of failed steps that it speaks at, over the calls per episode.
                worth = starters[0].reach / fmean(max(each.calls, 1) for each in lost) if starters else 1
                ranked.append((self._turns[task.id], -len(lost) * worth, task.id))
        return self._context.project.task(min(ranked)[2]) if ranked else None

    async def _world_practice(self, address: Address, task: Task, memory: CreatorMemory) -> WorldPractice:
        """Build a world for the task and play in it, or reuse the last one if the harness has not changed."""
        if (key := (task.id, self.harness.id)) not in self._in_world:
            in_world = self._in_world[key] = await self._practise_in_world(address, task, memory)
            if in_world.problem:
                self._context.progress.say(f"{task.id}: no world ({in_world.problem}); learning from practice episodes")
        return self._in_world[key]

    def _failures_to_show(self, task: Task, world_episodes: list[Episode]) -> list[Episode]:
        """Return the failures to show. An author that codes also sees the other tasks', which its module may serve."""
        own = [failures(world_episodes), failures(self._evidence(task))]
        if not self._context.project.author_codes:
            return own[0] + own[1]
        return interleave(*own, *(failures(self.practice[other.id]) for other in self._tasks if other != task))

    async def _vet(self, in_world: WorldPractice | None, address: Address, proposal: Proposal) -> Vetted:
        """Run the cheap checks before the gate, on episodes that the author may read afterwards."""
        module, practice = proposal.module, interleave(*self.practice.values())
        if fault := await self._shared.dry_run.fault(module, practice + (in_world.episodes if in_world else [])):
            return Vetted(proposal=proposal, problem=fault)
        if not (tasks := await self._affected(module)):
            return Vetted(proposal=proposal, problem="it says nothing new in any practice episode of the real tasks")
        most = self._context.project.training.episodes
        lost = interleave(*(failures(self.practice[task.id]) for task in tasks))[:most]
        real, world = await together(
            [self._play_again(address, lost, self._with(module)), self._retry_world(address, in_world, module)]
        )
        pairs = [(before, after) for before, after in zip(lost, real, strict=True) if after.scored]
        real, problem = [after for _, after in pairs], None
        if real and total(real) <= total(before for before, _ in pairs):
            how = "still lost all" if all(each.grade is None for each in real) else "scored no higher in the"
            problem = f"with it the agent {how} {len(real)} lost practice episodes that it played again"
            problem += f", and won {sum(each.won for each in world)} of {len(world)} in the world" if world else ""
            await self._warn_of_ignored(address, module, tasks, ignored_rise(pairs))
        return Vetted(proposal=proposal, problem=problem, episodes=tuple(interleave(real, world)))

    async def _retry_world(self, address: Address, in_world: WorldPractice | None, module: Module) -> list[Episode]:
        """Play the world's lost cases again with the module. Skipped unless the author codes: no other reads them."""
        if in_world is None or in_world.world is None or not self._context.project.author_codes:
            return []
        cases = [episode.case for episode in failures(in_world.episodes)]
        return await in_world.creator.play(address, in_world.world, cases, self._with(module))

    async def _put_to_gate(self, address: Address, vetted: Vetted, tasks: list[Task]) -> GateResult:
        module = vetted.proposal.module
        result = await self._shared.gate.judge(address, tasks, self.harness, self._with(module))
        if not result.kept:
            self._rejections.append(Rejection(module, f"at the gate, {result.counts}", vetted.episodes))
        await self._apply(address, vetted.proposal, tasks, result)
        return result

    async def _affected(self, module: Module) -> list[Task]:
        """Return the tasks where the module changes a prompt. Pairs on the others would only dilute the gate."""
        dry_run = self._shared.dry_run
        return [task for task in self._tasks if await dry_run.matters(module, self.harness, self._evidence(task))]
