"""The training loop of one node, and the interfaces of the parts that a protocol picks for it.

In each round the best candidate so far, the *leader*, practises. A *proposer* reads its losses and makes a new
candidate, the screen checks that without a model, and the *rule of acceptance* decides whether it takes the lead. A
search opens with several whole *drafts* in one round.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from trinity.config.project import Project
from trinity.core.concurrency import together
from trinity.core.model import Address
from trinity.harness.examples import ExampleBank
from trinity.harness.module import describe_change
from trinity.ledger.records.episodes import Episode
from trinity.ledger.records.training import Change, Delivery
from trinity.stages.train.archive import TrainingCandidate
from trinity.stages.train.own_trials import OwnTrials
from trinity.stages.train.proposers import ProposalRequest, ProposedChange, Proposer
from trinity.stages.train.screening import Screen
from trinity.stages.train.state import NodeBudget, NodeState, PlayedEpisode
from trinity.stages.train.worlds.creator import WorldChecks


class ProposalTerms(NamedTuple):
    #: How many drafts to ask for side by side. With 0, it is one change.
    drafts: int = 0
    #: The points that a proposal has to gain to be worth its cost.
    price: float = 0
    #: The episodes that a proposer's own trials may pay for.
    allowance: int = 0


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

    def terms(self) -> ProposalTerms:
        """What to ask of the proposer in this round."""
        return ProposalTerms()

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

    async def judge_drafts(self, drafts: Sequence[TrainingCandidate], leader: TrainingCandidate) -> None:
        for each in drafts:
            await self.judge(each, leader)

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

    def gains(self) -> dict[int, float]:
        """For the stage's record: a search's last estimate of the gain of each of this node's candidates."""
        return {}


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

    async def for_drafts(self, leader: TrainingCandidate, count: int) -> list[list[Episode]]:
        """Let the leader practise, and return the episodes to put before the author of each draft."""
        await self.play(leader, stuck=False)
        return [self.to_show(leader, stuck=False) for _ in range(count)]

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
        #: The call sites take turns, and this counts them.
        self._turn = 0

    async def train(self, share: float) -> None:
        """Play rounds until the rule stops. A search may spend `share` of the episodes that are left."""
        self.node.budget = NodeBudget(self.node.archive, share, start=self.node.archive.paid)
        self.rule.begin()
        idle_rounds = 0
        while await self.rule.goes_on(idle_rounds):
            leader, stuck = self.rule.leader(), idle_rounds > 0
            if candidate := await self.rule.reused_candidate(leader):
                await self.rule.judge(candidate, leader)
            elif not stuck and (count := self.rule.terms().drafts):
                drafts = await self._proposed(leader, await self._practice.for_drafts(leader, count), drafting=True)
                await self.rule.judge_drafts(drafts, leader)
                idle_rounds = 0 if drafts else 1
            else:
                await self._practice.play(leader, stuck=stuck)
                if (candidate := self._practice.with_new_examples(leader)) is None:
                    proposed = await self._proposed(leader, [self._practice.to_show(leader, stuck=stuck)])
                    candidate, idle_rounds = next(iter(proposed), None), 0 if proposed else idle_rounds + 1
                if candidate:
                    await self.rule.judge(candidate, leader)
        await self.rule.finish()

    async def _proposed(
        self, leader: TrainingCandidate, evidence: Sequence[Sequence[Episode]], *, drafting: bool = False
    ) -> list[TrainingCandidate]:
        """Ask for one change for each list of episodes, side by side, and screen them in order."""
        node, budget, authors = self.node, self.node.budget, self.node.context.authors
        if not (evidence := [*filter(None, evidence)]):
            return []
        tokens, paid = authors.tokens, node.archive.paid
        with node.training.period.step() as address:
            answers = await together(
                self._ask(address.at(node=node.id), leader, fresh, draft * drafting, self._turn + draft - 1)
                for draft, fresh in enumerate(evidence, 1)
            )
        budget.asked, budget.author_tokens = budget.asked + len(answers), budget.author_tokens + authors.tokens - tokens
        requests = [request for asked, _ in answers for request in asked]
        self._turn += len(requests)
        for episode in (each for request in requests for each in request.trials.played):
            node.archive.pay_for(episode)
        node.show_progress(paid)
        # It takes the authors of all call sites to end the search. After drafts, no author has seen a result yet.
        if not drafting and len(requests) == len(node.prompts) and all(each.stopped for each in requests):
            budget.stopped = requests[-1].stopped[-1]
        return [await self._screened(asked[-1], change) for asked, change in answers if change]

    async def _ask(
        self, address: Address, leader: TrainingCandidate, fresh: Sequence[Episode], draft: int, turn: int
    ) -> tuple[list[ProposalRequest], ProposedChange | None]:
        """Ask for a change to each call site in turn, until the proposer has one."""
        sites, asked = [*self.node.prompts], list[ProposalRequest]()
        for site in (sites[(turn + place) % len(sites)] for place in range(len(sites))):
            asked.append(request := self._request(site, leader, fresh, draft))
            scopes = {"site": site} if len(sites) > 1 else {}
            scopes |= {"draft": draft} if draft else {}
            if change := await self._propose(self.node.context, address.at(**scopes), request):
                return asked, change
        return asked, None

    def _request(self, site: int, leader: TrainingCandidate, fresh: Sequence[Episode], draft: int) -> ProposalRequest:
        """The proposer sees each candidate with only the parts of one site."""
        node, examples, terms = self.node, self._practice.examples(), self.rule.terms()
        at_site = cache(lambda candidate: replace(candidate, harness=candidate.harness.at_site(site)))
        whole, bases = node.archive.candidates, [*map(at_site, self.rule.bases())]
        return ProposalRequest(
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
            episodes_of=lambda candidate: node.latest(whole[candidate.number], "practice", "world"),
            examples=examples,
            screen=replace(self.rule.screen(examples, site), known=bases),
            trials=OwnTrials(node, leader.harness, site, terms.allowance),
            worlds=[each.about for each in node.worlds if each.held_out and each.about],
            draft=draft,
            price=terms.price,
        )

    async def _screened(self, request: ProposalRequest, change: ProposedChange) -> TrainingCandidate:
        node, old = self.node, change.base.harness
        base, new = node.archive.candidates[change.base.number], request.with_examples(old, change.harness)
        # Drafts are written side by side, so two may be the same.
        known = [replace(each, harness=each.harness.at_site(request.site)) for each in self.rule.bases()]
        harness, screened = (
            base.harness.with_site(request.site, new),
            await replace(request.screen, known=known)(old, new),
        )
        summary = change.summary or describe_change(base.harness, harness)
        return node.add_candidate(
            base, harness, "proposal", summary, screened, read=request.shown, evidence=change.evidence
        )
