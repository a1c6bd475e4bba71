"""The search's rule of acceptance: race each candidate against the leader, and keep whichever is likely the better."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import NormalDist

from trinity.core.text import clip, counted
from trinity.harness.export import baseline_of
from trinity.harness.module import Harness, Module, changed_parts, describe_change, harness_of, parts_of, patched
from trinity.ledger.records.training import BUDGET_SPENT, CandidateReport, Delivery, Origin
from trinity.stages.train.archive import TrainingCandidate
from trinity.stages.train.loop import AcceptanceRule, ProposalTerms
from trinity.stages.train.pruning import PAIRS_A_PART, Pruning
from trinity.stages.train.races import Races
from trinity.stages.train.screening import Screened
from trinity.stages.train.solved import solved_cases
from trinity.stages.train.state import NodeState
from trinity.stages.train.stopping import likely_gain, price_of
from trinity.stages.train.world_choice import task_due_a_world

#: By default there is one proposal for this many episodes, up to a limit.
EPISODES_A_PROPOSAL, MOST_PROPOSALS = 18, 200
_MOST_IDLE_ROUNDS, _MOST_RIVALS = 3, 8
#: The episodes that one race is planned for, at most.
_RACE_EPISODES = 100
#: A race may cost this share of what writing the candidate did, but no more than the other share of the spare episodes.
_SHARE_OF_WRITING, _MOST_OF_SPARE = 0.5, 0.12
#: An author's trials of one proposal may pay for this many episodes.
_MOST_TRIED = 8
#: The estimate of the delivered gain rests on at least this many episodes of each side, if the budget allows.
_LEAST_FOR_ESTIMATE = 24
#: One more batch is taken to remove this share of the loss that is expected from choosing the wrong one of two.
_SHARE_LEARNT = 0.25

# The remaining constants are leads, in standard errors.
#: A change that is worth this much is merged into the leader.
_PROMISING = 0.3
#: A harness is delivered if it leads the incumbent by this much.
_DELIVERED = 0.6
#: The lead over the incumbent that needs no more confirming.
_SAFE = 1.5


def default_proposals(episodes: int, drafts: int) -> int:
    """Drafts count as proposals, and even the smallest budget gets all of them."""
    return min(max(episodes // EPISODES_A_PROPOSAL, drafts, 1), MOST_PROPOSALS)


class RacingRule(AcceptanceRule):
    def __init__(self, node: NodeState, parent: AcceptanceRule | None) -> None:
        super().__init__(node, parent)
        #: By task, the hash of the harness that the user runs today.
        self._served = {task: baseline_of(node.project, task).without_skill().id for task in node.task_ids}
        self._races = Races(node)
        self._inheritable: list[Harness] = []
        #: By the node of another branch, its modules that serve a capability on this node's path.
        self._borrowable: dict[str, list[Module]] = {}
        #: The proposals of this run of rounds, and the leader at the time of each that was not a draft.
        self._proposals = 0
        self._leaders: list[TrainingCandidate] = []
        self._ending = BUDGET_SPENT
        self._pruned: TrainingCandidate | None = None

    def begin(self) -> None:
        export = self.node.training.export
        self._inheritable = [each.harness for each in export.routing.candidates] if export else []
        self._inheritable += [self.parent.delivered().harness] if self.parent else []
        self._borrowable = self._learnt_elsewhere()
        self._proposals, self._leaders, self._pruned = 0, [], None

    async def goes_on(self, idle_rounds: int) -> bool:
        node, budget = self.node, self.node.budget
        allowance, most = await node.training.period.allowance(), node.project.training.max_proposals
        budget.episodes = round(budget.share * (allowance.episodes - budget.start))
        budget.concurrency = allowance.concurrency
        if most is None:
            budget.proposals = default_proposals(budget.episodes, node.project.drafts)
        else:
            budget.proposals = max(round(most * budget.episodes / max(allowance.episodes, 1)), 1)
        if ending := await self._reason_to_end(idle_rounds):
            self._ending = ending
        return not ending

    def terms(self) -> ProposalTerms:
        """The search opens with drafts, unless it has inherited something that only needs refining."""
        node, allowance = self.node, min(_MOST_TRIED, self._planned() // 2)
        if not node.budget.asked and not self._has_proposed() and self._is_far_from_done():
            return ProposalTerms(drafts=min(node.project.drafts, node.budget.proposals), allowance=allowance)
        return ProposalTerms(price=100 * self._price_of_proposal(), allowance=allowance)

    def leader(self) -> TrainingCandidate:
        return self.node.standings.ranked()[0]

    async def reused_candidate(self, leader: TrainingCandidate) -> TrainingCandidate | None:
        return await self._inherited() or await self._borrowed(leader) or self._recombined(leader)

    def bases(self) -> Sequence[TrainingCandidate]:
        return [each for each in self.node.standings.candidates if each not in self.node.archive.disqualified]

    def history(self) -> Sequence[TrainingCandidate]:
        return [each for each in self.node.archive.candidates if each.tasks >= self.node.task_ids]

    def result_of(self, candidate: TrainingCandidate) -> str:
        assert candidate.parent is not None
        standings = self.node.standings
        if problem := self.node.archive.disqualified.get(candidate):
            return f"Rejected: {problem}."
        lead, gain = (standings.ranking.lead(candidate.number, other) for other in (candidate.parent.number, 0))
        return (
            f"An estimated {100 * lead.mean:+.1f} (standard error {100 * lead.error:.1f}) points over its parent and "
            f"{100 * gain.mean:+.1f} over the bare agent, at {standings.cost(candidate):.1f} times the tokens, after "
            f"{standings.episodes(candidate)} episodes."
        )

    async def judge(self, candidate: TrainingCandidate, leader: TrainingCandidate) -> None:
        assert candidate.parent is not None
        # Races prefer cases whose results vary, and those are the ones that the leader's changes fixed. A proposal
        # from another parent would only lose there, so it races that parent, on cases drawn without looking.
        is_branch = candidate.origin == "proposal" and candidate.parent is not leader
        rival = candidate.parent if is_branch else leader
        if not candidate.problem and self.node.archive.worlds_among(candidate.read):
            await self._races.race_in_worlds(candidate)
        elif not candidate.problem:
            await self._races.race(candidate, rival, self._planned(), blind=is_branch)
        await self._record(candidate, rival)
        if candidate.origin == "proposal":
            self._leaders.append(leader)
            self._proposals += 1

    async def judge_drafts(self, drafts: Sequence[TrainingCandidate], leader: TrainingCandidate) -> None:
        """Narrow drafts may be merged, so each has a race of its own. The others compete, in halving rounds."""
        planned, broad = self._planned(), []
        for each in (each for each in drafts if not each.problem):
            if self.node.archive.worlds_among(each.read):
                await self._races.race_in_worlds(each)
            elif (await self._races.check(each)).is_narrow:
                await self._races.race(each, leader, planned, blind=True)
            else:
                broad.append(each)
        if len(broad) > 1:
            await self._races.halve(broad, leader, planned)
        best = next((each for each in self.node.standings.ranked() if each in broad), next(iter(broad), None))
        if best and abs(self.node.standings.lead(best, leader).z) < _DELIVERED:
            await self._races.race(best, leader, planned, blind=True)
        for each in drafts:
            await self._record(each, leader)
        self._proposals += len(drafts)

    async def finish(self) -> None:
        """Make surer of the choice, and then take out the parts that do not earn their place."""
        node, incumbent = self.node, self._incumbent()
        node.context.progress.say(f"{node.id}: the search ends: {self._ending}")
        await self._confirm(incumbent)
        best, pruning = self.delivered(), Pruning(node, self._races, self._record)
        parts = [name for name in changed_parts(incumbent.harness, best.harness) if name in parts_of(best.harness)]
        while len(parts_of(best.harness)) > 1 and (smaller := await pruning.without_one_part(best, parts)):
            self._pruned = best = smaller
        self._pruned, node.training.learnt[node.id] = best, best.harness

    def delivered(self) -> TrainingCandidate:
        """The best candidate that is likely to beat the incumbent, or else the incumbent."""
        if self._pruned:
            return self._pruned
        standings, incumbent, bare = self.node.standings, self._incumbent(), self.node.archive.bare
        leads = ((each, standings.lead(each, incumbent)) for each in standings.ranked())
        best = next((each for each, lead in leads if lead.mean > 0 and lead.z >= _DELIVERED), incumbent)
        return best if best is self._served_candidate() or standings.lead(best, bare).mean > 0 else bare

    def delivered_to(self, task: str) -> TrainingCandidate:
        """The delivered candidate, unless it changed nothing in this task's practice and so never raced there."""
        best = self.delivered()
        affects_task = task in self.node.standings.ranking.differs_on(best.number, 0)
        return best if affects_task or best.harness.id == self._served[task] else self.node.archive.bare

    def deliveries(self, tasks: Sequence[str]) -> list[Delivery]:
        chosen, standings = {task: self.delivered_to(task) for task in tasks}, self.node.standings
        return [
            Delivery(
                node=self.node.id,
                tasks=tuple(task for task in tasks if chosen[task] is each),
                candidate=each.number,
                harness=each.harness.label,
                gain=standings.gain(each).mean,
                error=standings.gain(each).error,
                ending=self._ending,
            )
            for each in dict.fromkeys(chosen.values())
        ]

    def gains(self) -> dict[int, float]:
        own = [each.number for each in self.node.standings.candidates if each.node == self.node.id]
        return dict(zip(own, self.node.standings.ranking.gains(own), strict=True))

    async def _reason_to_end(self, idle_rounds: int) -> str | None:
        budget, standings, leader = self.node.budget, self.node.standings, self.leader()
        if budget.stopped:
            return budget.stopped
        if budget.spare <= 0 or self._proposals >= budget.proposals:
            # A merge needs no proposer, and drafts that were written side by side have had no chance of one.
            return None if budget.spare > 0 and self._recombination(leader) else BUDGET_SPENT
        if idle_rounds >= _MOST_IDLE_ROUNDS:
            return "practice shows no new loss, or nothing new was proposed"
        if not self._proposals or self._recombination(leader):
            return None
        if await task_due_a_world(self.node, leader, stuck=idle_rounds > 0):
            return None
        gains = [standings.lead(new, old).mean for old, new in pairwise([*self._leaders, leader])]
        # More practice or a world may yet break a leader that looks finished, and its results cannot say how often.
        looks_finished = self.node.wins_practice(leader) or not standings.has_lost(leader)
        lost = 1 - standings.success(self.node.archive.bare if looks_finished else leader)
        likely = max(
            likely_gain(gains, lost, has_kept=leader is not self._incumbent()),
            likely_gain(gains, standings.lost_in_worlds(leader), has_kept=False),
        )
        price = self._price_of_proposal()
        if likely >= price:
            return None
        return f"another proposal would likely gain {100 * likely:.2g} points, and has to gain {100 * price:.2g} to pay"

    def _is_far_from_done(self) -> bool:
        """Whether the leader is bare, or came from other nodes and fixes under half of the bare agent's losses here."""
        standings, leader, bare = self.node.standings, self.leader(), self.node.archive.bare
        fixes_little = 2 * (1 - standings.success(leader)) > 1 - standings.success(bare)
        return leader is bare or (self.node.training.export is None and fixes_little)

    def _has_proposed(self) -> bool:
        return any(each.origin == "proposal" for each in self.node.own_candidates)

    def _episodes_a_proposal(self) -> int:
        """The spare episodes, shared equally among the proposals that are still to be raced."""
        return self.node.budget.spare // max(self.node.budget.proposals - self._proposals, 1)

    def _planned(self) -> int:
        """The episodes that the next race is planned for. A candidate that was expensive to write gets more."""
        for_writing = min(_SHARE_OF_WRITING * self.node.writing_cost(), _MOST_OF_SPARE * self.node.budget.spare)
        return max(min(max(self._episodes_a_proposal(), round(for_writing)), _RACE_EPISODES), 1)

    def _price_of_proposal(self) -> float:
        """A race is priced at the usual length at most: a longer one only spends what would be left over."""
        writing = self.node.writing_cost()
        return self._price(writing + min(self._planned(), max(EPISODES_A_PROPOSAL, _SHARE_OF_WRITING * writing)))

    def _price(self, episodes: float) -> float:
        return price_of(episodes, self.node.budget.episodes, self.node.project.training.budget_price)

    async def _confirm(self, incumbent: TrainingCandidate) -> None:
        """Test the leader against the incumbent, and then against its closest rivals, for as long as that pays."""
        node, budget = self.node, self.node.budget
        parts = len(parts_of(self.leader().harness))
        for_pruning = min(PAIRS_A_PART * parts * (parts > 1), budget.left // 2)
        most = min(max(budget.reserve, _RACE_EPISODES), budget.left - for_pruning)
        end, size = node.archive.paid + most, self._races.batch_size(most // 2)
        while node.archive.paid < end:
            standings = node.standings
            leader, *others = standings.ranked()
            is_anchored = min(map(standings.episodes, (leader, incumbent))) >= _LEAST_FOR_ESTIMATE
            if leader is not incumbent and (standings.lead(leader, incumbent).z < _SAFE or not is_anchored):
                rival = incumbent
            else:
                regrets = {each: _regret(*standings.lead(leader, each)) for each in others[:_MOST_RIVALS]}
                rival = max(regrets, key=regrets.__getitem__, default=leader)
                if _SHARE_LEARNT * regrets.get(rival, 0) <= self._price(size):
                    return
            less_played, more_played = sorted([leader, rival], key=standings.episodes)
            if not await self._races.play_batch([less_played], more_played, size, blind=not is_anchored):
                return

    def _incumbent(self) -> TrainingCandidate:
        """The candidate to beat: what the user runs today, or else what the node inherited, or else the bare agent."""
        inherited = self._served_candidate() or (self.parent.delivered() if self.parent else None)
        return inherited if inherited and inherited in self.bases() else self.node.archive.bare

    def _served_candidate(self) -> TrainingCandidate | None:
        """The harness that all these tasks are served today, if there is one and it has raced."""
        return next((each for each in self.bases()[1:] if {each.harness.id} == {*self._served.values()}), None)

    async def _inherited(self) -> TrainingCandidate | None:
        """Enter the next harness of the export or the parent that has no results on these tasks yet."""
        while self._inheritable:
            harness, bare = self._inheritable.pop(0), self.node.archive.bare
            if all(each.harness.id != harness.id for each in self.bases()):
                screened = await self.screen(harness.examples)(bare.harness, harness)
                return self.node.add_candidate(bare, harness, "inherit", harness.label, screened)
        return None

    def _learnt_elsewhere(self) -> dict[str, list[Module]]:
        node, path = self.node, self.node.tree_nodes[-1].id.split(">")[1:]
        return {
            source: [each for each in harness.modules if each.node.rpartition(">")[2] in path]
            for source, harness in node.training.learnt.items()
            if not f"{node.id}>".startswith(f"{source}>")
            and all(each.learnt_at != source for each in node.own_candidates)
        }

    async def _borrowed(self, leader: TrainingCandidate) -> TrainingCandidate | None:
        """Add to the leader what the next other branch learnt for this node's capabilities."""
        node, own = self.node, parts_of(leader.harness)
        while self._borrowable:
            modules = self._borrowable.pop(source := next(iter(self._borrowable)))
            if new := {each.name: each for each in modules if each.name not in own}:
                harness = harness_of(own | new, leader.harness.examples or solved_cases(node))
                screened = await self.screen(harness.examples)(leader.harness, harness)
                summary = f"{describe_change(leader.harness, harness)}, from {source}"
                return node.add_candidate(leader, harness, "inherit", summary, screened, learnt_at=source)
        return None

    def _recombination(self, leader: TrainingCandidate) -> tuple[TrainingCandidate, Origin, Harness] | None:
        """A promising change of another line to merge into the leader, or one to prune that is not worth its price."""
        standings = self.node.standings
        known, can_gain = {each.harness.id for each in standings.candidates}, not standings.has_won_all(leader)
        for each in self.bases():
            if each.parent is None or each.origin not in ("proposal", "inherit") or not self.node.archive.results[each]:
                continue
            worth = standings.ranking.worth(each.number)
            net = worth.mean - standings.price(each) + standings.price(each.parent)
            origin: Origin
            if each.number in leader.changes and net <= 0:
                origin, harness = "prune", patched(leader.harness, each.harness, each.parent.harness)
            elif can_gain and each.number not in leader.changes and net > _PROMISING * worth.error > 0:
                origin, harness = "merge", patched(leader.harness, each.parent.harness, each.harness)
            else:
                continue
            if harness and harness.id not in known:
                return each, origin, harness
        return None

    def _recombined(self, leader: TrainingCandidate) -> TrainingCandidate | None:
        if (found := self._recombination(leader)) is None:
            return None
        change, origin, harness = found
        summary = f"{describe_change(leader.harness, harness)} (the change of candidate {change.number})"
        return self.node.add_candidate(
            leader, harness, origin, summary, Screened(reach=change.reach), read=change.seen, toggled={change.number}
        )

    async def _record(self, candidate: TrainingCandidate, rival: TrainingCandidate | None = None) -> None:
        """Tell the user and the ledger how a candidate did against its rival, which by default is its parent."""
        assert candidate.parent is not None
        context, standings, leader = self.node.context, self.node.standings, self.leader()
        report = CandidateReport(
            number=candidate.number,
            node=self.node.id,
            parent=candidate.parent.number,
            origin=candidate.origin,
            summary=candidate.summary,
            harness=candidate.harness.model_copy(update={"examples": None}),
            harness_id=candidate.harness.id,
            problem=candidate.problem or self.node.archive.disqualified.get(candidate),
            episodes=sum(each.candidate is candidate for each in standings.results(candidate)),
            learnt_at=candidate.learnt_at,
            leader=leader.number,
            leader_gain=standings.ranking.lead(leader.number, 0).mean,
        )
        outcome = f"is rejected: {report.problem}"
        if not report.problem:
            lead, error = standings.lead(candidate, rival := rival or candidate.parent)
            report = report.model_copy(update={"rival": rival.number, "lead": lead, "error": error})
            outcome = _outcome(standings.differences(candidate, rival), lead, rival.number)
        # The test plays the bare agent and the leader equally often, so it costs the mean of the two.
        context.budget.scale_test_reserve((1 + standings.cost(leader)) / 2)
        context.progress.say(
            f"{self.node.id}: candidate {candidate.number} ({clip(candidate.summary, 80)}) {clip(outcome, 200)}"
        )
        await context.journal.record("candidate", context.address.at(candidate=candidate.number), report.as_json())


def _outcome(differences: Sequence[float], lead: float, rival: int) -> str:
    """A short race gives a timid estimate, which would misstate a large gain. Counts cannot."""
    if not differences:
        return f"has played no case beside candidate {rival}"
    better, worse = sum(each > 0 for each in differences), sum(each < 0 for each in differences)
    place = "level with" if not (better or worse) else "ahead of" if lead > 0 else "behind"
    return (
        f"is {place} candidate {rival}, with {better} better and {worse} worse of {counted(len(differences), 'case')}"
    )


def _regret(lead: float, error: float) -> float:
    """What is expected to be lost by choosing a candidate with this estimated lead, since it may be the worse one."""
    return error * NormalDist().pdf(lead / error) - lead * NormalDist().cdf(-lead / error) if error else 0
