"""Checking a driver without a model, for faults that would make its scores wrong and for lesser flaws."""

import contextlib
import io
import random
import re
import time
from collections.abc import AsyncIterator, Sequence

from PIL import Image

from trinity.adapters.environment import DriverSession, Environment, Environments
from trinity.adapters.playable import example_of, grade_of
from trinity.config.task import Task
from trinity.core.data import JsonObject, compact, differences, legible, sha256
from trinity.core.driver import FREE_TEXT, Observation, Route
from trinity.core.errors import TechnicalFailure
from trinity.core.schemas import violation
from trinity.core.text import clip

#: The check plays this many instances, for at most this many steps each.
INSTANCES, _STEPS = 3, 8
#: The advice looks at a sample of this many instances, and plays this many episodes.
_SAMPLE, _EPISODES = 20, 3
SLOW_SECONDS = 1.0
_SHOWN_CHARS = 600
#: How to fix a failure, by the first pattern that its message matches.
_FIXES = {
    r"\(line \d+, in ": "Fix that line of its source.",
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
        instances = await _stable_instances(first, second)
        await first.axes()
        await first.build_contract()
        traces = [await _walk(first, instance) for instance in instances]
        if first.task.replayable:
            await _require_replay(first, second, instances, traces)
    except TechnicalFailure as failure:
        return with_fix(failure)
    except ContractViolation as error:
        return str(error)
    return None


async def _stable_instances(first: Environment, second: Environment) -> list[JsonObject]:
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
    """Raise unless a second process repeats the traces: at once, after other episodes, and beside an open one."""

    async def require_same(place: int, when: str, fix: str, interleaved: JsonObject | None = None) -> None:
        if changes := differences(traces[place], await _walk(second, instances[place], interleaved)):
            instance = clip(compact(instances[place]), 100)
            raise ContractViolation(f"the instance {instance} plays differently {when}: {changes[0]}. {fix}")

    seeded = "Draw every random choice from the instance's seed and sort sets, or set replayable = false for the task."
    await require_same(0, "in two processes", seeded)
    for place in reversed(range(len(instances))):
        await require_same(place, "after other episodes", f"Let reset() start from a fresh copy of all state. {seeded}")
    if (await second.describe()).shares_process:
        fix = "With shares_process = True all state must live in the session; move it there, or remove that line."
        await require_same(0, "while another is open", fix, instances[-1])


async def _walk(environment: Environment, instance: JsonObject, interleaved: JsonObject | None = None) -> JsonObject:
    """Play a few seeded, legal actions and return the trace. An episode of `interleaved` is played after the reset."""
    chance, world, score = random.Random(0), environment.task.options, None
    async with environment.session(world, instance) as session:
        trace: JsonObject = {
            "reset": {"observation": _comparable(session.observation), "action_schema": _usable_schema(session)}
        }
        if interleaved is not None:
            await _walk(environment, interleaved)
        for number in range(1, min(_STEPS, environment.task.action_budget) + 1):
            action = example_of(_usable_schema(session), chance)
            if violation(action, session.action_schema):
                break  # No legal action could be guessed, and a driver never has to handle an illegal one.
            receipt = await session.step(action)
            score = score if receipt.score is None else receipt.score
            if score_range := environment.task.graded_range:
                grade_of(score, score_range, done=receipt.done)
            trace[f"step {number}"] = receipt.as_json() | {"observation": _comparable(receipt.observation)}
            if receipt.done:
                break
    return trace | {"initial_state": (await environment.case(world, instance)).id}


def _usable_schema(session: DriverSession) -> JsonObject:
    if session.action_schema.get("enum") == []:
        raise ContractViolation("its action_schema allows no action at all. End the episode with done=True instead.")
    if "points outside it" in (problem := violation(None, session.action_schema) or ""):
        raise ContractViolation(f"{problem}. Put the definition under its own $defs.")
    return session.action_schema


def _comparable(observation: Observation) -> JsonObject:
    """The observation with its images as hashes. Raises ContractViolation for an image that does not decode."""
    for image in observation.images:
        try:
            Image.open(io.BytesIO(image)).load()
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            problem = type(error).__name__
            raise ContractViolation(
                f"one of its images cannot be decoded ({problem}). Pass the bytes of the whole file."
            ) from None
    return observation.as_json() | {"images": [sha256(image)[:12] for image in observation.images]}


class DriverAdvice:
    """Finds flaws that leave a driver's scores right, but cost time, memory, statistical power or tuned worlds."""

    def __init__(self, environment: Environment) -> None:
        self._environment, self._world = environment, environment.task.options
        #: The mean time of one call of the driver.
        self.step_seconds = 0.0

    async def gather(self) -> list[str]:
        found = []
        instances = await self._environment.manifest(self._world, _SAMPLE, 0)
        for part in (self._on_instances, self._on_episodes, self._on_tuning):
            try:
                found += [text async for text in part(instances)]
            except TechnicalFailure as failure:
                found.append(with_fix(failure))
            except ContractViolation as error:
                found.append(str(error))
        return found

    async def _on_instances(self, instances: list[JsonObject]) -> AsyncIterator[str]:
        distinct = len({(await self._environment.case(self._world, each)).id for each in instances})
        if 2 * distinct < len(instances):
            yield (
                f"its first {len(instances)} instances are only {distinct} distinct cases. Make the case depend on the "
                "instance, or define initial_state() if they differ in hidden ways."
            )

    async def _on_episodes(self, instances: list[JsonObject]) -> AsyncIterator[str]:
        async with self._environment.session(self._world, instances[0]) as session:
            seen = session.observation
        if not (seen.text.strip() or seen.images or seen.data is not None):
            yield "its first observation is empty, so the agent does not know its task. Say it in Observation.text."
        if session.close_failure:
            yield with_fix(session.close_failure)
        before, began = await self._environment.open_resources(), time.monotonic()
        traces = [await _walk(self._environment, instances[number % len(instances)]) for number in range(_EPISODES)]
        self.step_seconds = (time.monotonic() - began) / sum(map(len, traces))
        for kind, count in (await self._environment.open_resources()).items():
            if count - before[kind] >= _EPISODES:
                yield f"each episode leaves {kind} behind. Release them in close(self, session)."
        if not any("step 1" in trace for trace in traces):
            yield 'no legal action could be guessed, so step() is unchecked. Add "examples" to its action_schema.'
        if self.step_seconds > SLOW_SECONDS:
            yield f"a call takes {self.step_seconds:.1f} s. Move set-up from reset() and step() into __init__."

    async def _on_tuning(self, instances: list[JsonObject]) -> AsyncIterator[str]:
        environment, axes = self._environment, await self._environment.axes()
        routes = await environment.routes(self._world, instances[0])
        for route in routes:
            if problem := await route_problem(environment, route, instances[0]):
                yield f"the {route.kind} route of creator_audit_plan() {problem}. Fix it, or no tuned world passes."
        if axes and not routes:
            yield "it has axes but no routes, so no tuned world can pass its audit. Define creator_audit_plan()."
        if len({axis.name for axis in axes}) < len(axes):
            yield "two axes of design_contract() have one name. Give each its own."
        easiest: JsonObject = {axis.name: axis.levels[0] for axis in axes}
        for axis in axes:
            designs = [easiest, easiest | {axis.name: axis.levels[-1]}]
            if not any([await environment.objections(design) for design in designs]):
                easy, hard = [await environment.materialize(design) for design in designs]
                await environment.case(hard, (await environment.manifest(hard, 1, 0))[0])
                if easy == hard:
                    yield f"the axis {axis.name} changes nothing. Let materialize() put the design into the world."


async def route_problem(environment: Environment, route: Route, instance: JsonObject) -> str | None:
    """Play a route, and say what is wrong with it, such as "does not win"."""
    won = False
    async with environment.session(environment.task.options, instance) as session:
        for action in route.actions:
            if problem := violation(action, session.action_schema):
                return f"holds the illegal action {compact(action)[:60]} ({problem})"
            receipt = await session.step(action)
            if receipt.done:
                won = receipt.success
                break
    return None if won == (route.kind != "wrong") else "wins" if won else "does not win"


async def show_case(environment: Environment, instance: JsonObject) -> list[str]:
    """Lines that show a data set's case as the actor will see it."""
    async with environment.session(environment.task.options, instance) as session:
        seen, schema = session.observation, session.action_schema
    return [
        "The actor sees:",
        *(f"  | {line}" for line in clip(seen.text, _SHOWN_CHARS).splitlines()),
        *[f"  | (and {len(seen.images)} images)"] * bool(seen.images),
        "It replies freely." if schema == FREE_TEXT else f"It replies in JSON: {clip(legible(schema), 200)}",
    ]
