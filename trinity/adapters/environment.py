"""A task's driver as the host uses it: typed, asynchronous, and in another process."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from trinity.adapters.builtin.agent import OwnAgent
from trinity.adapters.catalogue import Catalogue
from trinity.adapters.guesses import stand_in
from trinity.adapters.in_process import InProcess
from trinity.adapters.pool import PLAY, Worker, WorkerPool
from trinity.adapters.scorer_trial import ScorerTrial
from trinity.adapters.worlds import Asker, Case
from trinity.config.task import Task
from trinity.core.data import JsonObject, Record, compact, digest
from trinity.core.driver import AgentTurn, Axis, Observation, Receipt, Route
from trinity.core.errors import TechnicalFailure
from trinity.core.network import ModelAccess


class Description(Record):
    fingerprint: str
    #: For a driver in a file: its text and its siblings', by path from its folder.
    sources: dict[str, str]
    shares_process: bool


class RepeatedCases(Record):
    """Which of a driver's listed cases repeat one another."""

    #: By the hash of an instance, a place in `names`.
    cases: dict[str, int]
    #: For each set of repeats, the hashes of its wordings.
    names: list[list[str]]

    def names_of(self, instance: JsonObject) -> list[str]:
        place = self.cases.get(digest(instance)[:16])
        return [] if place is None else self.names[place]


class LiveSession:
    def __init__(self, worker: Worker | InProcess, options: JsonObject, opened: dict[str, Any], asker: Asker) -> None:
        self._worker, self._options, self._handle, self._asker = worker, options, opened["handle"], asker
        #: Why the clean-up failed. The outcome stands all the same.
        self.close_failure: TechnicalFailure | None = None
        self.observation = Observation.model_validate_json(compact(opened["observation"]))
        self.action_schema: JsonObject = opened["action_schema"]

    async def step(self, action: JsonValue, turn: AgentTurn | None = None) -> Receipt:
        whole = turn and turn.as_json()
        answer = await self._worker.ask("step", self._options, self._handle, action, whole, asker=self._asker)
        receipt = Receipt.model_validate_json(compact(answer))
        self.observation = receipt.observation
        if receipt.action_schema is not None:
            self.action_schema = receipt.action_schema
        return receipt

    async def play(self, access: ModelAccess) -> None:
        """Run the user's own agent until it returns. Cancelling this stops it."""
        await self._worker.ask(PLAY, self._options, self._handle, dataclasses.astuple(access))

    async def close(self) -> None:
        try:
            if self._worker.alive:
                await self._worker.ask("close", self._options, self._handle)
        except TechnicalFailure as failure:
            self.close_failure = failure


