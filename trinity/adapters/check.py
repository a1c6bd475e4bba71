"""Does a driver keep the contract? No model is called."""

import contextlib
import random
from collections.abc import Sequence
from typing import Any

from pydantic import JsonValue

from trinity.adapters.environment import Environment, Environments
from trinity.config.project import Task
from trinity.core.data import JsonObject, differences
from trinity.core.errors import TechnicalFailure
from trinity.core.schemas import violation

_INSTANCES, _STEPS = 3, 8


async def check_tasks(environments: Environments, tasks: Sequence[Task]) -> dict[str, str | None]:
    """For each task, the first problem found and how to mend it, or None."""
    async with contextlib.aclosing(environments.twin()) as others:
        return {task.id: await _check(environments.of(task), others.of(task)) for task in tasks}


async def _check(first: Environment, second: Environment) -> str | None:
    world = first.task.options
    try:
        if await first.fingerprint() != await second.fingerprint():
            return "fingerprint() differs between two processes. Build it from versions and data, not from the clock."
        instances = await first.manifest(world, _INSTANCES, 0)
        if not instances:
            return "instance_manifest() is empty. Return at least one instance."
        if (await second.manifest(world, _INSTANCES + 2, 0))[: len(instances)] != instances:
            return "instance_manifest() changes its first instances when asked again for more. Use its seed."
        await first.axes()
        await first.build_contract()
        for instance in instances:
            trace = await _walk(first, instance)
            if first.task.replayable and (changes := differences(trace, await _walk(second, instance))):
                return (
                    f"the instance {instance} plays differently in two processes: {changes[0]}. Draw every random "
                    "choice from the instance's seed and sort sets, or set replayable = false for the task."
                )
    except TechnicalFailure as failure:
        return f"{failure}."
    return None


async def _walk(environment: Environment, instance: JsonObject) -> JsonObject:
    """What a few seeded, legal actions lead to."""
    chance, world = random.Random(0), environment.task.options
    trace: JsonObject = {}
    async with environment.session(world, instance) as session:
        trace["reset"] = {"observation": session.observation.as_json(), "action_schema": session.action_schema}
        for number in range(1, min(_STEPS, environment.task.action_budget) + 1):
            action = example_of(session.action_schema, chance)
            if violation(action, session.action_schema):
                break  # The schema asks for more than can be guessed, and a driver is owed legal actions.
            receipt = await session.step(action)
            trace[f"step {number}"] = receipt.as_json()
            if receipt.done:
                break
    return trace | {"initial_state": (await environment.case(world, instance)).id}


def example_of(schema: Any, chance: random.Random) -> JsonValue:
    """A value that fits most plain schemas."""
    if not isinstance(schema, dict):
        return "0"
    if choices := [schema["const"]] if "const" in schema else schema.get("enum") or schema.get("examples"):
        value: JsonValue = chance.choice(choices)
        return value
    if variants := schema.get("anyOf") or schema.get("oneOf"):
        return example_of(chance.choice(variants), chance)
    match schema.get("type"):
        case [first, *_]:
            return example_of(schema | {"type": first}, chance)
        case "object":
            return {name: example_of(field, chance) for name, field in schema.get("properties", {}).items()}
        case "array":
            return [example_of(schema.get("items"), chance) for _ in range(schema.get("minItems", 1))]
        case "integer" | "number":
            low = int(schema["minimum"] if "minimum" in schema else min(schema.get("maximum", 0), 0))
            return chance.randint(low, max(low, int(schema.get("maximum", low + 9))))
        case "boolean":
            return chance.random() < 0.5
        case "null":
            return None
    return "0" * max(schema.get("minLength", 1), 1)
