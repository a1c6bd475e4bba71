"""The host's side of a cluster: it sends out episodes and sandbox work, and answers their calls."""

import asyncio
import base64
import contextlib
import functools
import io
import os
import zipfile
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from pathlib import Path
from typing import Any, Literal, Protocol

from pydantic import JsonValue

from trinity import __version__
from trinity.adapters.coded import CodedWorld
from trinity.adapters.environment import Environment
from trinity.adapters.playable import Playable
from trinity.config.project import Project
from trinity.core.data import JsonObject, Record, canonical, compact
from trinity.core.errors import BadInput, TrinityError
from trinity.core.model import Request
from trinity.core.notices import AGAIN, Notice
from trinity.ledger.chain import HEAD_FILE
from trinity.ledger.run import stages_in
from trinity.runtime.setup import EpisodeSetup, HostLink
from trinity.sandbox.cells import SandboxFault, SandboxTimeout

MOST_LOSSES = 6
TOO_MANY_LOSSES = Notice(
    f"One piece of work lost its Dask worker {MOST_LOSSES} times. Look at the workers' logs and memory, then ",
    AGAIN,
    " to go on.",
)

#: Takes a worker's question to the host, and gives the answer.
AskHost = Callable[[dict[str, Any]], Awaitable[Any]]


class WorkerLost(Exception):
    """The worker died with the job unfinished. Every question of the job has been answered by now."""


class DriverRef(Record):
    name: str
    options: JsonObject
    #: The host's fingerprint. A worker with other code or data would measure something else.
    fingerprint: str


class Job(Record):
    release: str
    driver_seconds: float
    module_seconds: float
    #: The names of the variables that hold API keys. A worker redacts their values, if it has any.
    key_variables: tuple[str, ...]
    setup: EpisodeSetup | None = None
    #: An episode's environment: a driver, or the source of a coded world.
    environment: DriverRef | str | None = None

    @property
    def kind(self) -> Literal["episode", "cell"]:
        """A "cell" job holds a sandbox, and asks what to run next until the answer is None."""
        return "cell" if self.setup is None else "episode"


class Cluster(Protocol):
    async def run(self, job: Job, answer: AskHost) -> Any:
        """The job's result. Raises WorkerLost, TechnicalFailure, TrinityError, and whatever `answer` raises."""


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
        self._archive = functools.cache(lambda: base64.b64encode(pack(folder, mailboxes)).decode())
        if project.discover is None:  # A search for tasks has yet to write their data into the folder.
            self._archive()
        self._fingerprints: dict[str, asyncio.Task[str]] = {}

    async def __call__(self, setup: EpisodeSetup, environment: Playable, link: HostLink) -> dict[str, object]:
        async def answer(question: dict[str, Any]) -> object:
            if "archive" in question:
                return self._archive()
            request = Request.model_validate_json(compact(question["request"]))
            return (await link.complete(request)).as_json()

        fields = {"setup": setup, "environment": await self._named(environment)}
        result: dict[str, Any] = await self._cluster.run(self._job.model_copy(update=fields), answer)
        link.module_ns.update(result.pop("module_ns"))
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


MAX_BYTES, MAX_FILES = 200_000_000, 20_000


def pack(folder: Path, left_out: Collection[Path]) -> bytes:
    """Zip the folder, leaving out hidden files (which often hold keys), runs and virtual environments."""
    size, packed = 0, io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for count, file in enumerate(_files(folder, {each.resolve() for each in left_out}), 1):
            if (size := size + file.stat().st_size) > MAX_BYTES or count > MAX_FILES:
                raise BadInput(
                    f"{folder} is too large to send to Dask workers: the limits are {MAX_BYTES // 10**6} MB and "
                    f"{MAX_FILES:,} files. Move out what the drivers do not read, or put large data on the workers "
                    "and name it by its absolute path."
                )
            archive.write(file, file.relative_to(folder))
    return packed.getvalue()


def unpack(data: bytes, folder: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for entry in archive.infolist():
            Path(archive.extract(entry, folder)).chmod(entry.external_attr >> 16 & 0o700 | 0o600)


def _files(folder: Path, left_out: Collection[Path]) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if _is_sent(Path(parent, name), left_out)]
        yield from (Path(parent, name) for name in files if name[0] != "." and Path(parent, name).is_file())


def _is_sent(folder: Path, left_out: Collection[Path]) -> bool:
    made = folder.name[0] == "." or folder.name == "__pycache__" or (folder / "pyvenv.cfg").exists()
    a_run = (folder / ".lock").exists() or any((folder / stage / HEAD_FILE).exists() for stage in stages_in(folder))
    return not (made or a_run or folder.resolve() in left_out)