class Environment:
    """One task's driver. Every method raises TechnicalFailure when the driver fails."""

    def __init__(self, task: Task, pool: WorkerPool | InProcess) -> None:
        self.task, self._pool = task, pool

    @contextlib.asynccontextmanager
    async def session(
        self, world: JsonObject, instance: JsonObject, asker: Asker = stand_in
    ) -> AsyncIterator[LiveSession]:
        options = self.task.options
        async with self._pool.lease(options) as worker:
            session = LiveSession(
                worker, options, await worker.ask("reset", options, world, instance, asker=asker), asker
            )
            try:
                yield session
            finally:
                await session.close()

    async def describe(self) -> Description:
        return Description.model_validate(await self._ask("describe"))

    async def fingerprint(self) -> str:
        return (await self.describe()).fingerprint

    async def manifest(self, world: JsonObject, count: int, seed: int) -> list[JsonObject]:
        return list(await self._ask("instance_manifest", world, count, seed))[:count]

    async def case(self, world: JsonObject, instance: JsonObject) -> Case:
        if not self.task.replayable:
            return Case(id=digest([self.task.driver, world, instance])[:16], instance=instance)
        return Case(id=await self.state_hash(world, instance), instance=instance)

    async def state_hash(self, world: JsonObject, instance: JsonObject) -> str:
        """The hash of the driver's `initial_state`."""
        return str(await self._ask("case_id", world, instance))

    async def repeats(self) -> RepeatedCases:
        task = self.task
        return RepeatedCases.model_validate(await self._ask("repeats", task.options, task.split_keys, task.group))

    async def reference_answer(self, instance: JsonObject) -> JsonValue:
        answer: JsonValue = await self._ask("reference_answer", self.task.options, instance)
        return answer

    async def try_scorer(self, instance: JsonObject, other: JsonObject) -> ScorerTrial:
        """Only the `dataset` and `agent` drivers have this."""
        return ScorerTrial.model_validate(await self._ask("try_scorer", instance, other))

    async def full_instance(self, instance: JsonObject) -> JsonObject:
        return dict(await self._ask("full_instance", self.task.options, instance))

    async def open_resources(self) -> dict[str, int]:
        return dict(await self._ask("holdings"))

    async def axes(self) -> list[Axis]:
        return [Axis.model_validate(axis) for axis in await self._ask("design_contract", self.task.options)]

    async def build_contract(self) -> str:
        return str(await self._ask("build_contract", self.task.options))

    async def inspect(self, world: JsonObject, plays: list[JsonObject]) -> list[str]:
        return list(await self._ask("inspect", world, plays))

    async def objections(self, design: JsonObject) -> list[str]:
        return list(await self._ask("validate_design", self.task.options, design))

    async def materialize(self, design: JsonObject) -> JsonObject:
        return dict(await self._ask("materialize", self.task.options, design))

    async def routes(self, world: JsonObject, instance: JsonObject) -> list[Route]:
        return [Route.model_validate(route) for route in await self._ask("creator_audit_plan", world, instance)]

    async def _ask(self, operation: str, *arguments: object) -> Any:
        async with self._pool.lease(self.task.options) as worker:
            return await worker.ask(operation, self.task.options, *arguments)


class Environments:
    """All of a project's drivers. Workers start on first use."""

    def __init__(self, folder: Path, seconds: float, concurrency: int = 16) -> None:
        self.folder, self._seconds, self._concurrency = folder, seconds, concurrency
        self._pools: dict[str, WorkerPool] = {}
        self._adopted: dict[str, InProcess] = {}
        self._closing = contextlib.AsyncExitStack()
        #: Driver files to load from somewhere else than the project says.
        self.paths: dict[str, str] = {}

    def of(self, task: Task) -> Environment:
        return Environment(task, self._pool(task.driver))

    def adopt(self, task: Task, driver: OwnAgent) -> None:
        """Let a task use a driver that lives in this process."""
        assert task.driver not in self._adopted, f"another task already has a driver named {task.driver}"
        self._adopted[task.driver] = InProcess(driver, self._seconds)
        self._closing.push_async_callback(self._adopted[task.driver].aclose)

    async def catalogue(self, driver: str) -> Catalogue:
        """Return the driver's catalogue. Raises TechnicalFailure."""
        return Catalogue.model_validate(await self._pool(driver).catalogue())

    def _pool(self, driver: str) -> WorkerPool | InProcess:
        if driver in self._adopted:
            return self._adopted[driver]
        if driver not in self._pools:
            self._pools[driver] = WorkerPool(
                self.paths.get(driver, driver), self.folder, self._seconds, self._make_room
            )
        return self._pools[driver]

    async def _make_room(self) -> None:
        """Keep all drivers together to as many workers as episodes may run at once."""
        for pool in [*self._pools.values()]:
            if sum(each.size for each in self._pools.values()) < self._concurrency or await pool.end_an_idle_worker():
                return

    def twin(self) -> "Environments":
        """The same drivers, in processes of their own. An adopted one is shared."""
        twin = Environments(self.folder, self._seconds, 1)
        twin.paths, twin._adopted = self.paths, self._adopted
        return twin

    async def aclose(self) -> None:
        for pool in self._pools.values():
            await pool.close()
        await self._closing.aclose()
