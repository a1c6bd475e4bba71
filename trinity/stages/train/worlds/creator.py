"""What every Creator is given, and the loop that all share: draft a world, audit it, and repair it until it passes."""

from abc import ABC, abstractmethod
from collections.abc import Set
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from trinity.adapters.environment import Environment
from trinity.config.task import Task
from trinity.core.data import JsonObject
from trinity.core.model import Address
from trinity.core.prompts import render
from trinity.core.text import clip, counted
from trinity.harness.examples import SolvedCase
from trinity.harness.module import Harness
from trinity.ledger.records.episodes import Capability, Episode
from trinity.ledger.records.training import Attempt, CaseBatch
from trinity.models.structured import ReplyFormat
from trinity.runtime.context import Context
from trinity.runtime.player import EpisodeSpec
from trinity.stages.train.worlds.memory import CreatorMemory

T = TypeVar("T")
D = TypeVar("D")
V = TypeVar("V", Attempt, CaseBatch)

SCREENING_EPISODES = 3
_CONTRACT_CHARS = 4000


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
