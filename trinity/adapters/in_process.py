"""An agent that was given as a function, and so runs in the caller's process: on threads, in place of workers."""

import asyncio
import contextlib
import json
import subprocess
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from trinity.adapters.builtin.agent import OwnAgent
from trinity.adapters.guesses import stand_in
from trinity.adapters.pool import PLAY, result_of
from trinity.adapters.worker import Service
from trinity.adapters.worlds import Asker
from trinity.core.data import JsonObject, compact
from trinity.core.errors import Interrupted
from trinity.core.secrets import without_keys


class InProcess:
    """Stands in for a pool of workers, and for each worker. A thread cannot be killed, so one that hangs is left."""

    alive = True

    def __init__(self, driver: OwnAgent, seconds: float) -> None:
        self._seconds = seconds
        self._service = Service("agent", Path(), lambda _: driver)
        # A terminal sends Ctrl-C to every process of the group, and so to any that the agent's tools have started. This
        # one dies with them, which shows whichever thread we run on, and whatever the agent makes of its dead tool.
        self._sentinel = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    @contextlib.asynccontextmanager
    async def lease(self, options: JsonObject) -> AsyncIterator["InProcess"]:
        yield self

    async def ask(self, operation: str, options: JsonObject, *arguments: object, asker: Asker = stand_in) -> Any:
        def answer() -> str:
            return self._service.reply(operation, options, [*arguments])

        try:
            async with asyncio.timeout(None if operation == PLAY else self._seconds):
                reply = await _on_a_thread(answer) if operation in (PLAY, "step") else answer()
        except TimeoutError:
            reply = compact({"error": f"it gave no answer within {self._seconds:g} s"})
        if operation in (PLAY, "step"):
            self._require_no_signal()
        return result_of(operation, json.loads(without_keys(reply.encode())))

    async def aclose(self) -> None:
        with self._sentinel:
            self._sentinel.kill()

    def _require_no_signal(self) -> None:
        """Raise Interrupted if the process group was signalled. A process with such a signal pending cannot echo."""
        assert self._sentinel.stdin and self._sentinel.stdout
        with contextlib.suppress(BrokenPipeError):
            self._sentinel.stdin.write(b".")
        if not self._sentinel.stdout.read(1):
            raise Interrupted

    async def catalogue(self) -> Any:
        return {"entries": [], "sources": {}}


def _on_a_thread(work: Callable[[], str]) -> asyncio.Future[str]:
    """Unlike an executor's threads, this one does not hold up the interpreter's exit."""
    done: Future[str] = Future()
    done.set_running_or_notify_cancel()
    threading.Thread(target=lambda: done.set_result(work()), name="trinity-agent", daemon=True).start()
    return asyncio.wrap_future(done)
