"""Playing a world with no model: along its routes, and in ways that should not win, such as guessing or copying."""

import random
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial

from pydantic import JsonValue

from trinity.adapters.playable import BlindPolicy, Playable, example_of, wins_blind
from trinity.core.data import JsonObject, Record, canonical, compact, digest, leaves, parse_json
from trinity.core.driver import Route
from trinity.core.errors import TechnicalFailure
from trinity.core.schemas import violation
from trinity.core.text import clip
from trinity.ledger.records.training import PlayedRoute, RouteStep

#: A blind policy plays this many instances, and may win about a third of them.
BLIND_INSTANCES, MOST_BLIND_WINS = 32, 11
#: A place leaks if it holds the right action at this share of the steps.
_LEAKING = 0.9


class IllegalRoute(TechnicalFailure):
    """A route holds an action that the actor could not take."""


class Traced(Record):
    """A play, with hashes of its first observation and of all that came back, images included."""

    play: PlayedRoute
    opening: str
    trace: str


async def follow(environment: Playable, world: JsonObject, instance: JsonObject, route: Route) -> Traced:
    """Play a route until it or the episode ends. Raises IllegalRoute."""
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
    play = PlayedRoute(kind=route.kind, instance=instance, steps=tuple(steps), won=won)
    return Traced(play=play, opening=digest(trace[0]), trace=digest(trace))


def random_policies(seed: int) -> dict[str, BlindPolicy]:
    return {"acting at random": partial(example_of, chance=random.Random(seed))}


def constant_policies(solutions: Sequence[PlayedRoute]) -> dict[str, BlindPolicy]:
    """Return policies that repeat a common action or, if the choices vary, always take the first or the last."""
    steps = [step for play in solutions for step in play.steps]
    common = [parse_json(text) for text, _ in Counter(canonical(step.action) for step in steps).most_common(3)]
    policies: dict[str, BlindPolicy] = {
        f"always answering {clip(compact(action), 60)}": partial(_always, action) for action in common
    }
    if len({canonical(step.action_schema.get("enum")) for step in steps}) > 1:
        policies |= {
            f"always taking the {end} choice": partial(_choice_at, at) for end, at in (("first", 0), ("last", -1))
        }
    return policies


def _always(action: JsonValue, _: JsonObject) -> JsonValue:
    return action


def _choice_at(place: int, schema: JsonObject) -> JsonValue:
    return choices[place] if isinstance(choices := schema.get("enum"), list) and choices else None


async def blind_winner(
    environment: Playable,
    world: JsonObject,
    instances: Sequence[JsonObject],
    most: int,
    policies: dict[str, BlindPolicy],
) -> str | None:
    """Describe a policy that wins too often within `most` actions, or return None."""
    allowed = len(instances) * MOST_BLIND_WINS // BLIND_INSTANCES
    for name, policy in policies.items():
        wins = 0
        for played, instance in enumerate(instances, 1):
            wins += await wins_blind(environment, world, instance, policy, most)
            if wins > allowed:
                return f"{name} won {wins} of the first {played} instances"
            if wins + len(instances) - played <= allowed:
                break
    return None


def leak(solutions: Sequence[PlayedRoute]) -> str | None:
    """Name a place from which the right action can be copied, if there is one.

    The answer may rightly appear in the text, as the largest of a list does. It leaks if it is always in one place.
    """
    steps = [step for play in solutions for step in play.steps]
    if len({canonical(step.action) for step in steps}) < 2:
        return None  # The audit of constant policies covers that.
    for place, count in Counter(place for step in steps for place in _places(step, step.action)).most_common(1):
        if count >= _LEAKING * len(steps):
            return f"the right action can be copied from {place}, at {count} of {len(steps)} steps"
    long = [play for play in solutions if len({canonical(step.action) for step in play.steps}) > 1]
    listed = [play for play in long if _places(play.steps[0], [step.action for step in play.steps])]
    if len(long) > 2 and len(listed) >= _LEAKING * len(long):
        return f"the first observation lists the whole solution, in {len(listed)} of {len(long)} instances"
    return None


def _places(step: RouteStep, answer: JsonValue) -> list[str]:
    """List each description of where the answer appears: counted from either end, or by the word before it."""
    wanted, found = _words(answer), []
    for part, value in (("text", step.text), ("data", step.data), ("action schema", step.action_schema)):
        words = _words(value)
        for start in (start for start in range(len(words)) if wanted and words[start : start + len(wanted)] == wanted):
            if start and words[start - 1].isalpha():
                label = words[start - 1]
                found.append(f"the {part}, after occurrence {words[:start].count(label)} of the word {label!r}")
            after = len(words) - start - len(wanted)
            found += [f"the {part}, {after} words before its end", f"the {part}, at word {start + 1}"]
    return found


def _words(value: JsonValue) -> list[str]:
    text = " ".join(str(leaf) for leaf in leaves(value) if leaf is not None)
    return re.findall(r"-?\d+(?:\.\d+)?|[^\W\d]+", text.lower())
