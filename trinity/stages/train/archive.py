"""Every candidate of a search and every episode that one played: the table that all nodes and the router read."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from trinity.adapters.playable import Case
from trinity.harness.examples import SolvedCase
from trinity.harness.module import Harness
from trinity.ledger.records.episodes import Episode, Pool
from trinity.ledger.records.training import Origin
from trinity.runtime.player import EpisodeSpec


@dataclass(frozen=True, eq=False)
class TrainingCandidate:
    number: int
    harness: Harness
    origin: Origin
    summary: str
    parent: "TrainingCandidate | None" = None
    #: The tasks of the node that made it, and those among them that its own change affects.
    tasks: frozenset[str] = frozenset()
    reach: frozenset[str] = frozenset()
    #: The numbers of the candidates whose changes it holds, its own included.
    changes: frozenset[int] = frozenset()
    #: The practice cases that its authors were shown. Its episodes on them prove nothing, and are not ranked.
    seen: frozenset[str] = frozenset()
    #: Those that the author of its own change was shown.
    read: frozenset[str] = frozenset()
    #: Why it was never played.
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
class TableEntry:
    """One episode of one candidate."""

    candidate: TrainingCandidate
    task: str
    case: str
    #: None if it says nothing about the candidate.
    score: float | None
    calls: int
    tokens: int | None
    cost: float
    #: None for a real case.
    world: World | None = None


@dataclass
class Archive:
    candidates: list[TrainingCandidate] = field(default_factory=lambda: [TrainingCandidate(0, Harness(), "bare", "")])
    entries: list[TableEntry] = field(default_factory=list)
    #: The only episodes that are kept whole, and so the only ones that an author can be shown.
    readable: list[tuple[TrainingCandidate, Episode]] = field(default_factory=list)
    worlds: list[World] = field(default_factory=list)
    #: Episodes that building worlds took, which have no entry.
    in_worlds: int = 0
    #: How often each harness has played each case, by their ids.
    repeats: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    _homes: dict[tuple[str, str], World] = field(default_factory=dict)

    @property
    def bare(self) -> TrainingCandidate:
        return self.candidates[0]

    @property
    def episodes(self) -> int:
        return len(self.entries) + self.in_worlds

    def add_world(self, world: World) -> None:
        self.worlds.append(world)
        self._homes |= {(world.task, spec.case.id): world for spec in world.cases}

    def world_of(self, task: str, pool: Pool, case: Case) -> World | None:
        return self._homes[task, case.id] if pool == "world" else None

    def enter(self, candidate: TrainingCandidate, episodes: Iterable[Episode]) -> None:
        for each in episodes:
            # A technical failure may be the harness's doing, so for any but the bare agent it is a loss.
            counts = each.case.id not in candidate.seen and (each.scored or candidate is not self.bare)
            score = each.value if counts else None
            world = self.world_of(each.task, each.pool, each.case)
            self.entries.append(
                TableEntry(candidate, each.task, each.case.id, score, each.calls, each.tokens, each.cost, world)
            )
            if each.pool != "gate" and each.scored:
                self.readable.append((candidate, each))
