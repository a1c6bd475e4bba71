"""Asynchronous work behind a blocking interface."""

import asyncio
import contextlib
import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from trinity.core.errors import TrinityError

T = TypeVar("T")


class Background:
    """An event loop in its own thread, as the caller may be in another loop and a sandbox dies with its thread."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="trinity", daemon=True)
        self._thread.start()
        self._stopped, self._pid = False, os.getpid()
        #: Closed by `stop` before it waits for other work, since a server's work has no end of its own.
        self.servers: list[contextlib.AsyncExitStack] = []
        #: Closed by `stop`, the latest first.
        self.stacks: list[contextlib.AsyncExitStack] = []

    @property
    def is_inherited(self) -> bool:
        """Whether it belongs to the process that this one was forked from. Its thread does not run here."""
        return os.getpid() != self._pid

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return self.start(work).result()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self.is_inherited:
            work.close()
            raise TrinityError("This was started before the process forked. Start it again in this process.")
        if self._stopped:
            work.close()
            raise TrinityError("This agent is closed. Load the export again.")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def release(self, stack: contextlib.AsyncExitStack) -> None:
        """Close one stack early. It does not wait, since the garbage collector may call it from any thread."""

        async def release() -> None:
            if stack in self.stacks:
                self.stacks.remove(stack)
                await stack.aclose()

        if not self._stopped and not self.is_inherited:
            asyncio.run_coroutine_threadsafe(release(), self._loop)

    def end_server(self, stack: contextlib.AsyncExitStack) -> None:
        """Close one of `servers`, and wait for that."""
        if stack in self.servers and not self.is_inherited:
            self.servers.remove(stack)
            self.run(stack.aclose())

    def stop(self) -> None:
        async def finish() -> None:
            while self.servers:
                await self.servers.pop().aclose()
            await asyncio.gather(*(asyncio.all_tasks() - {asyncio.current_task()}), return_exceptions=True)
            while self.stacks:
                await self.stacks.pop().aclose()

        if self.is_inherited:
            # Never collected: its pipes' finalizers would act on the parent's sandboxes and event loop.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            return
        self._stopped = True
        done = asyncio.run_coroutine_threadsafe(finish(), self._loop)
        done.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._loop.stop))
        if threading.current_thread() is not self._thread:
            self._thread.join()
            self._loop.close()


class Closing:
    """Cleans up once: when closed, at the end of a `with`, or when it is dropped."""

    def __init__(self, clean_up: Callable[[], None]) -> None:
        self._clean_up = weakref.finalize(self, clean_up)

    def close(self) -> None:
        self._clean_up()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
