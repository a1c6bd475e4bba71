"""All that a search's proposer may know, and what it gives back."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from trinity.config.task import Task
from trinity.core.model import Address
from trinity.harness.examples import ExampleBank
from trinity.harness.module import Harness, Module
from trinity.harness.patches import changed_parts, harness_of, parts_of
from trinity.ledger.records.episodes import Analysis, Episode, Node
from trinity.runtime.context import Context
from trinity.stages.train.archive import TrainingCandidate
from trinity.stages.train.screening import Screen
from trinity.stages.train.standings import Standings


@dataclass(frozen=True)
class Dossier:
    """Of gate cases it holds only estimates and counts."""

    node: Node
    tasks: Sequence[Task]
    #: By task, the agent's own system prompt. None is the default one.
    prompts: Mapping[str, str | None]
    analysis: Analysis
    standings: Standings
    #: Those of this node and the nodes above it, rejected ones included.
    candidates: Sequence[TrainingCandidate]
    leader: TrainingCandidate
    #: A few of the leader's episodes, the losses first.
    fresh: Sequence[Episode]
    #: Every logged, practice and world episode, with the candidate that played it.
    episodes: Sequence[tuple[TrainingCandidate, Episode]]
    bank: ExampleBank
    screen: Screen
    #: The ids of the cases that the proposer was shown. Its candidate is not judged on them.
    shown: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        played = [*self.fresh, *(episode for _, episode in self.episodes)]
        assert all(episode.pool in ("practice", "world") for episode in played), "only practice may be shown"

    def show(self, episodes: Iterable[Episode]) -> None:
        self.shown.update(episode.case.id for episode in episodes)

    def with_examples(self, old: Harness, new: Harness) -> Harness:
        """Give `new` its examples: the latest if a module that reads them has changed, and else those of `old`."""
        parts = parts_of(new)
        renewed = any(
            isinstance(part := parts.get(name), Module) and part.reads_examples for name in changed_parts(old, new)
        )
        return harness_of(parts, self.bank if renewed else old.examples)


@dataclass(frozen=True)
class Suggestion:
    parent: TrainingCandidate
    harness: Harness
    #: "" has it described by its parts.
    summary: str = ""


#: Returns None if it has nothing to propose.
Suggest = Callable[[Context, Address, Dossier], Awaitable[Suggestion | None]]
