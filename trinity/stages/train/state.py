"""What a training run and each of its nodes hold, and the two ways in which a node plays: cases, and new worlds.

None of it is stored. A resume repeats the same rounds over recorded episodes, and arrives at the same state.
"""

from collections import Counter
from collections.abc import Awaitable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Literal

from trinity.core.concurrency import together
from trinity.core.data import compact, interleave
from trinity.core.text import clip
from trinity.harness.examples import ExampleBank, SolvedCase
from trinity.harness.export import Export, baseline_of
from trinity.harness.module import Harness
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.episodes import Analysis, Episode, Exploration, Node, Quote, own_prompt_of
from trinity.ledger.records.training import Origin
from trinity.runtime.calls import Unrecorded
from trinity.runtime.context import Context
from trinity.runtime.dry_run import DryRun
from trinity.runtime.player import EpisodeSpec
from trinity.stages.analyse import CHARS_PER_TOKEN
from trinity.stages.train.archive import Archive, Slot, TrainingCandidate, World
from trinity.stages.train.periods import BudgetPeriod
from trinity.stages.train.screening import Screen, Screened
from trinity.stages.train.standings import Standings
from trinity.stages.train.worlds.builder import WorldBuilder

#: Races use the gate pool and this many practice cases of each task.
_RACED_PRACTICE = 100
_SUMMARY_CHARS = 400
#: The share of a node's budget that is kept for confirming its best candidate, up to a limit.
_RESERVED_SHARE, _MOST_RESERVED = 0.1, 400

#: A candidate and a case for it to play.
Match = tuple[TrainingCandidate, EpisodeSpec]
#: An episode and the candidate that played it.
PlayedEpisode = tuple[TrainingCandidate, Episode]


@dataclass
class TrainingState:
    """What all nodes of one training run share."""

    context: Context
    handoff: Handoff
    exploration: Exploration
    analysis: Analysis
    archive: Archive
    builder: WorldBuilder
    #: By task, the practice cases that have a reference answer.
    references: Mapping[str, Sequence[SolvedCase]]
    #: The export that `training.start_from` names.
    export: Export | None
    #: By task, how many cases the gates have taken from its gate pool.
    gate_cases_used: Counter[str] = field(default_factory=Counter)
    #: By node, what it delivered. Nodes of other branches are offered the modules that serve their capabilities.
    learnt: dict[str, Harness] = field(default_factory=dict)
    #: Where the stage has got to.
    period: BudgetPeriod = field(init=False)
    iteration: int = field(init=False)


@dataclass
class NodeBudget:
    """The episodes that a search gives to one node. Protocols that take turns ignore it."""

    archive: Archive
    #: The node's share of the episodes that were left when it began, and how many had been paid for by then.
    share: float
    start: float
    #: That share as episodes and as proposals. Both follow the allowance, which may change from round to round.
    episodes: int = 0
    proposals: int = 0
    #: How many episodes may be played at once.
    concurrency: int = 1
    #: How often a proposer has been asked, and the authors' tokens that this took.
    asked: int = 0
    author_tokens: int = 0
    #: Why the proposer wants the search to end, if it does.
    stopped: str = ""

    @property
    def left(self) -> int:
        return max(int(self.start + self.episodes - self.archive.paid), 0)

    @property
    def reserve(self) -> int:
        """The episodes that are kept for confirming the best candidate at the end."""
        return min(round(_RESERVED_SHARE * self.episodes), _MOST_RESERVED)

    @property
    def spare(self) -> int:
        return self.left - self.reserve


