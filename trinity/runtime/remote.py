"""The host's side of a cluster: it sends out episodes and sandbox work, and answers their calls."""

import asyncio
import base64
import contextlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from trinity import __version__
from trinity.adapters.coded import CodedWorld
from trinity.adapters.environment import Environment
from trinity.adapters.worlds import Playable
from trinity.config.project import Project
from trinity.core.data import JsonObject, canonical, compact
from trinity.core.errors import TrinityError
from trinity.core.model import Request
from trinity.runtime.jobs import MOST_LOSSES, TOO_MANY_LOSSES, Cluster, DriverRef, Job, WorkerLost
from trinity.runtime.journal import Address
from trinity.runtime.project_archive import pack
from trinity.runtime.setup import EpisodeSetup, HostLink
from trinity.sandbox.cells import SandboxFault, SandboxTimeout


class Remote:
    """An `Executor` and a `Sandbox`. The ledger, the cap, the models and their keys stay here."""

    def __init__(self, cluster: Cluster, project: Project, folder: Path) -> None:
        self._cluster, limits = cluster, project.limits
        self._job = Job(
            release=__version__,
            driver_seconds=limits.driver_seconds,
            module_seconds=limits.module_seconds,
            key_variables=tuple(project.key_variables()),
        )
        mailboxes = [folder / model.folder for model in project.models_in_use().values() if model.folder]
        self._archive = base64.b64encode(pack(folder, mailboxes)).decode()
        self._fingerprints: dict[str, asyncio.Task[str]] = {}

    async def __call__(self, setup: EpisodeSetup, environment: Playable, link: HostLink) -> dict[str, object]:
        async def answer(question: dict[str, Any]) -> object:
            if "archive" in question:
                return self._archive
            request = Request.model_validate_json(compact(question["request"]))
            return (await link.call(Address(question["address"]), question["role"], request)).as_json()

        fields = {"setup": setup, "environment": await self._named(environment)}
        result: dict[str, Any] = await self._cluster.run(self._job.model_copy(update=fields), answer)
        for image in result.pop("images"):
            link.put(base64.b64decode(image))
        return result

    @contextlib.asynccontextmanager
    async def cell(self) -> AsyncIterator["RemoteCell"]:
        cell = RemoteCell(lambda answer: asyncio.create_task(self._cluster.run(self._job, answer)))
        try:
            yield cell
        finally:
            await cell.close()

    async def close(self) -> None:
        pass

    async def _named(self, environment: Playable) -> DriverRef | str:
        if isinstance(environment, CodedWorld):
            return environment.source
        assert isinstance(environment, Environment)
        task = environment.task
        if (key := canonical([task.driver, task.options])) not in self._fingerprints:
            self._fingerprints[key] = asyncio.create_task(environment.fingerprint())
        fingerprint = await asyncio.shield(self._fingerprints[key])
        return DriverRef(name=task.driver, options=task.options, fingerprint=fingerprint)


class RemoteCell:
    """A sandbox cell on a worker. The host keeps each carry, so a call whose worker was lost is retried elsewhere."""

    def __init__(self, start: Callable[[Any], asyncio.Task[Any]]) -> None:
        self._start = start
        self._job: asyncio.Task[Any] | None = None
        self._orders: asyncio.Queue[JsonObject | None] = asyncio.Queue()
        self._result: asyncio.Future[dict[str, Any]] = asyncio.Future()

    async def run(self, source: str, inputs: JsonObject, carry: JsonValue) -> tuple[JsonValue, JsonValue]:
        for _ in range(MOST_LOSSES):
            with contextlib.suppress(WorkerLost):
                result = await self._order({"source": source, "inputs": inputs, "carry": carry})
                if "fault" in result:
                    raise (SandboxTimeout if result["overdue"] else SandboxFault)(result["fault"])
                return result["output"], result["carry"]
        raise TrinityError(TOO_MANY_LOSSES)

    async def close(self) -> None:
        if self._job is not None:
            self._orders.put_nowait(None)
            with contextlib.suppress(WorkerLost):
                await self._job

    async def _order(self, order: JsonObject) -> dict[str, Any]:
        if self._job is None:
            self._orders = asyncio.Queue()
            self._job = self._start(self._next_order)
        self._result = asyncio.Future()
        self._orders.put_nowait(order)
        await asyncio.wait([self._result, self._job], return_when=asyncio.FIRST_COMPLETED)
        if not self._result.done():
            ended, self._job = self._job, None
            ended.result()
        return self._result.result()

    async def _next_order(self, said: dict[str, Any]) -> JsonObject | None:
        if said:
            self._result.set_result(said)
        return await self._orders.get()
