"""One version of a world, with the results of its audits and screening."""

from dataclasses import dataclass

from trinity.adapters.worlds import Case
from trinity.config.task import Task
from trinity.core.data import JsonObject, Record, compact
from trinity.harness.module import Harness
from trinity.runtime.episode import Episode
from trinity.stages.analyse.capabilities import Capability
from trinity.stages.train.worlds.audits import Audit
from trinity.stages.train.worlds.designs import Design
from trinity.stages.train.worlds.plays import Play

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


class WorldProgram(Record):
    """What a coded world has besides its settings."""

    name: str
    idea: str
    source: str
    #: The Creator's own script, whose output it reads if the world fails.
    trial: str = ""


@dataclass(frozen=True)
class Draft:
    design: Design
    #: None for a tuned world.
    program: WorldProgram | None = None


class Attempt(Record):
    node: str
    task: str
    design: JsonObject
    program: WorldProgram | None = None
    audits: tuple[Audit, ...]
    #: For a coded world: the audits' routes, a hash of their first observations, and what its script printed.
    plays: tuple[Play, ...] = ()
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

    def with_audits(self, *audits: Audit) -> "Attempt":
        failed = [f"the audit '{each.name}' failed: {each.problem}" for each in self.audits + audits if each.problem]
        return self.model_copy(update={"audits": self.audits + audits, "problem": "; ".join(failed) or None})
