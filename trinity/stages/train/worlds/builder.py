"""The trainer's way to get worlds: generated cases where the task allows them, and else a tuned or a coded world."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trinity.core.errors import TechnicalFailure, blaming_task
from trinity.core.model import Address
from trinity.harness.agent import DEFAULT_SYSTEM_PROMPT
from trinity.harness.examples import SolvedCase
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.episodes import Analysis, Episode, Exploration, Node, own_prompt_of
from trinity.ledger.records.training import WorldAccount, WorldAttempt
from trinity.runtime.context import Context
from trinity.stages.train.archive import Archive, TrainingCandidate, World
from trinity.stages.train.worlds.case_audits import RealCases
from trinity.stages.train.worlds.case_creator import MOST_VERSIONS, CaseCreator
from trinity.stages.train.worlds.creator import BuiltWorld, CreatorMemory, NoWorld, WorldChecks, WorldRequest
from trinity.stages.train.worlds.design_creator import DesignCreator

#: If the reviewer has to play generated cases through the user's own agent, a version has this many at most.
_MOST_PLAYED = 32


@dataclass
class WorldBuilder:
    context: Context
    handoff: Handoff
    exploration: Exploration
    analysis: Analysis
    archive: Archive
    #: By task, the practice cases that have a reference answer.
    references: Mapping[str, Sequence[SolvedCase]]
    checks: WorldChecks
    #: One for each world that was begun, whether it was built or given up.
    accounts: list[WorldAccount] = field(default_factory=list)
    #: Every version of every tuned or coded world.
    attempts: list[WorldAttempt] = field(default_factory=list)
    memory: CreatorMemory = field(default_factory=CreatorMemory)
    _real_cases: dict[str, RealCases | None] = field(default_factory=dict)

    async def generates_cases(self, task: str) -> bool:
        """Whether the task's worlds are generated cases."""
        return await self._to_imitate(task) is not None

    async def build(
        self,
        address: Address,
        node: Node,
        task: str,
        leader: TrainingCandidate,
        episodes: Sequence[Episode],
        spare: int,
    ) -> None:
        """Build a world for the leader's weaknesses, and add it to the archive if it passes.

        Building may take `spare` episodes at most.
        """
        context, number = self.context, len(self.accounts) + 1
        own, real = context.project.task(task), await self._to_imitate(task)
        prompt = own_prompt_of(context.project, own, self.exploration.of(task))
        request = WorldRequest(
            context=context,
            address=address.at(built=number),
            checks=self.checks,
            node=node.id,
            capability=self.analysis.capability_of(node),
            task=own,
            harness=leader.harness,
            episodes=[each for each in episodes if each.task == task],
            prompt=DEFAULT_SYSTEM_PROMPT if prompt is None else prompt,
            sealed={case.id for pools in self.handoff.pools.values() for case in pools.gate + pools.test},
        )
        creator = (
            CaseCreator(request, self.memory, real, min(_MOST_PLAYED, spare // MOST_VERSIONS))
            if real
            else DesignCreator(request, self.memory, spare)
        )
        try:
            world, problem = await creator.build(), None
            later_half = world.cases[max(len(world.cases) // 2, len(world.screening)) :]
            held_out = frozenset(spec.case.id for spec in later_half if self.checks.holds_out)
            self.archive.add_world(World(number, task, world.cases, world.examples, held_out, creator.summary().idea))
            self.archive.enter(leader, world.screening)
        except (NoWorld, TechnicalFailure) as reason:
            world, problem = BuiltWorld([], [], []), str(reason)
            await context.journal.record("no-world", request.address, {"task": task, "reason": problem})
        kind, name, idea, played, refused = creator.summary()
        self.archive.paid += played - len(world.screening)
        self.attempts += [each for each in creator.versions if isinstance(each, WorldAttempt)]
        self.accounts.append(
            WorldAccount(
                number=number,
                node=node.id,
                task=task,
                kind=kind,
                name=name,
                idea=idea,
                problem=problem,
                cases=len(world.cases),
                refused=refused,
            )
        )
        outcome = f"could not be built: {problem}" if problem else f"has {len(world.cases)} cases"
        context.progress.say(f"{task}: world {number} {outcome}")

    async def _to_imitate(self, task_id: str) -> RealCases | None:
        """Return the task's real cases if more may be generated in their form, and otherwise None."""
        if task_id not in self._real_cases:
            project, self._real_cases[task_id] = self.context.project, None
            task, pools = project.task(task_id), self.handoff.pools[task_id]
            is_allowed = self.checks.generates and project.author_codes and project.training.generates_cases(task)
            if is_allowed and pools.disjoint:
                with blaming_task(task_id):
                    real = await RealCases.of(self.context.environments.of(task), pools, self.references[task_id])
                self._real_cases[task_id] = real if real.is_writable else None
        return self._real_cases[task_id]
