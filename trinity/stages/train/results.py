"""The output of the train stage."""

from trinity.core.data import digest, readable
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

    def files(self) -> dict[str, bytes]:
        modules = module_files(self.harnesses.values())
        worlds = {f"worlds/{world.name}-{digest(world.source)[:8]}.py": world.source.encode() for world in self.worlds}
        results = {"training-complete.json": readable(self), "routing-candidates.json": readable(self.routing)}
        return results | modules | worlds
