"""The interface that a user's driver and a coded world share, and how to play either one without a model."""

import random
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from pydantic import JsonValue

from trinity.core.data import JsonObject, Record
from trinity.core.driver import AgentTurn, Observation, Question, Receipt, Route
from trinity.core.errors import TechnicalFailure
from trinity.core.schemas import violation

#: Answers a driver's `self.ask`.
Asker = Callable[[Question], Awaitable[JsonValue]]
#: A policy that chooses an action from the action schema alone.
BlindPolicy = Callable[[JsonObject], JsonValue]


class Case(Record):
    """An instance with its id, which is the hash of its initial state."""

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
            "range, so a wider one needs a new run"
        )
    return (score - low) / (high - low)


class PlayableSession(Protocol):
    """An episode in progress. Each step updates the observation and the schema of the legal actions."""

    observation: Observation
    action_schema: JsonObject

    async def step(self, action: JsonValue, turn: AgentTurn | None = None) -> Receipt: ...


class Playable(Protocol):
    """What the episode loop and the audits use. Every method raises TechnicalFailure if the code behind it fails."""

    def session(
        self, world: JsonObject, instance: JsonObject, asker: Asker = ...
    ) -> AbstractAsyncContextManager[PlayableSession]: ...

    async def fingerprint(self) -> str: ...

    async def manifest(self, world: JsonObject, count: int, seed: int) -> list[JsonObject]: ...

    async def case(self, world: JsonObject, instance: JsonObject) -> Case: ...

    async def objections(self, design: JsonObject) -> list[str]: ...

    async def materialize(self, design: JsonObject) -> JsonObject: ...

    async def routes(self, world: JsonObject, instance: JsonObject) -> list[Route]: ...


STAND_IN = "(No model was asked.)"


async def stand_in(question: Question) -> JsonValue:
    """Answer a driver's `self.ask` with a placeholder. It is used outside recorded episodes, which pay for nothing."""
    return STAND_IN if question.reply_schema is None else example_of(question.reply_schema, random.Random(0))


async def wins_blind(
    environment: Playable, world: JsonObject, instance: JsonObject, policy: BlindPolicy, most: int
) -> bool:
    """Whether the policy wins within `most` actions."""
    async with environment.session(world, instance) as session:
        for _ in range(most):
            if violation(action := policy(session.action_schema), session.action_schema):
                return False
            if (receipt := await session.step(action)).done:
                return receipt.success
    return False


def example_of(schema: Any, chance: random.Random, root: Any = None, depth: int = 12) -> JsonValue:
    """A random value that fits the schema, if that is a simple one. The caller has to validate it."""
    if not isinstance(schema, dict) or not depth:
        return "0"
    root = root or schema

    def of(part: Any) -> JsonValue:
        return example_of(part, chance, root, depth - 1)

    if "$ref" in schema:
        *_, place, name = f"/{schema['$ref']}".split("/")
        return of(root.get(place, {}).get(name))
    if choices := [schema["const"]] if "const" in schema else schema.get("enum") or schema.get("examples"):
        value: JsonValue = chance.choice(choices)
        return value
    if variants := schema.get("anyOf") or schema.get("oneOf"):
        return of(chance.choice(variants))
    match schema.get("type"):
        case [first, *_]:
            return of(schema | {"type": first})
        case "object":
            return {name: of(field) for name, field in schema.get("properties", {}).items()}
        case "array":
            return [of(schema.get("items")) for _ in range(schema.get("minItems", 1))]
        case "integer" | "number":
            low = int(schema["minimum"] if "minimum" in schema else min(schema.get("maximum", 0), 0))
            return chance.randint(low, max(low, int(schema.get("maximum", low + 9))))
        case "boolean":
            return chance.random() < 0.5
        case "null":
            return None
    return "0" * max(schema.get("minLength", 1), 1)
