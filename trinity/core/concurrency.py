"""Running asynchronous work: several pieces at once, or in the background of a blocking caller."""

import asyncio
import contextlib
import ctypes
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, Self, TypeVar, cast

from trinity.core.errors import TrinityError

T = TypeVar("T")


async def together(work: Iterable[Awaitable[T]]) -> list[T]:
    """Run the work concurrently, and return the results in order.

    If one piece fails, the others still finish before the error is raised, so that paid calls get recorded.
    """
    outcomes = await asyncio.gather(*work, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return cast(list[T], outcomes)


class Background:
    """An event loop in a thread of its own.

    The caller may already be running a loop. Also, a sandbox ends with the thread that started it.
    """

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
        """Whether this process is a fork of the one that started the loop. Threads do not survive a fork."""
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
            # Keep it from being garbage collected: its pipes' finalizers would close the parent's sandboxes.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            return
        self._stopped = True
        done = asyncio.run_coroutine_threadsafe(finish(), self._loop)
        done.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._loop.stop))
        if threading.current_thread() is not self._thread:
            self._thread.join()
            self._loop.close()


class Closing:
    """A base class that cleans up exactly once: on `close`, at the end of a `with`, or on garbage collection."""

    def __init__(self, clean_up: Callable[[], None]) -> None:
        self._clean_up = weakref.finalize(self, clean_up)

    def close(self) -> None:
        self._clean_up()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
