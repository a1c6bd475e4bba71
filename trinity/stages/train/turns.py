"""The rules of acceptance of `sequential` and `paper`, under which a node changes one module in each of its turns."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from trinity.config.task import Task
from trinity.core.data import interleave
from trinity.core.model import Address
from trinity.core.text import clip
from trinity.harness.examples import ExampleBank
from trinity.harness.module import Module
from trinity.harness.runner import failed_example
from trinity.ledger.records.episodes import Episode
from trinity.ledger.records.training import Change, ChangeKind, GateResult, Proposal, ScreenedProposal
from trinity.runtime.evaluate import ignored_rise, total
from trinity.runtime.player import EpisodeSpec
from trinity.stages.evidence import failures
from trinity.stages.train.archive import TrainingCandidate
from trinity.stages.train.gate import Gate
from trinity.stages.train.loop import AcceptanceRule
from trinity.stages.train.screening import Screen
from trinity.stages.train.state import Match, NodeState
from trinity.stages.train.turn_practice import current_practice
from trinity.stages.train.worlds.creator import SCREENING_EPISODES

#: As published, a parent's module is compared on this many cases of each task.
_PUBLISHED_PAIRS = 5
_REASON_CHARS = 1000


class TurnRule(AcceptanceRule):
    """In a turn a node tests each module that it could inherit, and then the first proposal that passes the checks."""

    def __init__(self, node: NodeState, parent: AcceptanceRule | None) -> None:
        super().__init__(node, parent)
        pools = {task: each.gate for task, each in node.training.handoff.pools.items()}
        self._gate = Gate(node.project, pools, node.training.gate_cases_used, node.play)
        self._leader = node.archive.bare
        self._inheritable: list[Module] = []
        self._attempts_left = 0
        self._results: dict[TrainingCandidate, str] = {}

    @abstractmethod
    async def _test_inherited(self, candidate: TrainingCandidate) -> GateResult: ...

    @abstractmethod
    async def _test_proposed(self, candidate: TrainingCandidate) -> GateResult: ...

    def begin(self) -> None:
        project, export = self.node.project, self.node.training.export
        inherited = {each.name: each for each in self.parent.delivered().harness.modules} if self.parent else {}
        exported = [module for module in export.modules() if module.name not in inherited] if export else []
        self._inheritable = [*inherited.values(), *exported]
        self._attempts_left = project.training.module_attempts if project.author_codes else 1

    async def goes_on(self, idle_rounds: int) -> bool:
        return self._attempts_left > 0 and not idle_rounds

    def leader(self) -> TrainingCandidate:
        return self._leader

    async def reused_candidate(self, leader: TrainingCandidate) -> TrainingCandidate | None:
        while self._inheritable:
            if self._may_inherit(module := self._inheritable.pop(0)):
                harness = leader.harness.with_module(module)
                screened = await self.screen(None)(leader.harness, harness)
                return self.node.add_candidate(leader, harness, "inherit", f"inherit {module.id}", screened)
        return None

    def bases(self) -> Sequence[TrainingCandidate]:
        return [self._leader]

    def history(self) -> Sequence[TrainingCandidate]:
        return self.node.own_candidates

    def result_of(self, candidate: TrainingCandidate) -> str:
        return self._results[candidate]

    async def judge(self, candidate: TrainingCandidate, leader: TrainingCandidate) -> None:
        if candidate.origin == "inherit":
            if candidate.problem is None:
                await self._apply(candidate, await self._test_inherited(candidate))
            return
        context, proposal = self.node.context, _proposal_of(candidate)
        problem = candidate.problem or await self._problem(candidate)
        vetted = ScreenedProposal(proposal=proposal, problem=problem and clip(problem, _REASON_CHARS))
        await context.journal.record("proposal", self._address(candidate), vetted.as_json())
        if vetted.problem:
            self._attempts_left -= 1
            self._results[candidate] = f"Rejected: {vetted.problem}"
            context.progress.say(f"{self.node.id}: {proposal.module.id} is rejected: {clip(vetted.problem, 200)}")
        else:
            self._attempts_left = 0
            await self._apply(candidate, await self._test_proposed(candidate))

    async def finish(self) -> None:
        self.node.context.progress.advance()

    def _may_inherit(self, module: Module) -> bool:
        """Whether the leader has neither this module nor this node's own fork of it."""
        if (held := self._leader.harness.find(module.name)) is None:
            return True
        return held.behaviour != module.behaviour and not (held.forked_from and held.node == self.node.id)

    async def _problem(self, candidate: TrainingCandidate) -> str | None:
        """Say why a proposal that passed the screen is not worth testing, if so."""
        module, context = _proposal_of(candidate).module, self.node.context
        if any(
            each.model_copy(update={"id": module.id}).behaviour == module.behaviour
            for each in self._leader.harness.modules
        ):
            return "it changes nothing: the harness has this very module under another id"
        if not module.source:
            return None
        if problem := await failed_example(module, context.sandbox, context.journal.artifacts.get):
            return f"it fails its examples: {problem}"
        return None if any(example.output for example in module.examples) else "none of its examples has an output"

    async def _apply(self, candidate: TrainingCandidate, result: GateResult) -> None:
        """Record a test's result. A candidate that is kept takes the lead, and plays the explored cases again."""
        node, proposal, tasks = self.node, _proposal_of(candidate), self._affected_tasks(candidate)
        change = Change(
            node=node.id,
            iteration=node.training.iteration,
            change=proposal.change,
            module=proposal.module.id,
            tasks=tuple(task.id for task in tasks),
            evidence=proposal.evidence,
            **result.model_dump(),
        )
        self.gated_changes.append(change)
        await node.context.journal.record("gate", self._address(candidate), change.as_json())
        outcome = f"{'kept' if change.kept else 'dropped'} ({result.counts})"
        self._results[candidate] = f"It was {outcome}."
        node.context.progress.say(f"{', '.join(change.tasks)}: {change.change} {change.module} {outcome}")
        await self._warn_of_ignored_rise(candidate, result.ignored_rise)
        if change.kept:
            self._leader = candidate
            explored = [episode for task in tasks for episode in node.training.exploration.of(task.id)]
            # The report's curve of gain against spend finds these episodes by their phase.
            await node.play(self._again(candidate, explored), candidate=candidate.number, phase="practice")

    async def _warn_of_ignored_rise(self, candidate: TrainingCandidate, rise: str | None) -> None:
        if rise and (unset := [task.id for task in self._affected_tasks(candidate) if task.objective is None]):
            await self.node.context.warn(
                self._address(candidate),
                f"{_proposal_of(candidate).module.id} {rise}, but was not kept: only wins count in {', '.join(unset)}. "
                'To train on the score, set objective = "score" and a score_range for the task, and start a new run.',
            )

    def _affected_tasks(self, candidate: TrainingCandidate) -> list[Task]:
        """On other tasks both harnesses would send the same requests, and such pairs would only dilute a test."""
        return [task for task in self.node.tasks if task.id in candidate.reach]

    def _again(self, candidate: TrainingCandidate, practice: Sequence[Episode]) -> list[Match]:
        return [(candidate, EpisodeSpec(self.node.project.task(each.task), "practice", each.case)) for each in practice]

    def _address(self, candidate: TrainingCandidate) -> Address:
        return self.node.context.address.at(
            iteration=self.node.training.iteration, node=self.node.id, candidate=candidate.number
        )


