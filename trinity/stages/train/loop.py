"""The training loop of one node, and the interfaces of the parts that a protocol picks for it.

In each round the best candidate so far, the *leader*, practises. A *proposer* reads its losses and makes a new
candidate, the screen checks that without a model, and the *rule of acceptance* decides whether it takes the lead.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from trinity.config.project import Project
from trinity.harness.examples import ExampleBank
from trinity.harness.module import describe_change
from trinity.ledger.records.episodes import Episode
from trinity.ledger.records.training import Change, Delivery
from trinity.stages.train.archive import TrainingCandidate
from trinity.stages.train.proposers import ProposalRequest, Proposer
from trinity.stages.train.screening import Screen
from trinity.stages.train.state import NodeBudget, NodeState, PlayedEpisode
from trinity.stages.train.worlds.creator import WorldChecks


class AcceptanceRule(ABC):
    """Decides which candidate leads at one node, and when the node stops."""

    def __init__(self, node: NodeState, parent: "AcceptanceRule | None") -> None:
        self.node, self.parent = node, parent
        #: For the stage's record: the changes that went to a gate.
        self.gated_changes: list[Change] = []

    @abstractmethod
    def begin(self) -> None:
        """Prepare for a run of rounds, and note what the node may inherit in it."""

    @abstractmethod
    async def goes_on(self, idle_rounds: int) -> bool:
        """Whether there is another round. `idle_rounds` counts those in a row in which nothing was proposed."""

    @abstractmethod
    def leader(self) -> TrainingCandidate: ...

    @abstractmethod
    async def reused_candidate(self, leader: TrainingCandidate) -> TrainingCandidate | None:
        """Make a candidate that needs no proposer, from changes that exist elsewhere. None if there is none."""

    @abstractmethod
    def bases(self) -> Sequence[TrainingCandidate]:
        """The candidates that a proposal may be made from."""

    @abstractmethod
    def history(self) -> Sequence[TrainingCandidate]:
        """The earlier candidates that a proposer is told about, rejected ones included."""

    @abstractmethod
    def result_of(self, candidate: TrainingCandidate) -> str:
        """Say in a sentence how a candidate that passed the screen did. This is all that is told of gate cases."""

    def screen(self, examples: ExampleBank | None, site: int = 1) -> Screen:
        return self.node.screen(self.bases(), examples, site)

    @abstractmethod
    async def judge(self, candidate: TrainingCandidate, leader: TrainingCandidate) -> None:
        """Test a new candidate, unless the screen rejected it, and record the outcome."""

    @abstractmethod
    async def finish(self) -> None:
        """End a run of rounds."""

    def delivered(self) -> TrainingCandidate:
        """The node's result so far, which its children inherit."""
        return self.leader()

    def delivered_to(self, task: str) -> TrainingCandidate:
        """The node's result for one of its tasks."""
        return self.delivered()

    def deliveries(self, tasks: Sequence[str]) -> list[Delivery]:
        """For the stage's record: what a search chose for the tasks that end at this node."""
        return []


class Practice(ABC):
    """Finds the episodes that a proposer learns from, on practice cases and in worlds."""

    def __init__(self, node: NodeState) -> None:
        self.node = node

    @abstractmethod
    async def play(self, leader: TrainingCandidate, *, stuck: bool) -> None:
        """Let the leader practise, and build a world if one is due. `stuck` says that the last round was idle."""

    @abstractmethod
    def to_show(self, leader: TrainingCandidate, *, stuck: bool) -> list[Episode]:
        """The episodes to put before the proposer now, the losses first. With none, it is not asked."""

    def readable(self) -> list[PlayedEpisode]:
        """Every episode that a proposer may look up."""
        node = self.node
        logs = [(node.archive.bare, each) for task in node.tasks for each in node.training.exploration.logs_of(task.id)]
        return [*logs, *node.episodes("practice"), *node.episodes("world")]

    def examples(self) -> ExampleBank:
        """The solved cases that modules may search."""
        return ExampleBank(cases=())

    def with_new_examples(self, leader: TrainingCandidate) -> TrainingCandidate | None:
        """Make a copy of the leader that has the examples that it lacks. None if there are none."""
        return None


