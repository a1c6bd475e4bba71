"""What every Creator is given, and the loop that all share: draft a world, audit it, and repair it until it passes."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from trinity.adapters.environment import Environment
from trinity.config.task import Task
from trinity.core.data import JsonObject, Record
from trinity.core.model import Address
from trinity.core.prompts import render
from trinity.core.text import clip, counted
from trinity.harness.examples import SolvedCase
from trinity.harness.module import Harness
from trinity.ledger.records.episodes import Capability, Episode
from trinity.ledger.records.training import Audit, CaseBatch, CreatorRule, WorldAttempt
from trinity.models.structured import ReplyFormat
from trinity.runtime.context import Context
from trinity.runtime.player import EpisodeSpec
from trinity.sandbox.cells import Sandbox, SandboxFault

T = TypeVar("T")
D = TypeVar("D")
V = TypeVar("V", WorldAttempt, CaseBatch)

SCREENING_EPISODES = 3
_CONTRACT_CHARS = 4000
#: How many of the latest skills, rules and outcomes a prompt shows. Every rule is still executed.
SHOWN = 6


class WorldOutcome(NamedTuple):
    attempt: WorldAttempt
    #: What became of it.
    text: str


class RuleCheck(Record):
    rule: CreatorRule
    #: Why the rule was not kept. None if it was.
    problem: str | None


@dataclass
class CreatorMemory:
    """What the Creator keeps from one world to the next."""

    skills: list[str] = field(default_factory=list)
    rules: list[CreatorRule] = field(default_factory=list)
    #: The last attempt of each tuned or coded world.
    outcomes: list[WorldOutcome] = field(default_factory=list)
    #: The generated cases of the worlds that passed.
    batches: list[CaseBatch] = field(default_factory=list)

    async def audit(self, attempt: WorldAttempt, sandbox: Sandbox) -> list[Audit]:
        """Apply every rule to a coded world. A rule that crashes was written for other worlds, and is ignored."""
        audits = []
        for rule in self.rules:
            with contextlib.suppress(SandboxFault):
                audits.append(Audit(name=f"learnt: {rule.description}", problem=await _apply(rule, attempt, sandbox)))
        return audits

    async def check_rule(self, rule: CreatorRule, faulty: WorldAttempt, sandbox: Sandbox) -> RuleCheck:
        """Check that a new rule refuses the version that it was written for, and none of the latest sound worlds."""
        sound = [attempt for attempt, _ in self.outcomes if attempt.program and attempt.problem is None]
        try:
            if await _apply(rule, faulty, sandbox) is None:
                return RuleCheck(rule=rule, problem="it does not refuse the faulty version")
            for world in sound[-SHOWN - 1 :]:
                if await _apply(rule, world, sandbox) is not None:
                    return RuleCheck(rule=rule, problem=f"it refuses the sound world {world.label}")
        except SandboxFault as fault:
            return RuleCheck(rule=rule, problem=f"it {fault}")
        return RuleCheck(rule=rule, problem=None)


async def _apply(rule: CreatorRule, attempt: WorldAttempt, sandbox: Sandbox) -> str | None:
    """Return the rule's reason to refuse a coded world, or None. Raises SandboxFault."""
    assert attempt.program is not None
    inputs: JsonObject = {"source": attempt.program.source, "settings": attempt.design}
    async with sandbox.cell() as cell:
        output, _ = await cell.run(rule.source, inputs | {"plays": [play.as_json() for play in attempt.plays]}, None)
    return clip(str(output), 400) if output else None


class NoWorld(Exception):
    """No usable world could be built. The message says why."""


@dataclass(frozen=True)
class WorldChecks:
    """What a protocol asks of a world, besides the published audits and screening."""

    #: No blind policy wins, and no answer leaks.
    shortcuts: bool
    #: A reviewer finds that a coded world needs the capability.
    review: bool
    #: The world has a second set of cases, to validate a change on.
    validation: bool
    #: How many episodes its difficulty is judged by.
    screening: int = SCREENING_EPISODES
    #: A coded world is built from the agent's prompt and tools, must offer those tools, and may ask a model.
    faithful: bool = False
    #: A task that allows it gets generated cases, in place of a tuned or coded world.
    generates: bool = False
    #: Half of a world's cases are kept from proposers, to judge their changes on.
    holds_out: bool = False


