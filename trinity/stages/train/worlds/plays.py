"""Playing a world with no model: along a route, or by a blind policy."""

from collections.abc import Callable

from pydantic import JsonValue

from trinity.adapters.worlds import Playable
from trinity.core.data import JsonObject, Record, digest
from trinity.core.driver import Route
from trinity.core.errors import TechnicalFailure
from trinity.core.schemas import violation
from trinity.ledger.records.worlds import Play, RouteStep


class IllegalRoute(TechnicalFailure):
    """A route holds an action that the actor could not take."""


class Traced(Record):
    """A play, with hashes of its first observation and of all that came back, images included."""

    play: Play
    opening: str
    trace: str


async def follow(environment: Playable, world: JsonObject, instance: JsonObject, route: Route) -> Traced:
    steps: list[RouteStep] = []
    won = False
    async with environment.session(world, instance) as session:
        trace: list[object] = [[session.observation.as_json(), session.action_schema]]
        for action in route.actions:
            seen, schema = session.observation, session.action_schema
            if problem := violation(action, schema):
                raise IllegalRoute(f"a {route.kind} route holds an action that the actor cannot take: {problem}")
            steps.append(
                RouteStep(text=seen.text, data=seen.data, images=len(seen.images), action_schema=schema, action=action)
            )
            receipt = await session.step(action)
            trace.append(receipt.as_json())
            won = receipt.success
            if receipt.done:
                break
    play = Play(kind=route.kind, instance=instance, steps=tuple(steps), won=won)
    return Traced(play=play, opening=digest(trace[0]), trace=digest(trace))


#: A policy that sees only the action schema.
BlindPolicy = Callable[[JsonObject], JsonValue]


async def wins_blind(
    environment: Playable, world: JsonObject, instance: JsonObject, policy: BlindPolicy, most: int
) -> bool:
    async with environment.session(world, instance) as session:
        for _ in range(most):
            if violation(action := policy(session.action_schema), session.action_schema):
                return False
            if (receipt := await session.step(action)).done:
                return receipt.success
    return False
