"""Checking that a driver keeps the contract that every score depends on. No model is called."""

import contextlib
import io
import random
import re
from collections.abc import Sequence

from PIL import Image

from trinity.adapters.environment import Environment, Environments, LiveSession
from trinity.adapters.guesses import example_of
from trinity.adapters.worlds import grade_of
from trinity.config.task import Task
from trinity.core.data import JsonObject, compact, differences, sha256
from trinity.core.driver import Observation
from trinity.core.errors import TechnicalFailure
from trinity.core.schemas import violation
from trinity.core.text import clip

INSTANCES, _STEPS = 3, 8
#: How to fix a failure, by the first pattern that its message matches.
_FIXES = {
    "no answer within": "Look for an endless loop or a wait for input, or raise limits.driver_seconds.",
    "process died": "Look for exit(), a crash in native code, or too much memory. Run it by hand to see it.",
    "sent more than": "Make its observation smaller.",
    r"Receipt: (cost|score|reward)": "Give a finite number, and for cost not a negative one.",
    "outside score_range": "Set the task's score_range to the lowest and the highest score.",
    "success=True needs": "Report success only with the step that ends the episode.",
    "Observation: images": "Save each image as PNG or JPEG into a BytesIO, and pass its getvalue().",
    "not JSON serializable|valid JSON value": "Use plain dicts, lists, text and numbers; numpy has tolist().",
    r"(Receipt|Observation|Axis|Route): ": "Give that field the type that the manual names.",
    "must give a": "Return that type.",
    "not a JSON Schema": 'Use JSON Schema, such as {"type": "string", "enum": ["left", "right"]}.',
    "ModuleNotFoundError": "Install that package into the Python that runs Trinity, or put the file beside the driver.",
    r"failed in step: (?!NotImpl)\w+(Error|Exception)": "Give a Receipt for every action that fits the schema.",
    r"\.py, line \d+": "Fix that line.",
}


class ContractViolation(Exception):
    """A driver broke the contract. The message says what is wrong, and how to fix it."""


def with_fix(failure: TechnicalFailure) -> str:
    fix = next((advice for pattern, advice in _FIXES.items() if re.search(pattern, str(failure))), "")
    return f"{str(failure).rstrip('.')}. {fix}".rstrip()


async def check_tasks(environments: Environments, tasks: Sequence[Task]) -> dict[str, str | None]:
    """For each task, the first problem found and how to fix it, or None."""
    async with contextlib.aclosing(environments.twin()) as others:
        return {task.id: await _check(environments.of(task), others.of(task)) for task in tasks}


async def _check(first: Environment, second: Environment) -> str | None:
    try:
        if await first.fingerprint() != await second.fingerprint():
            raise ContractViolation(
                "fingerprint() differs between two processes. Build it from versions and data, not the clock."
            )
        instances = await _instances(first, second)
        await first.axes()
        await first.build_contract()
        traces = [await walk(first, instance) for instance in instances]
        if first.task.replayable:
            await _require_replay(first, second, instances, traces)
    except TechnicalFailure as failure:
        return with_fix(failure)
    except ContractViolation as error:
        return str(error)
    return None


async def _instances(first: Environment, second: Environment) -> list[JsonObject]:
    if not (instances := await first.manifest(first.task.options, INSTANCES, 0)):
        raise ContractViolation("it has no instance. Return at least one from load_benchmark() or instance_manifest().")
    if (await second.manifest(first.task.options, INSTANCES + 2, 0))[: len(instances)] != instances:
        raise ContractViolation(
            "instance_manifest() changes its first instances when asked again for more. Shuffle by its seed, then cut "
            "at count; or define load_benchmark() instead."
        )
    return instances


async def _require_replay(
    first: Environment, second: Environment, instances: list[JsonObject], traces: list[JsonObject]
) -> None:
    async def require_same(place: int, when: str, fix: str, interleaved: JsonObject | None = None) -> None:
        if changes := differences(traces[place], await walk(second, instances[place], interleaved)):
            instance = clip(compact(instances[place]), 100)
            raise ContractViolation(f"the instance {instance} plays differently {when}: {changes[0]}. {fix}")

    seeded = "Draw every random choice from the instance's seed and sort sets, or set replayable = false for the task."
    await require_same(0, "in two processes", seeded)
    for place in reversed(range(len(instances))):
        await require_same(place, "after other episodes", f"Let reset() start from a fresh copy of all state. {seeded}")
    if (await second.describe()).shares_process:
        fix = "With shares_process = True all state must live in the session; move it there, or remove that line."
        await require_same(0, "while another is open", fix, instances[-1])


async def walk(environment: Environment, instance: JsonObject, interleaved: JsonObject | None = None) -> JsonObject:
    """Play a few seeded, legal actions and return the trace. An episode of `interleaved` is played after the reset."""
    chance, world, score = random.Random(0), environment.task.options, None
    async with environment.session(world, instance) as session:
        trace: JsonObject = {"reset": {"observation": _shown(session.observation), "action_schema": _legal(session)}}
        if interleaved is not None:
            await walk(environment, interleaved)
        for number in range(1, min(_STEPS, environment.task.action_budget) + 1):
            action = example_of(_legal(session), chance)
            if violation(action, session.action_schema):
                break  # The schema asks for more than can be guessed, and a driver is owed legal actions.
            receipt = await session.step(action)
            score = score if receipt.score is None else receipt.score
            if score_range := environment.task.graded_range:
                grade_of(score, score_range, done=receipt.done)
            trace[f"step {number}"] = receipt.as_json() | {"observation": _shown(receipt.observation)}
            if receipt.done:
                break
    return trace | {"initial_state": (await environment.case(world, instance)).id}


def _legal(session: LiveSession) -> JsonObject:
    if session.action_schema.get("enum") == []:
        raise ContractViolation("its action_schema allows no action at all. End the episode with done=True instead.")
    if "points outside it" in (problem := violation(None, session.action_schema) or ""):
        raise ContractViolation(f"{problem}. Put the definition under its own $defs.")
    return session.action_schema


def _shown(observation: Observation) -> JsonObject:
    for image in observation.images:
        try:
            Image.open(io.BytesIO(image)).load()
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            problem = type(error).__name__
            raise ContractViolation(
                f"one of its images cannot be decoded ({problem}). Pass the bytes of the whole file."
            ) from None
    return observation.as_json() | {"images": [sha256(image)[:12] for image in observation.images]}
