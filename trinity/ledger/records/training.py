"""What the train stage stores: its tries at building worlds, the changes that it judged, and its result."""

from typing import Literal

from pydantic import Field, JsonValue

from trinity.adapters.playable import Case
from trinity.core.data import JsonObject, Record, compact, digest, readable
from trinity.core.driver import is_data_url
from trinity.harness.examples import SolvedCase
from trinity.harness.module import Harness, Module, module_files
from trinity.harness.router import Routing
from trinity.ledger.records.episodes import Episode, Measurement, Pool, Quote, StageOutput


class Audit(Record):
    """One check of a world."""

    name: str
    #: None when it passed.
    problem: str | None


class RouteStep(Record):
    """What the agent could see at one step of a route, and what the route did."""

    text: str
    data: JsonValue
    #: The number of images.
    images: int
    action_schema: JsonObject
    action: JsonValue


class PlayedRoute(Record):
    """A route that an audit played through a coded world."""

    kind: str
    instance: JsonObject
    steps: tuple[RouteStep, ...]
    won: bool


class WorldProgram(Record):
    """What a coded world has besides its settings."""

    name: str
    idea: str
    source: str
    #: The Creator's own script, whose output it reads if the world fails.
    trial: str = ""


class WorldAttempt(Record):
    """One try at building a tuned or a coded world, with its audits."""

    node: str
    task: str
    design: JsonObject
    program: WorldProgram | None = None
    audits: tuple[Audit, ...]
    #: For a coded world: the audits' routes, a hash of their first observations, and what its script printed.
    plays: tuple[PlayedRoute, ...] = ()
    openings: str | None = None
    printed: str = ""
    world: JsonObject | None = None
    #: The screening cases first, then those to train on, then those to validate on.
    cases: tuple[Case, ...] = ()
    screening_wins: int | None = None
    #: None for a world that is fit to train in.
    problem: str | None = None

    @property
    def failed(self) -> set[str]:
        return {each.name for each in self.audits if each.problem}

    @property
    def label(self) -> str:
        return f"{self.program.name} {compact(self.design)}" if self.program else compact(self.design)

    def with_audits(self, *audits: Audit) -> "WorldAttempt":
        failed = [f"the audit '{each.name}' failed: {each.problem}" for each in self.audits + audits if each.problem]
        return self.model_copy(update={"audits": self.audits + audits, "problem": "; ".join(failed) or None})


class CreatorRule(Record):
    """An audit of coded worlds that the Creator wrote. It can only refuse a world, never waive a check."""

    description: str
    source: str


CaseAudit = Literal["same form", "no near copy", "no repeat", "runs", "can be won", "answer confirmed"]


class AuditedCase(Record):
    """A model-written case, and what its audits found."""

    aspect: str
    instance: JsonObject
    #: Both are None for a case that is kept.
    refused_by: CaseAudit | None = None
    problem: str | None = None
    #: For a case that is kept: how the reviewer won it.
    example: SolvedCase | None = None

    @property
    def case(self) -> Case:
        assert self.example is not None
        return Case(id=self.example.case, instance=self.instance)


class CaseBatch(Record):
    """What one program of the Creator gave, as the ledger holds it. A model wrote every case and answer in it."""

    node: str
    task: str
    name: str
    idea: str
    source: str
    cases: tuple[AuditedCase, ...] = ()
    #: Why the set, with the earlier versions' cases, cannot be used yet.
    problem: str | None = None