@dataclass(frozen=True)
class WorldRequest:
    """The task, capability and harness that one world is built for."""

    context: Context
    address: Address
    checks: WorldChecks
    node: str
    capability: Capability | None
    task: Task
    harness: Harness
    #: Episodes that show how the agent plays now, the lost ones first.
    episodes: list[Episode]
    #: The agent's own system prompt.
    prompt: str
    #: The ids of all gate and test cases, which no world may contain.
    sealed: Set[str]

    @property
    def driver(self) -> Environment:
        return self.context.environments.of(self.task)

    @property
    def action_schema(self) -> JsonObject:
        """The schema of the real task's first step, with its tools."""
        real = (each.steps[0].action_schema for each in self.episodes if each.steps and each.pool == "practice")
        return next(filter(None, real), {})

    async def render(self, template: str, **values: object) -> str:
        """Fill a prompt about this world. Raises TechnicalFailure if the driver's `build_contract` fails."""
        project = self.context.project
        contract = await self.driver.build_contract() if project.author_codes else ""
        shared = {"request": self, "project": project, "checks": self.checks, "contract": contract[:_CONTRACT_CHARS]}
        return render(__package__, template, **shared | values)

    async def ask(self, address: Address, prompt: str, wanted: ReplyFormat[T], what: str, **options: Any) -> T:
        """Ask the author for `what`. Raises NoWorld if it gives no usable answer."""
        if (answer := await self.context.authors.ask(address, "author", prompt, wanted, **options)) is None:
            raise NoWorld(f"the author gave no usable {what}")
        return answer


class WorldSummary(NamedTuple):
    kind: Literal["cases", "tuned", "coded"]
    name: str
    idea: str
    #: How many episodes building it has taken.
    episodes: int
    #: How many generated cases each audit refused.
    refused: dict[str, int]


class BuiltWorld(NamedTuple):
    cases: list[EpisodeSpec]
    #: The reviewer's solutions of generated cases.
    examples: list[SolvedCase]
    #: The episodes that the agent has already played there.
    screening: list[Episode]


class Creator(ABC, Generic[D, V]):
    """Builds one world. `D` is a draft as the author wrote it, and `V` the stored version with its audits."""

    #: The kind of event that stores a version, and its type.
    event: str
    stored_as: type[V]

    def __init__(self, request: WorldRequest, memory: CreatorMemory) -> None:
        self.request, self.context, self.memory = request, request.context, memory
        self.versions: list[V] = []

    async def build(self) -> BuiltWorld:
        """Draft and audit versions until one passes. Raises NoWorld, and TechnicalFailure if the driver fails."""
        while True:
            number = len(self.versions) + 1
            address = self.request.address.at(world=number)
            audit = partial(self._audit, address, await self._draft(address))
            self.versions.append(version := await self.context.journal.once(self.event, address, self.stored_as, audit))
            if version.problem is None:
                return await self._finish(address)
            refused = f"attempt {number}, {self.summary().name}, is refused"
            self.context.progress.say(f"{version.task}: {refused}: {clip(version.problem, 200)}")
            if number == self.context.project.training.world_attempts or not self._can_afford_repair():
                raise NoWorld(f"after {counted(number, 'attempt')}, {version.problem}")

    @abstractmethod
    def summary(self) -> WorldSummary:
        """Describe what was built, whether or not it passed."""

    @abstractmethod
    async def _draft(self, address: Address) -> D:
        """Return the first draft, or a repair of the last version."""

    @abstractmethod
    async def _audit(self, address: Address, draft: D) -> V: ...

    @abstractmethod
    def _can_afford_repair(self) -> bool: ...

    @abstractmethod
    async def _finish(self, address: Address) -> BuiltWorld:
        """Return the world of the last version, which has passed."""