class NodeState:
    """One node of the capability tree in training: its tasks, its cases, and its view of the archive."""

    def __init__(self, training: TrainingState, tree_node: Node) -> None:
        self.training, self.context, self.archive = training, training.context, training.archive
        self.project = project = training.context.project
        self.tree_node, self.id = tree_node, tree_node.id
        #: The tree's nodes that it trains for: its own, and those below that have the same tasks.
        self.tree_nodes = [tree_node]
        self.address = self.context.address.at(node=self.id)
        self.tasks = [*map(project.task, tree_node.tasks)]
        self.task_ids = frozenset(tree_node.tasks)
        sites = (site for task in self.task_ids for site in training.exploration.sites.get(task, ()))
        #: By the number of each call site to train and by task, the agent's own system prompt. None is the default one.
        self.prompts = {
            site: {task.id: own_prompt_of(project, task, training.exploration.of(task.id), site) for task in self.tasks}
            for site in sorted({1, *(site.number for site in sites if site.trained)})
        }
        self.is_private = any(task.is_private for task in self.tasks)
        self.practice_cases = self._cases("practice")
        # In a tiny task the gate pool is the practice pool again, and each case must be listed once.
        both = self._cases("practice", _RACED_PRACTICE) + self._cases("gate")
        self.race_cases = [*{(spec.task.id, spec.case.id): spec for spec in both}.values()]
        self._specs = {(spec.task.id, spec.case.id): spec for spec in self.race_cases + self.practice_cases}
        self.budget = NodeBudget(self.archive, share=0, start=0)
        self._standings = Standings(self.archive, tree_node.tasks, self.race_cases, project.training.token_price / 100)

    @property
    def standings(self) -> Standings:
        """The ranking of the candidates on this node's tasks, with every episode so far taken in."""
        self._standings.update()
        return self._standings

    @property
    def own_candidates(self) -> list[TrainingCandidate]:
        return [each for each in self.archive.candidates if each.node == self.id]

    @property
    def worlds(self) -> list[World]:
        """The worlds of this node's tasks, the newest first."""
        return [each for each in reversed(self.archive.worlds) if each.task in self.task_ids]

    def episodes(self, pool: Literal["practice", "world"]) -> list[PlayedEpisode]:
        """The scored episodes of this node's tasks in one pool, the oldest first."""
        return [(by, each) for by, each in self.archive.readable if each.task in self.task_ids and each.pool == pool]

    def latest(self, candidate: TrainingCandidate, *pools: Literal["practice", "world"]) -> list[Episode]:
        """A candidate's last episode on each case of these pools, played or inherited, the oldest first."""
        held = (each.episode for each in self.archive.results[candidate].values() if each.episode)
        wanted = (each for each in held if each.task in self.task_ids and each.pool in pools)
        return [*{(each.task, each.case.id): each for each in wanted}.values()]

    def wins_practice(self, candidate: TrainingCandidate) -> bool:
        """Whether it has played every practice case, and won them all."""
        latest = self.latest(candidate, "practice")
        return len(latest) == len(self.practice_cases) and all(each.value >= 1 for each in latest)

    def spec_of(self, slot: Slot) -> EpisodeSpec:
        """The case of a slot in which an episode has been played, in that trial."""
        if (slot.task, slot.case) not in self._specs:
            self._specs |= {(spec.task.id, spec.case.id): spec for world in self.worlds for spec in world.cases}
        return replace(self._specs[slot.task, slot.case], trial=slot.trial)

    def writing_cost(self) -> float:
        """What a proposal has taken of the authors' tokens on average, in episodes of the bare agent."""
        if not self.budget.author_tokens:
            return 0
        explored = (each for task in self.tasks for each in self.training.exploration.of(task.id))
        tokens = [each.tokens or len(compact(each.as_json()["steps"])) / CHARS_PER_TOKEN for each in explored]
        return self.budget.author_tokens / self.budget.asked / max(fmean(tokens or [0]), 1)

    def losses_first(self) -> list[Episode]:
        """All practice and world episodes, from the lowest score up. Among equals, real and newer ones come first."""
        played = [*self.episodes("world"), *self.episodes("practice")]
        return sorted((each for _, each in reversed(played)), key=lambda each: each.value)

    def screen(self, known: Sequence[TrainingCandidate], examples: ExampleBank | None = None, site: int = 1) -> Screen:
        """The checks for a new harness, which must differ from the `known` candidates."""
        prompts = {task: prompt or "" for task, prompt in self.prompts[site].items()}
        dry_run = DryRun(self.context.sandbox, self.context.journal.artifacts, examples, site)
        return Screen(dry_run, prompts, self.losses_first(), known, self.is_private)

    def add_candidate(
        self,
        parent: TrainingCandidate,
        harness: Harness,
        origin: Origin,
        summary: str,
        screened: Screened,
        *,
        read: Set[str] = frozenset(),
        evidence: tuple[Quote, ...] = (),
        toggled: Set[int] = frozenset(),
        expected: float = 0,
        learnt_at: str | None = None,
    ) -> TrainingCandidate:
        """Add a candidate to the archive. `toggled` are the changes of other candidates that it gains or loses."""
        number = len(self.archive.candidates)
        served = (baseline_of(self.project, task.id).without_skill() for task in self.tasks if origin == "inherit")
        # An inherited harness has to stay the one that is served today, even where it no longer applies.
        harness = next((each for each in served if each.id == harness.id), None) or self.for_this_agent(harness)
        candidate = TrainingCandidate(
            number=number,
            harness=harness,
            origin=origin,
            summary=clip(summary, _SUMMARY_CHARS),
            parent=parent,
            node=self.id,
            tasks=self.task_ids,
            reach=screened.reach,
            changes=parent.changes.symmetric_difference(toggled) | {number},
            seen=parent.seen | read,
            read=frozenset(read),
            evidence=evidence,
            problem=screened.problem,
            expected=expected,
            learnt_at=learnt_at,
        )
        self.archive.candidates.append(candidate)
        return candidate

    async def play(self, matches: Sequence[Match], *, paired: bool = False, **scopes: object) -> list[Episode]:
        """Play the matches side by side, and enter them in the archive. `scopes` are added to their addresses.

        With `paired`, each is in a slot of the candidate's parent, and counts only against the parent's episode there.
        """
        trials = [
            (each, spec if paired else replace(spec, trial=self.archive.next_trial(each.harness, spec)))
            for each, spec in matches
        ]
        cut_short: list[Unrecorded] = []

        async def play(candidate: TrainingCandidate, spec: EpisodeSpec) -> list[Episode]:
            try:
                return [await self.play_one(candidate.harness, spec, **scopes)]
            except Unrecorded as call:
                cut_short.append(call)
                return []

        with self.training.period.step():
            played = await together(play(*each) for each in trials)
            # `--finish` may cut a batch short. Its finished episodes were paid for, so they still count.
            for (candidate, _), episodes in zip(trials, played, strict=True):
                self.archive.enter(candidate, episodes, paired=paired)
            if cut_short:
                raise cut_short[0]
        return [episode for episodes in played for episode in episodes]

    async def play_within_budget(self, matches: Sequence[Match], *, paired: bool = False) -> list[Episode]:
        """Play as many of the matches as the node's budget allows if none of their calls is shared."""
        before = self.archive.paid
        episodes = await self.play(matches[: self.budget.left], paired=paired)
        self.show_progress(before)
        return episodes

    def play_one(self, harness: Harness, spec: EpisodeSpec, **scopes: object) -> Awaitable[Episode]:
        """Play the very trial that `spec` names, and leave the archive as it is."""
        # Reports find a world's episodes by `built=` in their addresses.
        address = self.address.at(built=world.number) if (world := self.archive.world_of(spec)) else self.address
        return self.context.player.play(address.at(**scopes), harness, spec)

    def show_progress(self, paid_before: float) -> None:
        for _ in range(int(self.archive.paid) - int(paid_before)):
            self.context.progress.advance()

    async def build_world(
        self, task: str, leader: TrainingCandidate, evidence: Sequence[Episode], spare: int
    ) -> World | None:
        """Have the Creator build a world in which the leader loses. It may play `spare` episodes at most.

        It is aimed at the capability, of those trained here, that the task was seen to lack most often.
        """
        lacked = Counter(each.capability for each in self.training.analysis.behaviours if each.task == task)
        weakest = max(self.tree_nodes, key=lambda each: lacked[each.capability])
        before = len(self.archive.worlds)
        with self.training.period.step() as address:
            await self.training.builder.build(address.at(node=self.id), weakest, task, leader, evidence, spare)
        return next(iter(self.archive.worlds[before:]), None)

    def for_this_agent(self, harness: Harness) -> Harness:
        """Add the agent's call sites, and to each trained prompt the one that it replaces."""

        def with_own_prompt(number: int, texts: Harness) -> Harness:
            if texts.system_prompt is None or not self.tasks[0].has_own_agent or number not in self.prompts:
                return texts
            return texts.model_copy(update={"own_prompt": self.prompts[number][self.tasks[0].id]})

        sites = dict.fromkeys(site for own in self.training.exploration.sites.values() for site in own)
        further = {number: with_own_prompt(number, texts) for number, texts in harness.site_texts.items()}
        return with_own_prompt(1, harness).model_copy(update={"sites": [*sites], "site_texts": further})

    def _cases(self, pool: Literal["practice", "gate"], most: int | None = None) -> list[EpisodeSpec]:
        """Up to `most` cases of each task, interleaved."""
        pools = self.training.handoff.pools
        return interleave(
            *([EpisodeSpec(task, pool, case) for case in getattr(pools[task.id], pool)[:most]] for task in self.tasks)
        )