def without_images(value: JsonValue) -> JsonValue:
    """Replace the images in a case by a few words, for a prompt or a report."""
    if isinstance(value, dict):
        return {key: without_images(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(without_images, value)]
    return "(an image)" if is_data_url(value) else value


Trust = Literal["trusted", "on trial", "dropped"]

ChangeKind = Literal["inherit", "install", "revise", "fork"]


class Proposal(Record):
    """A module that an author wrote, with the steps that it cited."""

    change: ChangeKind
    module: Module
    evidence: tuple[Quote, ...] = ()


class ScreenedProposal(Record):
    """A proposed module, and the outcome of the checks before the gate."""

    proposal: Proposal
    problem: str | None = None
    #: Practice and world episodes that were played with it.
    episodes: tuple[Episode, ...] = ()


class GateResult(Record):
    """How a harness with one more module did against the harness without it."""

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


#: How a candidate was made from its parent.
Origin = Literal["bare", "proposal", "inherit", "merge", "prune", "examples"]


#: The `problem` of a candidate that needs examples, where the cases may not be shown.
NO_EXAMPLES = "it reads `examples` or `fitted`, and these cases are private; state the rule that they follow"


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
    #: The node of another branch whose modules it takes over, if it does.
    learnt_at: str | None = Field(default=None, exclude_if=lambda node: node is None)


class Change(GateResult):
    """A change that went to the gate, with its result."""

    node: str
    iteration: int
    change: ChangeKind
    module: str
    #: The tasks that it was tried on.
    tasks: tuple[str, ...]
    evidence: tuple[Quote, ...]


#: Why training ended, where a larger budget would have let it go on.
BUDGET_SPENT = "the budget is spent"


class Delivery(Record):
    """The harness that a search chose for the tasks that end at one node."""

    node: str
    tasks: tuple[str, ...]
    candidate: int
    harness: str
    #: Its estimated gain over the bare agent. It was chosen for this figure, so the figure is too high on average.
    gain: float
    #: The standard error of that. Earlier releases did not store it.
    error: float | None = Field(default=None, exclude_if=lambda error: error is None)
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
    #: Only earlier releases set these two: the chance that it ranks candidates as the real cases do, and the verdict.
    agreement: float | None = None
    trust: Trust | None = None
    #: The candidates whose authors read its cases, and those of them whose changes were delivered.
    read_for: tuple[int, ...] = ()
    delivered: tuple[int, ...] = ()
    #: How many of its cases a delivered harness holds as examples.
    examples: int = 0


class SearchSummary(Record):
    """What a search played, delivered and built."""

    #: How many exploration and training paid for.
    episodes: int
    deliveries: tuple[Delivery, ...]
    worlds: tuple[WorldAccount, ...] = Field(default=(), exclude_if=lambda worlds: not worlds)
    #: By candidate, its estimated gain over the bare agent when the search had ended.
    gains: dict[int, float] = Field(default_factory=dict, exclude_if=lambda gains: not gains)


class GateChoice(Record):
    """Where the goal is cost: what was played on one task's gate cases, and which of those was delivered."""

    #: Today's harness is the first.
    finalists: tuple[Measurement, ...]
    chosen: str


class Training(StageOutput):
    """The harnesses that training delivered, and how it came by them."""

    #: By node, or by task where the goal is cost.
    harnesses: dict[str, Harness]
    changes: tuple[Change, ...]
    routing: Routing
    #: The ids of the cases that were played in worlds.
    world_cases: tuple[str, ...]
    finished_early: bool
    #: The coded worlds that were trained in, and what the Creator learnt.
    worlds: tuple[WorldProgram, ...] = ()
    skills: tuple[str, ...] = ()
    rules: tuple[CreatorRule, ...] = ()
    #: None under a protocol with a gate, which lists its `changes`.
    search: SearchSummary | None = Field(default=None, exclude_if=lambda summary: summary is None)
    #: The `shown` hashes of the episodes that the user's own agent played in exploration and training.
    shown: tuple[str, ...] = Field(default=(), exclude_if=lambda hashes: not hashes)
    #: A hash of what that agent asked in exploration. No setting holds its prompts, so this stands for them.
    own_agent: str | None = Field(default=None, exclude_if=lambda name: name is None)
    #: By task, the model names of that agent that mean the actor.
    actor_names: dict[str, tuple[str, ...]] = Field(default_factory=dict, exclude_if=lambda names: not names)
    #: By task.
    gate_choices: dict[str, GateChoice] = Field(default_factory=dict, exclude_if=lambda choices: not choices)

    def seen(self) -> dict[str, Pool]:
        """What training saw beyond its pools, for the register."""
        seen: dict[str, Pool] = dict.fromkeys(self.shown, "practice")
        return seen | dict.fromkeys(self.world_cases, "world")

    def files(self) -> dict[str, bytes]:
        modules = module_files(self.harnesses.values())
        worlds = {f"worlds/{world.name}-{digest(world.source)[:8]}.py": world.source.encode() for world in self.worlds}
        results = {"training-complete.json": readable(self), "routing-candidates.json": readable(self.routing)}
        return results | modules | worlds
