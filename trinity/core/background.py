"""Asynchronous work behind a blocking interface."""

import asyncio
import contextlib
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
        self._stopped = False
        #: Closed by `stop`, the latest first.
        self.stacks: list[contextlib.AsyncExitStack] = []

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        return self.start(work).result()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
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

        if not self._stopped:
            asyncio.run_coroutine_threadsafe(release(), self._loop)

    def stop(self) -> None:
        async def finish() -> None:
            await asyncio.gather(*(asyncio.all_tasks() - {asyncio.current_task()}), return_exceptions=True)
            while self.stacks:
                await self.stacks.pop().aclose()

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
