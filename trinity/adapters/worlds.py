"""What the episode loop and the audits need of anything that can be played: a user's driver, or a coded world."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from pydantic import JsonValue

from trinity.core.data import JsonObject, Record
from trinity.core.driver import AgentTurn, Observation, Question, Receipt, Route
from trinity.core.errors import TechnicalFailure

#: Answers a driver's `self.ask`.
Asker = Callable[[Question], Awaitable[JsonValue]]


class Case(Record):
    """An instance, named after its initial state."""

    id: str
    instance: JsonObject


def grade_of(score: float | None, score_range: tuple[float, float], *, done: bool) -> float:
    """Scale a score to its range, from 0 to 1. Raises TechnicalFailure if it is outside, or missing at the end."""
    low, high = score_range
    if score is None:
        if done:
            raise TechnicalFailure('objective = "score" needs a Receipt with a score, and the episode ended with none')
        return 0.0
    if not low <= score <= high:
        raise TechnicalFailure(
            f"the score {score:g} lies outside score_range = [{low:g}, {high:g}]; a run that has begun keeps its "
            "range, so a wider one needs another --out"
        )
    return (score - low) / (high - low)


class Live(Protocol):
    observation: Observation
    action_schema: JsonObject

    async def step(self, action: JsonValue, turn: AgentTurn | None = None) -> Receipt: ...


class Playable(Protocol):
    """Every method raises TechnicalFailure when the code behind it fails."""

    def session(
        self, world: JsonObject, instance: JsonObject, asker: Asker = ...
    ) -> AbstractAsyncContextManager[Live]: ...

    async def fingerprint(self) -> str: ...

    async def manifest(self, world: JsonObject, count: int, seed: int) -> list[JsonObject]: ...

    async def case(self, world: JsonObject, instance: JsonObject) -> Case: ...

    async def objections(self, design: JsonObject) -> list[str]: ...

    async def materialize(self, design: JsonObject) -> JsonObject: ...

    async def routes(self, world: JsonObject, instance: JsonObject) -> list[Route]: ...
