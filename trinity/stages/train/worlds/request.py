"""One version of a world, with the results of its audits and screening."""

from dataclasses import dataclass

from trinity.config.task import Task
from trinity.core.data import JsonObject, Record
from trinity.harness.module import Harness
from trinity.ledger.records.episodes import Capability, Episode
from trinity.ledger.records.training import Attempt, Rule

SCREENING_EPISODES = 3


class NoWorld(Exception):
    """No usable world could be built. The message says why."""


@dataclass(frozen=True)
class WorldChecks:
    """What a protocol asks of a world, besides the published audits and screening."""

    #: No blind policy wins, and no answer leaks.
    shortcuts: bool
    #: A reviewer finds that a coded world needs the capability.
    review: bool
    #: It has as many cases again, to validate a change on.
    validation: bool
    #: The episodes from which its difficulty is judged.
    screening: int = SCREENING_EPISODES
    #: Its builders read the agent's prompt and tools, it must offer those tools, and it may ask a model.
    faithful: bool = False
    #: A task that allows it gets generated cases, in place of a tuned or coded world.
    generates: bool = False


@dataclass(frozen=True)
class WorldRequest:
    """The task, capability and harness that a world is built for."""

    node: str
    capability: Capability | None
    task: Task
    harness: Harness
    #: Practice episodes of the real task, the lost ones first.
    episodes: list[Episode]
    #: The agent's own system prompt, and the driver's `build_contract`. Only the search gives them.
    prompt: str = ""
    contract: str = ""

    @property
    def action_schema(self) -> JsonObject:
        """That of the real task's first step, with its tools."""
        real = (each.steps[0].action_schema for each in self.episodes if each.steps and each.pool == "practice")
        return next(filter(None, real), {})


#: How many of the latest skills, rules and outcomes a prompt shows. Every rule is still executed.
SHOWN = 6


class WorldOutcome(Record):
    task: str
    coded: bool
    world: str
    text: str


@dataclass(frozen=True)
class CreatorMemory:
    skills: tuple[str, ...] = ()
    rules: tuple[Rule, ...] = ()
    outcomes: tuple[WorldOutcome, ...] = ()
    #: Coded worlds that passed, which a new rule must not refuse.
    sound: tuple[Attempt, ...] = ()

    def __add__(self, other: "CreatorMemory") -> "CreatorMemory":
        return CreatorMemory(
            skills=tuple(dict.fromkeys(self.skills + other.skills)),
            rules=tuple(dict.fromkeys(self.rules + other.rules)),
            outcomes=self.outcomes + other.outcomes,
            sound=(self.sound + other.sound)[-SHOWN:],
        )
