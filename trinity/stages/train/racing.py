"""The search's rule of acceptance: race each candidate against the leader, and keep whichever is likely the better."""

from collections.abc import Sequence

from trinity.core.data import interleave, seed_for
from trinity.core.text import clip, counted
from trinity.harness.export import baseline_of
from trinity.harness.module import Harness, describe_change, patched
from trinity.ledger.records.training import BUDGET_SPENT, CandidateReport, Delivery, Origin
from trinity.stages.train.archive import TrainingCandidate
from trinity.stages.train.loop import AcceptanceRule
from trinity.stages.train.screening import Screened
from trinity.stages.train.state import Match, NodeState

#: By default there is one proposal for this many episodes, up to a limit.
EPISODES_A_PROPOSAL, MOST_PROPOSALS = 18, 200
#: The search ends when this many proposals gained less than a point together, or after this many idle rounds.
_PATIENCE, _WORTH_GOING_ON, _MOST_IDLE_ROUNDS = 40, 0.01, 3
#: The episodes that one race is planned for, at most. A race for more examples is short: they seldom harm, and no
#: race could afford to show how little they add.
_RACE_EPISODES, _EXAMPLES_RACE_EPISODES = 100, 6
_LEAST_BATCH, _MOST_RIVALS = 4, 8

# The remaining constants are leads, in standard errors.
#: A race ends at these. They are lenient, because later episodes keep testing every change and can still undo it.
_AHEAD, _BEHIND = 0.5, -0.3
#: A change that is worth this much is merged into the leader.
_PROMISING = 0.3
#: A harness is delivered if it leads the incumbent by this much.
_DELIVERED = 0.6
#: The lead over the incumbent that needs no more confirming, and the lead over every rival that ends the search.
_SAFE, _SETTLED = 1.5, 2.5


