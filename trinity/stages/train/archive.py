"""The archive holds every candidate harness of a training run, and every episode that a candidate played."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from trinity.core.data import digest
from trinity.harness.examples import SolvedCase
from trinity.harness.module import Harness, Site
from trinity.ledger.records.episodes import Episode, Quote
from trinity.ledger.records.training import Origin
from trinity.runtime.player import EpisodeSpec


@dataclass(frozen=True, eq=False)
class TrainingCandidate:
    """A harness that training has tried. Candidate 0 is the bare agent, and every other one changes its parent."""

    number: int
    harness: Harness
    origin: Origin
    summary: str
    parent: "TrainingCandidate | None" = None
    #: The node that made it, and that node's tasks.
    node: str = ""
    tasks: frozenset[str] = frozenset()
    #: The tasks that its own change affects.
    reach: frozenset[str] = frozenset()
    #: The numbers of the candidates whose changes it holds, its own included.
    changes: frozenset[int] = frozenset()
    #: The cases that were shown to the proposer of any of its changes. Episodes on them are not counted for it.
    seen: frozenset[str] = frozenset()
    #: The cases that were shown to the proposer of its own change, and the steps that this proposer cited.
    read: frozenset[str] = frozenset()
    evidence: tuple[Quote, ...] = ()
    #: Why the screen rejected it.
    problem: str | None = None
    #: What its own change is expected to be worth before it has played, as a share of success.
    expected: float = 0
    #: The node of another branch whose modules it takes over, if it does.
    learnt_at: str | None = None


@dataclass(frozen=True, eq=False)
class World:
    """Cases that the Creator made for one task, and that passed their audits."""

    number: int
    task: str
    cases: Sequence[EpisodeSpec]
    #: For generated cases: each with its confirmed answer.
    examples: Sequence[SolvedCase] = ()
    #: The ids of the cases that no proposer is shown. A change that was made for this world is judged on them.
    held_out: frozenset[str] = frozenset()
    #: What it is meant to try, in the Creator's words.
    about: str = ""


class Slot(NamedTuple):
    """One trial of one case. All candidates that send the same request in it get the same reply."""

    task: str
    case: str
    trial: int


@dataclass(frozen=True)
class EpisodeScore:
    """The figures of one episode, and the candidate that played it."""

    candidate: TrainingCandidate
    slot: Slot
    address: str
    #: None if the episode says nothing about the candidate.
    score: float | None
    is_failure: bool
    calls: int
    tokens: int | None
    cost: float
    #: A hash of what the agent did.
    actions: str
    #: None for a real case.
    world: World | None
    #: Another candidate had this very episode, so it is no new evidence.
    is_copy: bool
    #: It was played to be set against the parent's episode in the same slot, and counts only as that difference.
    is_paired: bool
    #: None for a gate case or a world's held-out one, so that no proposer can be shown one.
    episode: Episode | None


@dataclass
class Archive:
    #: By task, the call sites by which the steps of readable episodes are numbered.
    sites: Mapping[str, Sequence[Site]] = field(default_factory=dict)
    candidates: list[TrainingCandidate] = field(default_factory=lambda: [TrainingCandidate(0, Harness(), "bare", "")])
    #: Every episode, in the order of play.
    scores: list[EpisodeScore] = field(default_factory=list)
    #: By candidate, the episodes that it played, and those of its parent that it would not change.
    results: dict[TrainingCandidate, dict[Slot, EpisodeScore]] = field(default_factory=lambda: defaultdict(dict))
    #: By candidate and for each of its parent's episodes that has been checked, whether it would change that.
    touches: dict[TrainingCandidate, dict[Slot, bool]] = field(default_factory=lambda: defaultdict(dict))
    #: A candidate is listed here each time that its results grow.
    revised: list[TrainingCandidate] = field(default_factory=list)
    #: The candidates that are out of the running whatever their scores, with the reason.
    disqualified: dict[TrainingCandidate, str] = field(default_factory=dict)
    #: Practice and world episodes.
    readable: list[tuple[TrainingCandidate, Episode]] = field(default_factory=list)
    worlds: list[World] = field(default_factory=list)
    #: The episodes that exploration and training have paid for. One counts by the share of its calls that were new.
    paid: float = 0
    _asked: set[tuple[Slot, str]] = field(default_factory=set)
    #: By harness, the slots that it has had.
    _taken: set[tuple[str, Slot]] = field(default_factory=set)
    _world_by_case: dict[tuple[str, str], World] = field(default_factory=dict)

    @property
    def bare(self) -> TrainingCandidate:
        return self.candidates[0]

    def read_for(self, change: int) -> frozenset[str]:
        return self.candidates[change].read

    def add_world(self, world: World) -> None:
        self.worlds.append(world)
        self._world_by_case |= {(world.task, spec.case.id): world for spec in world.cases}

    def worlds_among(self, cases: Set[str]) -> list[World]:
        """The worlds that any of these cases belong to."""
        return [world for world in self.worlds if any(spec.case.id in cases for spec in world.cases)]

    def world_of(self, spec: EpisodeSpec) -> World | None:
        return self._world_by_case[spec.task.id, spec.case.id] if spec.pool == "world" else None

    def has_had(self, harness: Harness, slot: Slot) -> bool:
        return (harness.id, slot) in self._taken

    def next_trial(self, harness: Harness, spec: EpisodeSpec) -> int:
        """Take a trial of the case that this harness has not had yet, so that the episode is new evidence."""
        slot = Slot(spec.task.id, spec.case.id, spec.trial)
        while self.has_had(harness, slot):
            slot = slot._replace(trial=slot.trial + 1)
        self._taken.add((harness.id, slot))
        return slot.trial

    def price_of(self, episode: Episode) -> float:
        """The share of an episode's calls that no episode so far has paid for. One that broke off counts in full."""
        if not episode.requests:
            return float(bool(episode.calls or episode.fault) or not episode.scored)
        slot = slot_of(episode)
        return sum((slot, each) not in self._asked for each in episode.requests) / len(episode.requests)

    def pay_for(self, episode: Episode) -> None:
        self.paid = round(self.paid + self.price_of(episode), 6)
        self._asked.update((slot_of(episode), each) for each in episode.requests)

    def enter(self, candidate: TrainingCandidate, episodes: Iterable[Episode], *, paired: bool = False) -> None:
        for each in episodes:
            self.pay_for(each)
            slot, world = slot_of(each), self._world_by_case[each.task, each.case.id] if each.pool == "world" else None
            is_readable = each.scored and each.pool != "gate" and not (world and slot.case in world.held_out)
            whole = each.with_sites(self.sites.get(each.task, ())) if is_readable else None
            score = EpisodeScore(
                candidate=candidate,
                slot=slot,
                address=each.address,
                # A technical failure may be the harness's doing, so it is a loss for all but the bare agent.
                score=each.value if each.scored or candidate is not self.bare else None,
                is_failure=not each.scored,
                calls=each.calls,
                tokens=each.tokens,
                cost=each.cost,
                actions=digest([step.decision.action for step in each.steps])[:12],
                world=world,
                is_copy=each.same_as is not None,
                is_paired=paired,
                episode=whole,
            )
            self.scores.append(score)
            self._hold(candidate, score)
            if whole:
                self.readable.append((candidate, whole))

    def inherit(self, candidate: TrainingCandidate, touched: Mapping[Slot, bool]) -> None:
        """Note which of its parent's episodes a candidate would change, and give it the others."""
        assert candidate.parent is not None
        self.touches[candidate] |= touched
        self.revised.append(candidate)
        for slot in (each for each in touched if not touched[each] and each not in self.results[candidate]):
            self._hold(candidate, self.results[candidate.parent][slot])

    def _hold(self, candidate: TrainingCandidate, score: EpisodeScore) -> None:
        self.results[candidate][score.slot] = score
        self._taken.add((candidate.harness.id, score.slot))
        self.revised.append(candidate)


def slot_of(episode: Episode) -> Slot:
    return Slot(episode.task, episode.case.id, episode.trial)