@dataclass(frozen=True)
class TrainingMethod:
    """The parts of training that a protocol picks."""

    proposer: Callable[[Project], Proposer]
    acceptance: Callable[[NodeState, AcceptanceRule | None], AcceptanceRule]
    practice: Callable[[NodeState], Practice]
    world_checks: WorldChecks
    #: If true, every node has one turn in each of `training.iterations`, and the router picks each task's harness.
    #: If false, the nodes share a budget of episodes, and each training task gets the harness of its node.
    takes_turns: bool
    #: Whether the router is offered the bare agent.
    offers_bare: bool = True


class NodeTrainer:
    def __init__(self, method: TrainingMethod, node: NodeState, parent: "NodeTrainer | None") -> None:
        self.node = node
        self.rule: AcceptanceRule = method.acceptance(node, parent.rule if parent else None)
        self._practice, self._propose = method.practice(node), method.proposer(node.project)
        self._sites = itertools.cycle(node.prompts)

    async def train(self, share: float) -> None:
        """Play rounds until the rule stops. A search may spend `share` of the episodes that are left."""
        self.node.budget = NodeBudget(self.node.archive, share, start=self.node.archive.episodes)
        self.rule.begin()
        idle_rounds = 0
        while await self.rule.goes_on(idle_rounds):
            leader, stuck = self.rule.leader(), idle_rounds > 0
            candidate = await self.rule.reused_candidate(leader)
            if candidate is None:
                await self._practice.play(leader, stuck=stuck)
                candidate = self._practice.with_new_examples(leader)
            if candidate is None:
                candidate = await self._proposed(leader, self._practice.to_show(leader, stuck=stuck))
                idle_rounds = 0 if candidate else idle_rounds + 1
            if candidate:
                await self.rule.judge(candidate, leader)
        await self.rule.finish()

    async def _proposed(self, leader: TrainingCandidate, fresh: Sequence[Episode]) -> TrainingCandidate | None:
        """Ask the proposer for a change to each call site in turn, until it has one."""
        for site in itertools.islice(self._sites, len(self.node.prompts) if fresh else 0):
            if candidate := await self._proposed_at(site, leader, fresh):
                return candidate
        return None

    async def _proposed_at(
        self, site: int, leader: TrainingCandidate, fresh: Sequence[Episode]
    ) -> TrainingCandidate | None:
        """Ask for a change to one site, and screen it. The proposer sees each candidate with only that site's parts."""
        node, examples = self.node, self._practice.examples()
        at_site = cache(lambda candidate: replace(candidate, harness=candidate.harness.at_site(site)))
        whole, bases = node.archive.candidates, [*map(at_site, self.rule.bases())]
        request = ProposalRequest(
            node=node.tree_node,
            tasks=node.tasks,
            site=site,
            prompts=node.prompts[site],
            analysis=node.training.analysis,
            leader=at_site(leader),
            bases=bases,
            history=[*map(at_site, self.rule.history())],
            result_of=lambda candidate: self.rule.result_of(whole[candidate.number]),
            fresh=fresh,
            episodes=[(at_site(by), episode) for by, episode in self._practice.readable()],
            examples=examples,
            screen=replace(self.rule.screen(examples, site), known=bases),
        )
        with node.training.period.step() as address:
            change = await self._propose(node.context, address.at(node=node.id), request)
        if change is None:
            return None
        old, base = change.base.harness, whole[change.base.number]
        new = request.with_examples(old, change.harness)
        harness, screened = base.harness.with_site(site, new), await request.screen(old, new)
        summary = change.summary or describe_change(base.harness, harness)
        return node.add_candidate(
            base, harness, "proposal", summary, screened, read=request.shown, evidence=change.evidence
        )
