"""What the Explorer is told, and what it proposes."""

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

from trinity.config.task import Task
from trinity.core.model import Address
from trinity.harness.module import Harness, Module
from trinity.ledger.records.episodes import Capability, Episode, Quote
from trinity.ledger.records.training import ChangeKind, Proposal
from trinity.runtime.context import Context
from trinity.stages.train.proposers.shortlist import Option

MOST_QUOTES, REJECTIONS_SHOWN = 12, 5


@dataclass(frozen=True)
class Rejection:
    """A change that was not kept, for the next proposal to learn from."""

    module: Module
    reason: str
    #: Practice and world episodes that were played with it.
    episodes: tuple[Episode, ...] = ()
    #: The task that it was proposed for, if it never reached the gate.
    task: str | None = None


@dataclass(frozen=True)
class Brief:
    node: str
    capability: Capability | None
    #: The node's tasks. The first is the one to work on.
    tasks: list[Task]
    harness: Harness
    #: The episodes for the author to read and cite, the most informative first.
    episodes: list[Episode]
    #: The node's own list, which grows as its changes are rejected.
    rejections: list[Rejection]
    #: The starter modules that would have said something new in those episodes.
    starters: Sequence[Option]

    def owns(self, module: Module) -> bool:
        return module.node == self.node

    def propose(self, change: ChangeKind, module: Module, evidence: tuple[Quote, ...]) -> Proposal:
        earlier = self.harness.find(module.id)
        owned = {"node": self.node, "version": earlier.version + 1 if earlier else 1}
        return Proposal(change=change, module=module.model_copy(update=owned), evidence=evidence)


#: Yields its attempts, each with an address of its own. The brief gains a rejection for each one that fails.
Proposer = Callable[[Context, Address, Brief], AsyncIterator[tuple[Address, Proposal]]]
