"""A worker's side of a cluster: one run's copy of the project, its driver processes and its sandboxes."""

import asyncio
import base64
import tempfile
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from trinity import __version__
from trinity.adapters.coded import CodedWorld
from trinity.adapters.environment import Environments
from trinity.adapters.playable import Playable
from trinity.config.task import Task
from trinity.core.data import sha256
from trinity.core.errors import TechnicalFailure, TrinityError
from trinity.core.model import Reply, Request
from trinity.core.secrets import protect_keys
from trinity.runtime.loop import run_episode
from trinity.runtime.remote import AskHost, DriverRef, Job, unpack
from trinity.runtime.setup import HostLink
from trinity.sandbox.cells import LocalSandbox, SandboxFault, SandboxTimeout


class RemoteWorker:
    def __init__(self, job: Job) -> None:
        if job.release != __version__:
            raise TrinityError(f"It has Trinity {__version__}, and the host has {job.release}. Install the same.")
        protect_keys(job.key_variables)
        self._folder = tempfile.TemporaryDirectory(prefix="trinity-worker-")
        self._environments = Environments(Path(self._folder.name), job.driver_seconds)
        self._sandbox = LocalSandbox(job.module_seconds)
        self._preparing, self._unpacked = asyncio.Lock(), False
        self._checked: set[str] = set()

    async def run(self, job: Job, ask: AskHost) -> object:
        return await (self._episode(job, ask) if job.kind == "episode" else self._cell(ask))

    async def aclose(self) -> None:
        await self._environments.aclose()
        await self._sandbox.close()
        self._folder.cleanup()

    async def _episode(self, job: Job, ask: AskHost) -> object:
        assert job.setup is not None and job.environment is not None
        images: dict[str, str] = {}

        async def complete(request: Request) -> Reply:
            return Reply.model_validate(await ask({"request": request.as_json() | {"is_pooled": request.is_pooled}}))

        def put(image: bytes) -> str:
            images[name := sha256(image)] = base64.b64encode(image).decode()
            return name

        if isinstance(job.environment, str):
            environment: Playable = CodedWorld(job.environment, self._sandbox)
        else:
            environment = await self._driver(job.environment, ask)
        result = await run_episode(job.setup, environment, self._sandbox, link := HostLink(complete, put))
        return to_jsonable_python(result | {"images": [*images.values()], "module_ns": link.module_ns})

    async def _cell(self, ask: AskHost) -> None:
        said: dict[str, Any] = {}
        async with self._sandbox.cell() as cell:
            while order := await ask(said):
                try:
                    output, carry = await cell.run(**order)
                    said = {"output": output, "carry": carry}
                except SandboxFault as fault:
                    said = {"fault": str(fault), "overdue": isinstance(fault, SandboxTimeout)}

    async def _driver(self, driver: DriverRef, ask: AskHost) -> Playable:
        """Load and check the driver. One that works only on the host is a set-up error, not a failed episode."""
        environment = self._environments.of(Task(id="remote", driver=driver.name, options=driver.options))
        async with self._preparing:
            if not self._unpacked:
                unpack(base64.b64decode(await ask({"archive": True})), self._environments.folder)
                self._unpacked = True
            if (key := driver.model_dump_json()) not in self._checked:
                try:
                    same = await environment.fingerprint() == driver.fingerprint
                except TechnicalFailure as failure:
                    raise TrinityError(
                        f"With {driver.name}, {failure}. Install what it needs there, and keep its files in the "
                        "project's folder."
                    ) from None
                if not same:
                    raise TrinityError(f"Its {driver.name} has another fingerprint. Install the host's versions there.")
                self._checked.add(key)
        return environment
