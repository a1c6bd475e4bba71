"""Flaws in a driver that leave its scores sound, but cost time, memory, statistical power or worlds."""

import time
from collections.abc import AsyncIterator

from trinity.adapters.check import ContractViolation, walk, with_fix
from trinity.adapters.environment import Environment
from trinity.core.data import JsonObject, compact
from trinity.core.driver import Route
from trinity.core.errors import TechnicalFailure
from trinity.core.schemas import violation

_SAMPLE, _EPISODES, SLOW_SECONDS = 20, 3, 1.0


class Advice:
    """Collects warnings about a driver that has passed the check."""

    def __init__(self, environment: Environment) -> None:
        self._environment, self._world = environment, environment.task.options
        #: The mean time of one call of the driver.
        self.step_seconds = 0.0

    async def gather(self) -> list[str]:
        found = []
        instances = await self._environment.manifest(self._world, _SAMPLE, 0)
        for part in (self._distinctness, self._episodes, self._creator):
            try:
                found += [text async for text in part(instances)]
            except TechnicalFailure as failure:
                found.append(with_fix(failure))
            except ContractViolation as error:
                found.append(str(error))
        return found

    async def _distinctness(self, instances: list[JsonObject]) -> AsyncIterator[str]:
        distinct = len({(await self._environment.case(self._world, each)).id for each in instances})
        if 2 * distinct < len(instances):
            yield (
                f"its first {len(instances)} instances are only {distinct} distinct cases. Make the case depend on the "
                "instance, or define initial_state() if they differ in hidden ways."
            )

    async def _episodes(self, instances: list[JsonObject]) -> AsyncIterator[str]:
        async with self._environment.session(self._world, instances[0]) as session:
            seen = session.observation
        if not (seen.text.strip() or seen.images or seen.data is not None):
            yield "its first observation is empty, so the agent does not know its task. Say it in Observation.text."
        if session.close_failure:
            yield with_fix(session.close_failure)
        before, began = await self._environment.open_resources(), time.monotonic()
        traces = [await walk(self._environment, instances[number % len(instances)]) for number in range(_EPISODES)]
        self.step_seconds = (time.monotonic() - began) / sum(map(len, traces))
        for kind, count in (await self._environment.open_resources()).items():
            if count - before[kind] >= _EPISODES:
                yield f"each episode leaves {kind} behind. Release them in close(self, session)."
        if not any("step 1" in trace for trace in traces):
            yield 'no legal action could be guessed, so step() is unchecked. Add "examples" to its action_schema.'
        if self.step_seconds > SLOW_SECONDS:
            yield f"a call takes {self.step_seconds:.1f} s. Move set-up from reset() and step() into __init__."

    async def _creator(self, instances: list[JsonObject]) -> AsyncIterator[str]:
        environment, axes = self._environment, await self._environment.axes()
        routes = await environment.routes(self._world, instances[0])
        for route in routes:
            if problem := await self._fault(route, instances[0]):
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

    async def _fault(self, route: Route, instance: JsonObject) -> str | None:
        won = False
        async with self._environment.session(self._world, instance) as session:
            for action in route.actions:
                if problem := violation(action, session.action_schema):
                    return f"holds the illegal action {compact(action)[:60]} ({problem})"
                receipt = await session.step(action)
                if receipt.done:
                    won = receipt.success
                    break
        return None if won == (route.kind != "wrong") else "wins" if won else "does not win"
