"""What is recorded of an episode."""

from typing import Literal

from pydantic import JsonValue

from trinity.adapters.worlds import Case
from trinity.core.data import JsonObject, Record
from trinity.harness.agent import Decision

#: A task's three pools, and the instances of a built world.
Pool = Literal["practice", "gate", "test", "world"]


class Seen(Record):
    """An observation, with its images by their hashes."""

    text: str
    images: tuple[str, ...]
    data: JsonValue


class Step(Record):
    observation: Seen
    #: Given at the first step, and where it changes.
    action_schema: JsonObject | None
    decision: Decision
    feedback: str | None = None


class Episode(Record):
    address: str
    task: str
    pool: Pool
    case: Case
    harness: str
    #: "failed" is a technical failure, and is never scored.
    outcome: Literal["won", "lost", "failed"]
    reason: str
    steps: tuple[Step, ...] = ()
    last: Seen | None = None
    calls: int = 0
    #: The actor's, read and written. None if unknown.
    tokens: int | None = None
    cost: float = 0
    score: float | None = None

    @property
    def won(self) -> bool:
        return self.outcome == "won"

    @property
    def scored(self) -> bool:
        return self.outcome != "failed"

    @property
    def speakers(self) -> set[str]:
        """The modules that said anything."""
        return {note.module for step in self.steps for note in step.decision.notes + step.decision.vetoes}
