"""The archive holds every candidate harness of a training run, and every episode that a candidate played."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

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


@dataclass(frozen=True, eq=False)
class World:
    """Cases that the Creator made for one task, and that passed their audits."""

    number: int
    task: str
    cases: Sequence[EpisodeSpec]
    #: For generated cases: each with its confirmed answer.
    examples: Sequence[SolvedCase] = ()


@dataclass(frozen=True)
class EpisodeScore:
    """The figures of one episode of one candidate."""

    candidate: TrainingCandidate
    task: str
    case: str
    #: None if the episode says nothing about the candidate.
    score: float | None
    calls: int
    tokens: int | None
    cost: float
    #: None for a real case.
    world: World | None = None


@dataclass
class Archive:
    #: By task, the call sites by which the steps of readable episodes are numbered.
    sites: Mapping[str, Sequence[Site]] = field(default_factory=dict)
    candidates: list[TrainingCandidate] = field(default_factory=lambda: [TrainingCandidate(0, Harness(), "bare", "")])
    scores: list[EpisodeScore] = field(default_factory=list)
    #: Practice and world episodes. Gate episodes are not kept whole, so no proposer can be shown one.
    readable: list[tuple[TrainingCandidate, Episode]] = field(default_factory=list)
    worlds: list[World] = field(default_factory=list)
    #: The number of episodes that were played to build worlds, and that have no score here.
    in_worlds: int = 0
    #: The last trial that was played, by harness, task and case.
    _trials: dict[tuple[str, str, str], int] = field(default_factory=dict)
    _world_by_case: dict[tuple[str, str], World] = field(default_factory=dict)

    @property
    def bare(self) -> TrainingCandidate:
        return self.candidates[0]

    @property
    def episodes(self) -> int:
        """How many episodes exploration and training have played."""
        return len(self.scores) + self.in_worlds

    def add_world(self, world: World) -> None:
        self.worlds.append(world)
        self._world_by_case |= {(world.task, spec.case.id): world for spec in world.cases}

    def world_of(self, spec: EpisodeSpec) -> World | None:
        return self._world_by_case[spec.task.id, spec.case.id] if spec.pool == "world" else None

    def next_trial(self, harness: Harness, spec: EpisodeSpec) -> int:
        """Take a trial of the case that this harness has not played yet, so that the episode is new evidence."""
        key = (harness.id, spec.task.id, spec.case.id)
        self._trials[key] = max(self._trials.get(key, 0) + 1, spec.trial)
        return self._trials[key]

    def enter(self, candidate: TrainingCandidate, episodes: Iterable[Episode]) -> None:
        for each in episodes:
            # Exploration and the screening of worlds play trial 1 without asking `next_trial`.
            self._trials.setdefault((each.harness, each.task, each.case.id), 1)
            # A technical failure may be the harness's doing, so it is a loss for every candidate but the bare agent.
            counts = each.case.id not in candidate.seen and (each.scored or candidate is not self.bare)
            score = each.value if counts else None
            world = self._world_by_case[each.task, each.case.id] if each.pool == "world" else None
            self.scores.append(
                EpisodeScore(candidate, each.task, each.case.id, score, each.calls, each.tokens, each.cost, world)
            )
            if each.pool != "gate" and each.scored:
                self.readable.append((candidate, each.with_sites(self.sites.get(each.task, ()))))
