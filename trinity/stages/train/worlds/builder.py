"""Building a search's worlds: generated cases where the task allows them, and else a tuned or a coded world."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trinity.core.errors import TechnicalFailure, blaming_task
from trinity.core.model import Address
from trinity.harness.agent import DEFAULT_SYSTEM_PROMPT
from trinity.harness.examples import SolvedCase
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.episodes import Analysis, Episode, Exploration, Node, own_prompt_of
from trinity.ledger.records.training import Attempt, CaseBatch, WorldAccount
from trinity.runtime.context import Context
from trinity.runtime.player import EpisodeSpec
from trinity.stages.train.archive import Archive, TrainingCandidate, World
from trinity.stages.train.worlds.case_creator import FEWEST_ASKED, MOST_ASKED, MOST_VERSIONS, CaseCreator
from trinity.stages.train.worlds.creator import Creator
from trinity.stages.train.worlds.evolver import CONTRACT_CHARS
from trinity.stages.train.worlds.real_cases import CaseForm, held_out
from trinity.stages.train.worlds.request import CreatorMemory, NoWorld, WorldChecks, WorldRequest

SEARCH_CHECKS = WorldChecks(shortcuts=True, review=True, validation=False, screening=12, faithful=True, generates=True)
#: A task with fewer practice and gate cases gets generated ones from the start.
PLENTY = 80


@dataclass
class WorldBuilder:
    context: Context
    handoff: Handoff
    exploration: Exploration
    analysis: Analysis
    archive: Archive
    #: By task, the practice cases that have a reference answer.
    references: Mapping[str, Sequence[SolvedCase]]
    checks: WorldChecks = SEARCH_CHECKS
    #: One for each world that was begun, as it stood when it was built or given up.
    accounts: list[WorldAccount] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    batches: list[CaseBatch] = field(default_factory=list)
    memory: CreatorMemory = field(default_factory=CreatorMemory)
    _forms: dict[str, CaseForm | None] = field(default_factory=dict)

    def tried(self, task: str) -> int:
        return sum(each.task == task for each in self.accounts)

    def is_wanted(self, *, stuck: bool) -> bool:
        """Whether a task with plenty of cases gets a world. `stuck` says that practice shows no loss."""
        settings = self.context.project.training
        return bool(settings.world_attempts) and (settings.worlds_first or (stuck and self._may_ask_unbidden))

    async def is_short(self, task: str) -> bool:
        """Whether a task has few real cases, and can be given more."""
        pools = self.handoff.pools[task]
        is_few = len({case.id for case in pools.practice + pools.gate}) < PLENTY
        return is_few and self.is_wanted(stuck=True) and await self._form(task) is not None

    async def build(
        self,
        address: Address,
        node: Node,
        task: str,
        leader: TrainingCandidate,
        episodes: Sequence[Episode],
        spare: int,
        room: int,
    ) -> None:
        """Build a world against the leader, and add it to the archive if it passes.

        It may take `spare` episodes at most, and `room` is what worlds as a whole have left.
        """
        context, number = self.context, len(self.accounts) + 1
        address, own = address.at(built=number), context.project.task(task)
        prompt = own_prompt_of(context.project, own, self.exploration.of(task))
        form, settings = await self._form(task), context.project.training
        # Such an agent can play only generated cases. Only a user who asked for worlds is told that there are none.
        if form is None and own.has_own_agent and settings.worlds == "any" and not settings.worlds_first:
            return
        try:
            request = WorldRequest(
                node.id,
                self.analysis.capability_of(node),
                own,
                leader.harness,
                [each for each in episodes if each.task == task],
                DEFAULT_SYSTEM_PROMPT if prompt is None else prompt,
                (await context.environments.of(own).build_contract())[:CONTRACT_CHARS] if form else "",
            )
            if form:
                account = await self._generate(
                    address, number, request, form, min(max(room // 2, FEWEST_ASKED), spare // MOST_VERSIONS)
                )
            else:
                account = await self._make(address, number, request, leader, spare)
        except TechnicalFailure as failure:
            account = WorldAccount(number=number, node=node.id, task=task, kind="cases", problem=str(failure))
        self.accounts.append(account)
        if account.problem:
            await context.journal.record("no-world", address, {"task": task, "reason": account.problem})
        outcome = f"could not be built: {account.problem}" if account.problem else f"has {account.cases} cases"
        context.progress.say(f"{task}: world {number} {outcome}")

    @property
    def _may_ask_unbidden(self) -> bool:
        """A user's proposer would not expect the actor's author to be asked for anything."""
        settings = self.context.project.training
        return settings.proposer is None or settings.worlds != "any"

    @property
    def _sealed(self) -> set[str]:
        return {case.id for pools in self.handoff.pools.values() for case in pools.gate + pools.test}

    async def _form(self, task_id: str) -> CaseForm | None:
        """None if no cases can be generated for the task."""
        if task_id not in self._forms:
            project, self._forms[task_id] = self.context.project, None
            task, pools = project.task(task_id), self.handoff.pools[task_id]
            if (
                self.checks.generates
                and project.author_codes
                and project.training.generates_cases(task)
                and pools.disjoint
            ):
                with blaming_task(task_id):
                    form = await CaseForm.of(self.context.environments.of(task), pools)
                self._forms[task_id] = form if form.is_writable else None
        return self._forms[task_id]

    async def _generate(
        self, address: Address, number: int, request: WorldRequest, form: CaseForm, episodes: int
    ) -> WorldAccount:
        """`episodes` is how many the reviewer may play for one version, if it has to play the user's own agent."""
        task, pools = request.task, self.handoff.pools[request.task.id]
        creator = CaseCreator(
            self.context,
            address,
            request,
            form,
            self.references[task.id],
            self._sealed,
            await held_out(self.context.environments.of(task), pools, form),
            {case.id for case in pools.practice},
            [each for each in self.batches if each.task == task.id],
        )
        try:
            kept, problem = (
                await creator.build(min(creator.affordable(), episodes if task.has_own_agent else MOST_ASKED)),
                None,
            )
        except NoWorld as reason:
            kept, problem = [], str(reason)
        self.batches += creator.batches if kept else []
        if task.has_own_agent:
            self.archive.in_worlds += sum(each.refused_by in (None, "answer confirmed") for each in creator.cases)
        if kept:
            # By their ids, which mixes the aspects, so that any first few are a fair sample.
            specs = [EpisodeSpec(task, "world", each.case) for each in sorted(kept, key=lambda each: each.case.id)]
            self.archive.add_world(World(number, task.id, specs, [each.example for each in kept if each.example]))
        return WorldAccount(
            number=number,
            node=request.node,
            task=task.id,
            kind="cases",
            name=creator.batches[-1].name if creator.batches else "",
            idea=creator.batches[-1].idea if creator.batches else "",
            cases=len(kept),
            refused=Counter(each.refused_by for each in creator.cases if each.refused_by),
            problem=problem,
        )

    async def _make(
        self, address: Address, number: int, request: WorldRequest, leader: TrainingCandidate, spare: int
    ) -> WorldAccount:
        creator = Creator(self.context, address, request, self.memory, self._sealed, self.checks, spare)
        try:
            if self.context.project.training.worlds == "cases":
                raise NoWorld("no cases can be generated for this task")
            world, problem = await creator.build(), None
        except NoWorld as reason:
            world, problem = None, str(reason)
        self.attempts += creator.attempts
        self.memory += await creator.learnt(f"it could not be used: {problem}" if problem else "it was trained in")
        screening = await creator.last_screening() if world else []
        self.archive.in_worlds += creator.screened - len(screening)
        if world:
            self.archive.add_world(World(number, request.task.id, creator.specs(world, world.cases)))
            self.archive.enter(leader, screening)
        program = creator.attempts[-1].program if creator.attempts else None
        return WorldAccount(
            number=number,
            node=request.node,
            task=request.task.id,
            kind="coded" if program else "tuned",
            name=creator.attempts[-1].label if creator.attempts else "",
            idea=program.idea if program else "",
            cases=len(world.cases) if world else 0,
            problem=problem,
        )
