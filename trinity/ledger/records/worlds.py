"""What is stored of building worlds: attempts, audits and generated cases."""

from typing import Literal

from pydantic import JsonValue

from trinity.adapters.worlds import Case
from trinity.core.data import JsonObject, Record, compact
from trinity.core.driver import is_data_url
from trinity.harness.examples import SolvedCase


class Audit(Record):
    name: str
    #: None when it passed.
    problem: str | None


class RouteStep(Record):
    """What was public at one step, and what was done."""

    text: str
    data: JsonValue
    #: The number of images.
    images: int
    action_schema: JsonObject
    action: JsonValue


class Play(Record):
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


class Rule(Record):
    """An audit of coded worlds that the Creator wrote. It can only refuse a world, never waive a check."""

    description: str
    source: str


CaseAudit = Literal["same form", "no near copy", "no repeat", "runs", "can be won", "answer confirmed"]


class AuditedCase(Record):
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
    """A case as a prompt shows it."""
    if isinstance(value, dict):
        return {key: without_images(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(without_images, value)]
    return "(an image)" if is_data_url(value) else value