def default_proposals(episodes: int) -> int:
    return min(max(episodes // EPISODES_A_PROPOSAL, 1), MOST_PROPOSALS)


class RacingRule(AcceptanceRule):
    def __init__(self, node: NodeState, parent: AcceptanceRule | None) -> None:
        super().__init__(node, parent)
        #: By task, the hash of the harness that the user runs today.
        self._served = {task: baseline_of(node.project, task).without_skill().id for task in node.task_ids}
        self._inheritable: list[Harness] = []
        #: The leader at the time of each proposal.
        self._leaders: list[TrainingCandidate] = []
        self._surplus_is_set = False
        self._ending = BUDGET_SPENT

    def begin(self) -> None:
        export = self.node.training.export
        self._inheritable = [each.harness for each in export.routing.candidates] if export else []
        self._inheritable += [self.parent.delivered().harness] if self.parent else []
        self._leaders, self._surplus_is_set = [], False

    async def goes_on(self, idle_rounds: int) -> bool:
        node, budget = self.node, self.node.budget
        allowance, most = await node.training.period.allowance(), node.project.training.max_proposals
        budget.episodes = round(budget.share * (allowance - budget.start))
        if most is None:
            budget.proposals = default_proposals(budget.episodes)
        else:
            budget.proposals = max(round(most * budget.episodes / max(allowance, 1)), 1)
        if ending := self._reason_to_end(idle_rounds):
            self._ending = ending
            return False
        # All the rounds that lead up to one proposal share its surplus.
        if not self._surplus_is_set:
            budget.surplus, self._surplus_is_set = self._episodes_a_proposal() - len(node.race_cases), True
        return True

    def leader(self) -> TrainingCandidate:
        return self.node.standings.ranked()[0]

    async def reused_candidate(self, leader: TrainingCandidate) -> TrainingCandidate | None:
        return await self._inherited() or self._recombined(leader)

    def bases(self) -> Sequence[TrainingCandidate]:
        return self.node.standings.candidates

    def history(self) -> Sequence[TrainingCandidate]:
        return [each for each in self.node.archive.candidates if each.tasks >= self.node.task_ids]

    def result_of(self, candidate: TrainingCandidate) -> str:
        assert candidate.parent is not None
        standings = self.node.standings
        lead, gain = (standings.ranking.lead(candidate.number, other) for other in (candidate.parent.number, 0))
        return (
            f"An estimated {100 * lead.mean:+.1f} (standard error {100 * lead.error:.1f}) points over its parent and "
            f"{100 * gain.mean:+.1f} over the bare agent, at {standings.cost(candidate):.1f} times the tokens, after "
            f"{standings.episodes(candidate)} episodes."
        )

    async def judge(self, candidate: TrainingCandidate, leader: TrainingCandidate) -> None:
        assert candidate.parent is not None
        if candidate.problem:
            await self._record(candidate, f"is rejected: {candidate.problem}")
        else:
            # Races prefer cases whose results vary, and those are the ones that the leader's changes fixed. A proposal
            # from another parent would only lose there, so it races that parent, on cases drawn without looking.
            is_branch = candidate.origin == "proposal" and candidate.parent is not leader
            rival = candidate.parent if is_branch else leader
            await self._race(candidate, rival, blind=is_branch)
            (lead, error), episodes = (
                self.node.standings.lead(candidate, rival),
                self.node.standings.episodes(candidate),
            )
            outcome = f"{100 * lead:+.1f} points against candidate {rival.number}, after {counted(episodes, 'episode')}"
            await self._record(candidate, outcome, episodes=episodes, rival=rival.number, lead=lead, error=error)
        if candidate.origin == "proposal":
            self._leaders.append(leader)
            self._surplus_is_set = False

    async def finish(self) -> None:
        """Spend the reserve on whether the leader beats the incumbent, and then on its closest rivals."""
        node, incumbent = self.node, self._incumbent()
        node.context.progress.say(f"{node.id}: the search ends: {self._ending}")
        most = max(node.budget.reserve, min(node.budget.left, _RACE_EPISODES))
        end = node.archive.episodes + most
        while node.budget.left and node.archive.episodes < end:
            standings = node.standings
            leader, *others = standings.ranked()
            if leader is not incumbent and standings.lead(leader, incumbent).z < _SAFE:
                others = [incumbent]
            leads = {each: standings.lead(leader, each) for each in others[:_MOST_RIVALS]}
            rival = min((each for each in leads if leads[each].error), key=lambda each: leads[each].z, default=None)
            if rival is None or leads[rival].z > _SETTLED:
                return
            less_played, more_played = sorted([leader, rival], key=standings.episodes)
            if not await self._play_batch(less_played, more_played, most // 16, blind=False):
                return

    def delivered(self) -> TrainingCandidate:
        """The best candidate that is likely to beat the incumbent, or else the incumbent."""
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
        chosen = {task: self.delivered_to(task) for task in tasks}
        return [
            Delivery(
                node=self.node.id,
                tasks=tuple(task for task in tasks if chosen[task] is each),
                candidate=each.number,
                harness=each.harness.label,
                gain=self.node.standings.ranking.lead(each.number, 0).mean,
                ending=self._ending,
            )
            for each in dict.fromkeys(chosen.values())
        ]

    def _reason_to_end(self, idle_rounds: int) -> str | None:
        budget, leaders = self.node.budget, self._leaders
        if budget.spare <= 0 or len(leaders) >= budget.proposals:
            return BUDGET_SPENT
        if idle_rounds >= _MOST_IDLE_ROUNDS:
            return "practice shows no new loss, or nothing new was proposed"
        if (
            len(leaders) >= _PATIENCE
            and self.node.standings.lead(self.leader(), leaders[-_PATIENCE]).mean < _WORTH_GOING_ON
        ):
            return f"the last {_PATIENCE} proposals gained nothing"
        return None

    def _episodes_a_proposal(self) -> int:
        """The spare episodes, shared equally among the proposals that are still to be raced."""
        return self.node.budget.spare // (self.node.budget.proposals - len(self._leaders))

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

    def _recombined(self, leader: TrainingCandidate) -> TrainingCandidate | None:
        """Enter the leader with a promising change from another line, or without one that is not worth its price."""
        standings = self.node.standings
        known = {each.harness.id for each in standings.candidates}
        for each in standings.candidates:
            if each.parent is None or each.origin not in ("proposal", "inherit") or not standings.episodes(each):
                continue
            worth = standings.ranking.worth(each.number)
            net = worth.mean - standings.price(each) + standings.price(each.parent)
            origin: Origin
            if each.number in leader.changes and net <= 0:
                origin, harness = "prune", patched(leader.harness, each.harness, each.parent.harness)
            elif each.number not in leader.changes and net > _PROMISING * worth.error > 0:
                origin, harness = "merge", patched(leader.harness, each.parent.harness, each.harness)
            else:
                continue
            if harness and harness.id not in known:
                summary = f"{describe_change(leader.harness, harness)} (the change of candidate {each.number})"
                return self.node.add_candidate(
                    leader, harness, origin, summary, Screened(reach=each.reach), read=each.seen, toggled={each.number}
                )
        return None

    async def _race(self, candidate: TrainingCandidate, rival: TrainingCandidate, *, blind: bool) -> None:
        """Play batches until one of the two is likely ahead, for at most three times the planned episodes."""
        node, most = self.node, _EXAMPLES_RACE_EPISODES if candidate.origin == "examples" else _RACE_EPISODES
        planned = max(min(self._episodes_a_proposal(), most), 1)
        end = node.archive.episodes + 3 * planned
        while node.archive.episodes < end and node.budget.spare > 0:
            if not await self._play_batch(candidate, rival, planned // 4, blind=blind):
                return
            if not _BEHIND < node.standings.lead(candidate, rival).z < _AHEAD:
                return

    async def _play_batch(
        self, candidate: TrainingCandidate, rival: TrainingCandidate, size: int, *, blind: bool
    ) -> bool:
        """Play a few cases on which the two can differ, and return whether there was any."""
        node, standings, size = self.node, self.node.standings, max(size, _LEAST_BATCH)
        seed = seed_for(node.project.seed, node.archive.episodes)
        cases = standings.cases_to_race(candidate, rival, size, seed, blind=blind)
        if node.budget.needs_worlds:
            drawn = (
                standings.cases_to_race(candidate, rival, size, seed, blind=blind, world=each) for each in node.worlds
            )
            cases += interleave(*drawn)[: min(size, node.budget.left_for_worlds // 2)]
        # The rival's earlier results stand in for it, unless it has fewer of them or nobody has played the case.
        has_fewer = standings.episodes(rival) < standings.episodes(candidate)
        matches: list[Match] = []
        for spec in cases:
            matches.append((candidate, spec))
            if has_fewer or not standings.has_result(spec):
                matches.append((rival, spec))
        return bool(await node.play_within_budget(matches))

    async def _record(self, candidate: TrainingCandidate, outcome: str, **race: float) -> None:
        assert candidate.parent is not None
        context, standings, leader = self.node.context, self.node.standings, self.leader()
        # The test plays the bare agent and the leader equally often, so it costs the mean of the two.
        context.budget.scale_test_reserve((1 + standings.cost(leader)) / 2)
        context.progress.say(
            f"{self.node.id}: candidate {candidate.number} ({clip(candidate.summary, 80)}) {clip(outcome, 200)}"
        )
        report = CandidateReport(
            number=candidate.number,
            node=self.node.id,
            parent=candidate.parent.number,
            origin=candidate.origin,
            summary=candidate.summary,
            harness=candidate.harness.model_copy(update={"examples": None}),
            harness_id=candidate.harness.id,
            problem=candidate.problem,
            leader=leader.number,
            leader_gain=standings.ranking.lead(leader.number, 0).mean,
        )
        address = context.address.at(candidate=candidate.number)
        await context.journal.record("candidate", address, report.model_copy(update=race).as_json())
