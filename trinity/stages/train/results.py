"""The output of the train stage."""

from typing import Literal

from pydantic import Field

from trinity.core.data import Record, digest, readable
from trinity.evaluation.evidence import Quote
from trinity.harness.module import Harness, module_files
from trinity.harness.router import Routing
from trinity.runtime.episode import Pool
from trinity.runtime.output import Output
from trinity.stages.train.proposers.proposals import ChangeKind
from trinity.stages.train.search.agreement import Trust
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


class WorldAccount(Record):
    """A world of a search, and what came of it. The addresses of its calls and episodes hold `built=number`."""

    number: int
    node: str
    task: str
    kind: Literal["cases", "tuned", "coded"]
    name: str = ""
    idea: str = ""
    #: Why it could not be used.
    problem: str | None = None
    cases: int = 0
    #: How many generated cases each audit refused.
    refused: dict[str, int] = Field(default_factory=dict)
    #: The chance that it ranks candidates as the real cases do, and what the search made of that.
    agreement: float | None = None
    trust: Trust | None = None
    #: The candidates whose authors read its cases, and those of them whose changes were delivered.
    read_for: tuple[int, ...] = ()
    delivered: tuple[int, ...] = ()
    #: How many of its cases a delivered harness holds as examples.
    examples: int = 0


class SearchSummary(Record):
    #: Of exploration and training.
    episodes: int
    deliveries: tuple[Delivery, ...]
    worlds: tuple[WorldAccount, ...] = Field(default=(), exclude_if=lambda worlds: not worlds)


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
    #: The `shown` hashes of the episodes that the user's own agent played in exploration and training.
    shown: tuple[str, ...] = Field(default=(), exclude_if=lambda hashes: not hashes)
    #: A hash of what that agent asked in exploration. No setting holds its prompts, so this stands for them.
    own_agent: str | None = Field(default=None, exclude_if=lambda name: name is None)

    def seen(self) -> dict[str, Pool]:
        """What training saw beyond its pools, for the register."""
        seen: dict[str, Pool] = dict.fromkeys(self.shown, "practice")
        return seen | dict.fromkeys(self.world_cases, "world")

    def files(self) -> dict[str, bytes]:
        modules = module_files(self.harnesses.values())
        worlds = {f"worlds/{world.name}-{digest(world.source)[:8]}.py": world.source.encode() for world in self.worlds}
        results = {"training-complete.json": readable(self), "routing-candidates.json": readable(self.routing)}
        return results | modules | worlds
