"""The output of the train stage."""

from pydantic import Field

from trinity.core.data import Record, digest, readable
from trinity.evaluation.evidence import Quote
from trinity.harness.module import Harness, module_files
from trinity.harness.router import Routing
from trinity.runtime.output import Output
from trinity.stages.train.proposers.proposals import ChangeKind
from trinity.stages.train.search.gate import GateResult
from trinity.stages.train.worlds.attempts import WorldProgram
from trinity.stages.train.worlds.memory import Rule


class Change(GateResult):
    """A change that went to the gate, with its result."""

    node: str
    iteration: int
    change: ChangeKind
    module: str
    #: The tasks that it was tried on.
    tasks: tuple[str, ...]
    evidence: tuple[Quote, ...]


class Delivery(Record):
    """The harness that a search chose for the tasks that end at one node."""

    node: str
    tasks: tuple[str, ...]
    candidate: int
    harness: str
    #: Its estimated gain over the bare agent. It was chosen for this figure, so the figure flatters.
    gain: float
    #: Why the search ended there.
    ending: str


class SearchSummary(Record):
    #: Of exploration and training.
    episodes: int
    deliveries: tuple[Delivery, ...]


class Training(Output):
    #: By node.
    harnesses: dict[str, Harness]
    changes: tuple[Change, ...]
    routing: Routing
    #: The ids of the cases that were played in worlds.
    world_cases: tuple[str, ...]
    finished_early: bool
    #: The coded worlds that were trained in, and what the Creator learnt.
    worlds: tuple[WorldProgram, ...] = ()
    skills: tuple[str, ...] = ()
    rules: tuple[Rule, ...] = ()
    #: None under a protocol with a gate, which lists its `changes`.
    search: SearchSummary | None = Field(default=None, exclude_if=lambda summary: summary is None)

    def files(self) -> dict[str, bytes]:
        modules = module_files(self.harnesses.values())
        worlds = {f"worlds/{world.name}-{digest(world.source)[:8]}.py": world.source.encode() for world in self.worlds}
        results = {"training-complete.json": readable(self), "routing-candidates.json": readable(self.routing)}
        return results | modules | worlds
