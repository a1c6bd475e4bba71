"""The search at one node: round after round, find a fresh loss, get a candidate, and race it against the leader."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from trinity.core.text import clip, counted
from trinity.harness.examples import ExampleBank, SolvedCase
from trinity.harness.export import baseline_of
from trinity.harness.module import Harness
from trinity.harness.patches import describe_change
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.episodes import Analysis, Episode, Exploration, Node, own_prompt_of
from trinity.ledger.records.training import CandidateReport, Origin
from trinity.runtime.context import Context
from trinity.runtime.dry_run import DryRun
from trinity.stages.train.archive import Archive, TrainingCandidate
from trinity.stages.train.legs import Leg
from trinity.stages.train.proposers.dossier import Dossier, Suggest
from trinity.stages.train.screening import Screen
from trinity.stages.train.search.node_worlds import NodeWorlds
from trinity.stages.train.search.practice import Practice, specs_of
from trinity.stages.train.search.racing import Track
from trinity.stages.train.search.recombination import recombinations
from trinity.stages.train.standings import Standings
from trinity.stages.train.worlds.builder import WorldBuilder

#: By default there is one proposal for this many episodes, and no more than a limit.
EPISODES_A_PROPOSAL, MOST_PROPOSALS = 18, 200
_CONFIRMING_SHARE, _MOST_CONFIRMING, _MOST_SHARE = 0.1, 400, 100
#: More examples seldom harm, and no race could afford to show how little they add.
_EXAMPLES_SHARE = 6
#: The search ends when this many proposals gained less than this together, or this many rounds in a row had none.
_PATIENCE, _WORTH_GOING_ON, _IDLE_ROUNDS = 40, 0.01, 3
#: In standard errors: the lead over the incumbent that a harness needs to be delivered.
_DELIVERED_LEAD = 0.6
_RACED_PRACTICE, _SUMMARY_CHARS = 100, 400


def default_proposals(episodes: int) -> int:
    return min(max(episodes // EPISODES_A_PROPOSAL, 1), MOST_PROPOSALS)


@dataclass(frozen=True)
class SearchState:
    """What all nodes of one search share."""

    context: Context
    handoff: Handoff
    exploration: Exploration
    analysis: Analysis
    suggest: Suggest
    worlds: WorldBuilder
    #: By task.
    references: Mapping[str, Sequence[SolvedCase]]
    archive: Archive


class NodeSearch:
    def __init__(self, state: SearchState, node: Node, parent: "NodeSearch | None") -> None:
        self._state, self._context, self._archive = state, state.context, state.archive
        self.node, self.parent = node, parent
        project, pools = state.context.project, state.handoff.pools
        self._tasks = [*map(project.task, node.tasks)]
        self._practice = Practice(state.archive, specs_of(self._tasks, pools, "practice"))
        both = specs_of(self._tasks, pools, "practice", _RACED_PRACTICE) + specs_of(self._tasks, pools, "gate")
        # In a tiny task the gate pool is the practice pool again.
        cases = [*{(spec.task.id, spec.case.id): spec for spec in both}.values()]
        self._real_cases = len(cases)
        self.standings = Standings(state.archive, node.tasks, cases, project.training.token_price / 100)
        self._prompts = {each.id: own_prompt_of(project, each, state.exploration.of(each.id)) for each in self._tasks}
        self._worlds = NodeWorlds(node, state.archive, self.standings, state.worlds)
        self._private = any(task.is_private for task in self._tasks)
        self._today = {baseline_of(project, task).without_skill().id for task in node.tasks}
        self._offered: set[frozenset[str]] = set()
        #: Why it ended in its last leg.
        self.ending = "the budget is spent"

    def delivered(self) -> TrainingCandidate:
        """The best candidate that is likely to beat the incumbent, or else the incumbent."""
        self.standings.update()
        incumbent = self._incumbent()
        leads = ((each, self.standings.lead(each, incumbent)) for each in self.standings.ranked())
        clear = (each for each, lead in leads if lead.mean > 0 and lead.z >= _DELIVERED_LEAD)
        best = next(clear, incumbent)
        if best is self._baseline() or self.standings.lead(best, self._archive.bare).mean > 0:
            return best
        return self._archive.bare

    def delivered_to(self, task: str) -> TrainingCandidate:
        """The delivered candidate, unless it changed nothing in this task's practice and so never raced there."""
        best = self.delivered()
        is_served = best.harness.id == baseline_of(self._context.project, task).without_skill().id
        return best if is_served or task in self.standings.ranking.differs_on(best.number, 0) else self._archive.bare

    async def run(self, leg: Leg, share: float, offered: Sequence[Harness]) -> None:
        """Spend `share` of what is left of the budget. `offered` are harnesses from elsewhere, which race first."""
        track, start = Track(self._context, self._archive, self.standings, leg, self.node.id), self._archive.episodes
        self.standings.update()
        queue = [*offered, *([self.parent.delivered().harness] if self.parent else [])]
        leaders: list[TrainingCandidate] = []
        idle, allotted = 0, -1
        while True:
            total = await leg.allowance()
            track.limit = start + round(share * (total - start))
            track.budget, leader = track.limit - start, self.standings.ranked()[0]
            reserve = min(round(_CONFIRMING_SHARE * track.budget), _MOST_CONFIRMING)
            to_come = (proposals := self._proposals(total, track.budget)) - len(leaders)
            if ending := self._ending(track.left - reserve, to_come, idle, [*leaders, leader]):
                break
            # A proposal's surplus is shared by all rounds that lead up to it.
            if allotted != len(leaders):
                allotted, track.surplus = len(leaders), (track.left - reserve) // to_come - self._real_cases
            candidate = await self._inherited(queue) or self._recombined(leader)
            if candidate is None:
                fresh = await self._practise(track, leader, reserve, proposals, stuck=idle > 0)
                if (candidate := self._with_new_examples(leader)) is None:
                    candidate = await self._proposed(track, leader, fresh, reserve, stuck=idle > 0)
                    leaders, idle = ([*leaders, leader], 0) if candidate else (leaders, idle + 1)
            if candidate:
                most = _EXAMPLES_SHARE if candidate.origin == "examples" else _MOST_SHARE
                await self._race(track, candidate, leader, min((track.left - reserve) // to_come, most), reserve)
        self.ending = ending
        self._context.progress.say(f"{self.node.id}: the search ends: {ending}")
        await track.confirm(self._incumbent(), max(reserve, min(track.left, _MOST_SHARE)))

    def _incumbent(self) -> TrainingCandidate:
        inherited = self._baseline() or (self.parent.delivered() if self.parent else None)
        return inherited if inherited and inherited in self.standings.candidates else self._archive.bare

    def _baseline(self) -> TrainingCandidate | None:
        """The harness that all these tasks are served today, if there is one and it has raced."""
        return next((each for each in self.standings.candidates[1:] if {each.harness.id} == self._today), None)

    def _proposals(self, total: int, budget: int) -> int:
        if (most := self._context.project.training.max_proposals) is None:
            return default_proposals(budget)
        return max(round(most * budget / max(total, 1)), 1)

    def _ending(self, episodes: int, proposals: int, idle: int, leaders: Sequence[TrainingCandidate]) -> str | None:
        if episodes <= 0 or proposals <= 0:
            return "the budget is spent"
        if idle >= _IDLE_ROUNDS:
            return "nothing more is lost in practice, or proposed"
        if (
            len(leaders) > _PATIENCE
            and self.standings.lead(leaders[-1], leaders[-1 - _PATIENCE]).mean < _WORTH_GOING_ON
        ):
            return f"the last {_PATIENCE} proposals gained nothing"
        return None

    async def _inherited(self, queue: list[Harness]) -> TrainingCandidate | None:
        """The next offered harness that has no results on these tasks yet."""
        while queue:
            if (harness := queue.pop(0)).id not in {each.harness.id for each in self.standings.candidates}:
                screened = await self._screen(harness.examples)(Harness(), harness)
                return self._enter(
                    self._archive.bare, harness, "inherit", harness.label, screened.reach, screened.problem
                )
        return None

    def _recombined(self, leader: TrainingCandidate) -> TrainingCandidate | None:
        if (found := next(recombinations(self.standings, leader), None)) is None:
            return None
        source = found.source
        summary = f"{describe_change(leader.harness, found.harness)} (the change of candidate {source.number})"
        return self._enter(
            leader, found.harness, found.origin, summary, source.reach, None, source.seen, {source.number}
        )

    async def _practise(
        self, track: Track, leader: TrainingCandidate, reserve: int, proposals: int, *, stuck: bool
    ) -> list[Episode]:
        """Let the leader play practice cases and worlds, and return its fresh episodes on the practice cases."""
        fresh = await self._practice.fresh(track, leader, reserve)
        track.exhausted = self._practice.is_mastered_by(leader)
        real = [each for each in self._readable() if each.pool == "practice"]
        await self._worlds.tend(track, leader, real, reserve=reserve, proposals=proposals, stuck=stuck and not fresh)
        return fresh

    def _with_new_examples(self, leader: TrainingCandidate) -> TrainingCandidate | None:
        """The leader with the generated examples that it lacks. Each set of them is raced once."""
        written = frozenset(each.case for each in self._worlds.examples())
        if (
            (held := leader.harness.examples) is None
            or written <= {each.case for each in held.cases}
            or written in self._offered
        ):
            return None
        self._offered.add(written)
        harness = leader.harness.model_copy(update={"examples": self._bank()})
        summary = f"search {counted(len(written), 'model-written example')} besides the real ones"
        return self._enter(leader, harness, "examples", summary, {*self.node.tasks}, None)

    async def _proposed(
        self, track: Track, leader: TrainingCandidate, fresh: list[Episode], reserve: int, *, stuck: bool
    ) -> TrainingCandidate | None:
        lost = [each for each in fresh if each.value < 1]
        fresh = [*lost, *self._worlds.losses(track, leader, len(lost)), *fresh[len(lost) :]]
        if stuck and not fresh and self.standings.has_lost(leader):
            fresh = self._practice.earlier_losses()
        if not fresh or track.left <= reserve:
            return None
        bank = self._bank()
        logs = [
            (self._archive.bare, each) for task in self.node.tasks for each in self._state.exploration.logs_of(task)
        ]
        dossier = Dossier(
            node=self.node,
            tasks=self._tasks,
            prompts=self._prompts,
            analysis=self._state.analysis,
            standings=self.standings,
            candidates=[each for each in self._archive.candidates if each.tasks >= {*self.node.tasks}],
            leader=leader,
            fresh=fresh,
            episodes=[*logs, *self._practice.episodes(), *self._worlds.episodes()],
            bank=bank,
            screen=self._screen(bank),
        )
        with track.leg.step() as address:
            suggestion = await self._state.suggest(self._context, address.at(node=self.node.id), dossier)
        if suggestion is None:
            return None
        parent = suggestion.parent
        harness = dossier.with_examples(parent.harness, suggestion.harness)
        problem, reach = await dossier.screen(parent.harness, harness)
        summary = suggestion.summary or describe_change(parent.harness, harness)
        return self._enter(parent, harness, "proposal", summary, reach, problem, dossier.shown)

    def _readable(self) -> list[Episode]:
        """The practice and world episodes: the lost ones first, and of those the real ones, and the newest."""
        played = [*self._worlds.episodes(), *self._practice.episodes()]
        return sorted((each for _, each in reversed(played)), key=lambda each: each.value)

    def _bank(self) -> ExampleBank:
        if self._private:
            return ExampleBank(cases=())
        return ExampleBank(cases=(*self._practice.bank(self._state.references).cases, *self._worlds.examples()))

    def _screen(self, bank: ExampleBank | None) -> Screen:
        context = self._context
        prompts = {task: prompt or "" for task, prompt in self._prompts.items()}
        dry_run = DryRun(context.sandbox, context.journal.artifacts, bank)
        return Screen(dry_run, prompts, self._readable(), self.standings.candidates, self._private)

    def _enter(
        self,
        parent: TrainingCandidate,
        harness: Harness,
        origin: Origin,
        summary: str,
        reach: Set[str],
        problem: str | None,
        seen: Set[str] = frozenset(),
        toggled: Set[int] = frozenset(),
    ) -> TrainingCandidate:
        """Add a candidate to the archive. `toggled` are the changes of others that it gains or loses."""
        number = len(self._archive.candidates)
        # An inherited harness has to stay the one that is served, also where its prompt no longer applies.
        is_served = origin == "inherit" and harness.own_prompt is not None
        if harness.system_prompt is not None and self._tasks[0].has_own_agent and not is_served:
            harness = harness.model_copy(update={"own_prompt": self._prompts[self._tasks[0].id]})
        candidate = TrainingCandidate(
            number=number,
            harness=harness,
            origin=origin,
            summary=clip(summary, _SUMMARY_CHARS),
            parent=parent,
            tasks=frozenset(self.node.tasks),
            reach=frozenset(reach),
            changes=parent.changes.symmetric_difference(toggled) | {number},
            seen=parent.seen | seen,
            read=frozenset(seen),
            problem=problem,
        )
        self._archive.candidates.append(candidate)
        self.standings.update()
        return candidate

    async def _race(
        self, track: Track, candidate: TrainingCandidate, rival: TrainingCandidate, share: int, reserve: int
    ) -> None:
        """Race a candidate that passed its checks, and record how it did."""
        standings, raced, outcome = self.standings, {}, f"is rejected: {candidate.problem}"
        if candidate.problem is None:
            # The cases whose results vary are those that the leader mended, where another line would only lose.
            branches = candidate.origin == "proposal" and candidate.parent is not rival
            rival = (branches and candidate.parent) or rival
            await track.race(candidate, rival, max(share, 1), reserve, blind=branches)
            (mean, error), episodes = standings.lead(candidate, rival), standings.episodes(candidate)
            raced = {"episodes": episodes, "rival": rival.number, "lead": mean, "error": error}
            outcome = f"{100 * mean:+.1f} points against candidate {rival.number}, after {counted(episodes, 'episode')}"
        leader = standings.ranked()[0]
        self._context.budget.scale_test_reserve((1 + standings.cost(leader)) / 2)
        self._context.progress.say(
            f"{self.node.id}: candidate {candidate.number} ({clip(candidate.summary, 80)}) {clip(outcome, 200)}"
        )
        assert candidate.parent is not None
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
            **raced,
        )
        await self._context.journal.record(
            "candidate", self._context.address.at(candidate=candidate.number), report.as_json()
        )
