"""The parts of a run as Prefect flows and tasks."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.states import Cancelled, Completed, Failed

from trinity.core.errors import Interrupted, LimitReached, TrinityError
from trinity.core.text import clip, explain
from trinity.flows.server import ServerLost
from trinity.runtime.progress import Tracker

T = TypeVar("T")


def state_of(error: BaseException) -> State[Any]:
    """Returned by a flow or a task, it is shown as its message, where an exception would show a traceback."""
    if isinstance(error, Interrupted | asyncio.CancelledError):
        return Cancelled(message="Stopped. Launch it again with the same `out` to go on.")
    message = str(error) if isinstance(error, TrinityError) else repr(error)
    return Failed(message=clip(message, 2000), name="Capped" if isinstance(error, LimitReached) else "Failed")


class _Work(Generic[T]):
    """Results stay out of Prefect: the ledger is the cache, and Prefect would walk through every one of them."""

    def __init__(self, work: Callable[[], Awaitable[T]]) -> None:
        self._work = work
        self._results: list[T] = []
        self._error: BaseException | None = None

    async def inside(self) -> State[Any]:
        try:
            self._results.append(await self._work())
        except (Exception, asyncio.CancelledError) as error:
            self._error = error
            return state_of(error)
        return Completed()

    async def outside(self, tracked: Callable[..., Awaitable[object]]) -> T:
        try:
            await tracked(return_state=True)
        except Exception as error:
            self._error = self._error or ServerLost(
                f"The Prefect server failed: {clip(explain(error), 200)}\nRun the same command to go on."
            )
        if self._error or not self._results:
            raise self._error or Interrupted()
        return self._results[0]


class PrefectTracker(Tracker):
    async def stage(self, name: str, work: Callable[[], Awaitable[T]]) -> T:
        return await self.flow(f"trinity-{name}", name, work)

    async def flow(self, name: str, run_name: str, work: Callable[[], Awaitable[T]]) -> T:
        kept, own_handler = _Work(work), signal.getsignal(signal.SIGTERM)

        # A run name is a template unless a function gives it, and names hold the user's text.
        @flow(name=name, flow_run_name=lambda: run_name, persist_result=False)
        async def body() -> State[Any]:
            # Prefect's handler raises wherever the loop happens to be, and would lose the calls in flight.
            signal.signal(signal.SIGTERM, own_handler)
            return await kept.inside()

        return await kept.outside(body)

    async def task(self, name: str, work: Callable[[], Awaitable[T]]) -> T:
        kept = _Work(work)

        @task(name=name.split()[0], task_run_name=lambda: name, cache_policy=NO_CACHE, persist_result=False)
        async def stage_task() -> State[Any]:
            return await kept.inside()

        return await kept.outside(stage_task)
