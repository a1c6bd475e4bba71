"""What the analyse stage stores: behaviours, capabilities and their tree."""

from typing import Literal

from trinity.core.data import Record, readable
from trinity.core.text import clip
from trinity.ledger.records.episodes import Output, Quote


class Behaviour(Record):
    task: str
    text: str
    quote: Quote
    #: The steps before the quoted one, which are needed to see a repeated mistake.
    lead_up: tuple[str, ...] = ()
    #: The reviewer agreed that the quote supports it.
    accepted: bool = False
    capability: str | None = None

    def steps(self, chars: int) -> str:
        return clip(" Then: ".join([*self.lead_up, self.quote.text]), chars)


class Capability(Record):
    key: str
    definition: str


class Node(Record):
    #: The path from the root to this node, joined by ">".
    id: str
    parent: str | None
    #: The tasks that the node trains on: all whose path leads through it, and for the root only those that end there.
    tasks: tuple[str, ...]
    #: The tasks whose path ends here. A node that has any is a routing candidate.
    ending: tuple[str, ...]

    @property
    def capability(self) -> str | None:
        return None if self.parent is None else self.id.rpartition(">")[2]


Subject = Literal["definitions", "evidence", "assignments", "coverage"]


class Review(Record):
    round: int
    subject: Subject
    #: None if the reviewer gave no usable answer.
    objections: tuple[str, ...] | None


class Analysis(Output):
    behaviours: tuple[Behaviour, ...]
    capabilities: tuple[Capability, ...]
    nodes: tuple[Node, ...]
    reviews: tuple[Review, ...] = ()

    def files(self) -> dict[str, bytes]:
        return {"capability-tree.json": readable(self)}

    def capability_of(self, node: Node) -> Capability | None:
        return next((each for each in self.capabilities if each.key == node.capability), None)