class GateRule(TurnRule):
    """`sequential`: every proposed or inherited module has to pass the gate."""

    async def _test_inherited(self, candidate: TrainingCandidate) -> GateResult:
        return await self._test_proposed(candidate)

    async def _test_proposed(self, candidate: TrainingCandidate) -> GateResult:
        return await self._gate.sequential_test(candidate, self._affected_tasks(candidate))

    def _may_inherit(self, module: Module) -> bool:
        """A module is offered to a node only once."""
        offered = (_proposal_of(each).module for each in self.history() if each.origin == "inherit")
        return super()._may_inherit(module) and all(each.behaviour != module.behaviour for each in offered)

    async def _problem(self, candidate: TrainingCandidate) -> str | None:
        """A proposal also has to do better on a few lost practice cases, which costs less than the gate."""
        if problem := await super()._problem(candidate):
            return problem
        node = self.node
        by_task = (failures(current_practice(node, self._leader, task)) for task in self._affected_tasks(candidate))
        lost = interleave(*by_task)[: node.project.training.episodes]
        again = await node.play(self._again(candidate, lost), phase="trial")
        pairs = [(old, new) for old, new in zip(lost, again, strict=True) if new.scored]
        if not pairs or total(new for _, new in pairs) > total(old for old, _ in pairs):
            return None
        await self._warn_of_ignored_rise(candidate, ignored_rise(pairs))
        how = "still lost all" if all(new.grade is None for _, new in pairs) else "scored no higher in the"
        return f"with it the agent {how} {len(pairs)} lost practice episodes that it played again"


class PublishedRule(TurnRule):
    """`paper`: an inherited module must win more of five pairs a task. A proposed one need only pass its examples."""

    def screen(self, examples: ExampleBank | None, site: int = 1) -> Screen:
        return replace(super().screen(examples, site), uses_episodes=False)

    async def _test_inherited(self, candidate: TrainingCandidate) -> GateResult:
        return await self._gate.fixed_test(candidate, self.node.tasks, _PUBLISHED_PAIRS)

    async def _test_proposed(self, candidate: TrainingCandidate) -> GateResult:
        """Play the rest of this turn's world. The result is only recorded."""
        unplayed = self.node.worlds[0].cases[SCREENING_EPISODES + self.node.project.training.episodes :]
        episodes = await self.node.play([(candidate, spec) for spec in unplayed], phase="validation")
        return GateResult(kept=True, validation=(sum(each.won for each in episodes), len(episodes)))


def _proposal_of(candidate: TrainingCandidate) -> Proposal:
    """Describe a candidate by the one module in which it differs from its parent."""
    assert candidate.parent is not None
    before = candidate.parent.harness
    module = next(each for each in candidate.harness.modules if each not in before.modules)
    earlier = before.find(module.name)
    change: ChangeKind = "install" if earlier is None else "revise" if earlier.node == candidate.node else "fork"
    return Proposal(
        change="inherit" if candidate.origin == "inherit" else change, module=module, evidence=candidate.evidence
    )
