"""The host's side of the driver workers."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple

from trinity.adapters.guesses import stand_in
from trinity.adapters.worlds import Asker
from trinity.core.data import JsonObject, compact
from trinity.core.driver import Question
from trinity.core.errors import TechnicalFailure
from trinity.core.pipe import Pipe, PipeBroken
from trinity.core.secrets import variables_without_keys, without_secrets
from trinity.core.text import clip

MAX_MESSAGE_BYTES = 64 << 20
#: The operation that runs the user's own agent. It has no deadline here, since the episode watches its calls.
PLAY = "play"
_IMPORT_SECONDS, _QUIT_SECONDS, _MOST_QUESTIONS = 120, 5, 100


class _Operation(NamedTuple):
    #: The operation, the driver's options, and the arguments, as a JSON list.
    message: str
    seconds: float | None
    asker: Asker
    reply: asyncio.Future[dict[str, Any]]


class Worker:
    def __init__(self, pipe: Pipe, seconds: float) -> None:
        self.pipe, self._seconds = pipe, seconds
        #: It serves many episodes at once.
        self.shared = False
        self._orders: list[_Operation] = []
        self._serving: asyncio.Task[None] | None = None
        self._printed = b""
        self._listener = asyncio.create_task(self._listen())

    @property
    def alive(self) -> bool:
        return self.pipe.alive

    async def ask(self, operation: str, options: JsonObject, *arguments: object, asker: Asker = stand_in) -> Any:
        """Run a driver operation. Raises TechnicalFailure if it raises, hangs or dies, and whatever `asker` raises."""
        seconds = max(self._seconds, _IMPORT_SECONDS) if operation in ("describe", "catalogue") else self._seconds
        order = _Operation(
            compact([operation, options, arguments]), None if operation == PLAY else seconds, asker, asyncio.Future()
        )
        self._orders.append(order)
        if self._serving is None:
            self._serving = asyncio.create_task(self._serve())
        try:
            reply = await order.reply
        except PipeBroken as error:
            await asyncio.wait([self._listener], timeout=1)
            last = self._printed.decode(errors="replace").strip().splitlines()[-1:]
            reply = {"error": f"its process {error}" + "".join(f", after printing: {line}" for line in last)}
        except asyncio.CancelledError:
            self.pipe.kill()  # It may hang, and the episode's clean-up would wait behind it.
            raise
        return result_of(operation, reply)

    async def close(self) -> None:
        """End the worker. If it is idle, its `atexit` functions get a moment to run first."""
        if self._serving is not None:
            self._serving.cancel()
            await asyncio.wait([self._serving])  # Only one task at a time may read the pipe.
        elif self.pipe.alive:
            with contextlib.suppress(PipeBroken):
                await self.pipe.exchange([["quit", {}, []]], _QUIT_SECONDS)
        await self.pipe.close()

    async def _serve(self) -> None:
        """Send all waiting operations in one line, since a round trip takes longer than most steps."""
        while orders := self._orders:
            self._orders = []
            self.pipe.send(f"[{','.join(order.message for order in orders)}]")
            for order in orders:
                try:
                    reply = await self._await_result(order)
                    if not order.reply.done():
                        order.reply.set_result(reply)
                except Exception as error:
                    if not order.reply.done():
                        order.reply.set_exception(error)
        self._serving = None

    async def _await_result(self, order: _Operation) -> dict[str, Any]:
        """Answer the driver's questions to a model until it gives its result.

        Waiting for the model does not count against the driver's timeout. A failed question is raised even if the
        driver catches it, so that a driver cannot ignore the cap and go on to a score.
        """
        failure: Exception | None = None
        for _ in range(_MOST_QUESTIONS + 1):
            if "ask" not in (reply := await self.pipe.receive(order.seconds)):
                if failure:
                    raise failure
                return reply
            try:
                answer = {"error": str(failure)} if failure else {"result": await order.asker(Question(**reply["ask"]))}
            except Exception as error:
                failure, answer = error, {"error": str(error)}
            self.pipe.send(compact(answer))
        self.pipe.kill()
        raise failure or PipeBroken(f"asked a model more than {_MOST_QUESTIONS} times in one call", overdue=False)

    async def _listen(self) -> None:
        while chunk := await self.pipe.stderr.read(65_536):
            self._printed = (self._printed + chunk)[-2000:]


def result_of(operation: str, reply: dict[str, Any]) -> Any:
    """Raises TechnicalFailure if the reply is an error."""
    if "error" not in reply:
        return reply["result"]
    doing = {"describe": "loading", "case_id": "initial_state, which by default calls reset and close"}
    blame = "" if operation == PLAY else f"the driver failed in {doing.get(operation, operation)}: "
    raise TechnicalFailure(blame + clip(without_secrets(reply["error"]), 600))


class WorkerPool:
    """The workers of one driver: one for each episode in progress, or one for all if the driver allows it."""

    def __init__(self, name: str, folder: Path, seconds: float, make_room: Callable[[], Awaitable[None]]) -> None:
        """`make_room` is awaited before a worker starts."""
        self._make_room = make_room
        self._command = [sys.executable, "-P", "-B", "-m", "trinity.adapters.worker", name, str(folder)]
        self._seconds, self._hides_keys = seconds, name == "agent"
        self._workers: list[Worker] = []
        self._idle: list[Worker] = []
        self._starting = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def lease(self, options: JsonObject) -> AsyncIterator[Worker]:
        worker = await self._take(options)
        try:
            yield worker
        finally:
            if not worker.shared:
                self._idle.append(worker)

    async def catalogue(self) -> Any:
        """Fetch the catalogue in a separate worker, since it needs no options and so no driver instance."""
        worker = await self._start()
        try:
            return await worker.ask("catalogue", {})
        finally:
            await worker.close()

    @property
    def size(self) -> int:
        """How many of its live workers serve one episode at a time."""
        return sum(worker.alive and not worker.shared for worker in self._workers)

    async def end_an_idle_worker(self) -> bool:
        if idle := next((worker for worker in self._idle if worker.alive and not worker.shared), None):
            self._idle.remove(idle)
            self._workers.remove(idle)
            await idle.close()
        return idle is not None

    async def close(self) -> None:
        while self._workers:
            await self._workers.pop().close()

    async def _start(self) -> Worker:
        variables = variables_without_keys() if self._hides_keys else os.environ
        return Worker(await Pipe.start([*self._command, str(os.getpid())], variables, MAX_MESSAGE_BYTES), self._seconds)

    async def _take(self, options: JsonObject) -> Worker:
        # One start at a time: a worker often falls idle sooner than another could be started.
        async with self._starting:
            self._idle = [worker for worker in self._idle if worker.pipe.alive]
            if self._idle:
                return self._idle[0] if self._idle[0].shared else self._idle.pop()
            # A hang or crash in a shared worker ends all its episodes, so their retries get separate workers.
            may_share = all(worker.pipe.alive for worker in self._workers if worker.shared)
            await self._make_room()
            self._workers.append(worker := await self._start())
            try:
                worker.shared = (await worker.ask("describe", options))["shares_process"] and may_share
            except TechnicalFailure:
                worker.pipe.kill()
                raise
            if worker.shared:
                self._idle.append(worker)
            return worker
