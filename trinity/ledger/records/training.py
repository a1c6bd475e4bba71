"""What the train stage stores."""

from typing import Literal

from pydantic import Field

from trinity.core.data import Record, digest, readable
from trinity.harness.module import Harness, Module, module_files
from trinity.harness.router import Routing
from trinity.ledger.records.episodes import Episode, Output, Pool, Quote
from trinity.ledger.records.worlds import Rule, WorldProgram

Trust = Literal["trusted", "on trial", "dropped"]

ChangeKind = Literal["inherit", "install", "revise", "fork"]


class Proposal(Record):
    change: ChangeKind
    module: Module
    evidence: tuple[Quote, ...] = ()


class Vetted(Record):
    """A proposed module, and the outcome of the checks before the gate."""

    proposal: Proposal
    problem: str | None = None
    #: Practice and world episodes that were played with it.
    episodes: tuple[Episode, ...] = ()


class GateResult(Record):
    kept: bool = False
    pairs: int = 0
    wins: int = 0
    losses: int = 0
    left_out: int = 0
    #: Pairs on cases that an earlier gate had used.
    reused: int = 0
    #: The change was silent in every pair that it won, so those wins were luck.
    unheard: bool = False
    #: The published protocol plays no pairs for a change. This holds its (wins, episodes) of validation in the world.
    validation: tuple[int, int] | None = None
    #: Describes a rise in scores that did not count, because the task's objective is wins.
    ignored_rise: str | None = Field(default=None, exclude_if=lambda text: text is None)

    @property
    def counts(self) -> str:
        if self.validation:
            return "won {} of {} validation episodes".format(*self.validation)
        silent = "; it was silent in every pair that it won" if self.unheard else ""
        return f"{self.wins} better, {self.losses} worse, of {self.pairs} pairs{silent}"


Origin = Literal["bare", "proposal", "inherit", "merge", "prune", "examples"]


class CandidateReport(Record):
    """A candidate as the ledger holds it, when its race has ended. Gains are shares of success, on its node's tasks."""

    number: int
    node: str
    parent: int
    origin: Origin
    summary: str
    #: Without its examples, but with the hash that its episodes name.
    harness: Harness
    harness_id: str
    problem: str | None
    episodes: int = 0
    #: Its estimated lead over the candidate that it raced, with the standard error.
    rival: int | None = None
    lead: float | None = None
    error: float | None = None
    #: The best candidate afterwards, and its estimated gain over the bare agent.
    leader: int
    leader_gain: float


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


NO_EXAMPLES = "it reads `examples` or `fitted`, and these cases are private; state the rule that they follow"
