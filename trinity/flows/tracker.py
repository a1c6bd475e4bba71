"""The parts of a run as Prefect flows and tasks."""

import asyncio
import signal
import uuid
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.exceptions import Abort, ObjectNotFound, Pause
from prefect.states import Cancelled, Completed, Failed

from trinity.core.errors import Interrupted, LimitReached, TrinityError
from trinity.core.notices import AGAIN
from trinity.core.progress import Tracker
from trinity.core.text import clip, explain
from trinity.flows.server import ServerLost
from trinity.flows.watching import force_state, watched
from trinity.flows.wording import for_forms

T = TypeVar("T")


def state_of(error: BaseException) -> State[Any]:
    """Turn an error into a state for a flow or task to return, so that the UI shows a message and no traceback."""
    if isinstance(error, Interrupted | asyncio.CancelledError):
        return Cancelled(message="Stopped. Launch it again with the same `out` to go on.")
    message = error.notice if isinstance(error, TrinityError) else repr(error)
    name = "Capped" if isinstance(error, LimitReached) else "Failed"
    return Failed(message=clip(for_forms(message), 2000), name=name)


class _TrackedWork(Generic[T]):
    """Keeps a result or error out of Prefect, which would traverse every result. The ledger is the cache."""

    def __init__(self, work: Callable[[], Awaitable[T]]) -> None:
        self._work = work
        self._results: list[T] = []
        self._error: BaseException | None = None

    async def execute(self) -> State[Any]:
        try:
            self._results.append(await self._work())
        except (Exception, asyncio.CancelledError) as error:
            self._error = error
            return state_of(error)
        return Completed()

    async def track(self, tracked: Callable[..., Awaitable[object]]) -> T:
        try:
            await tracked(return_state=True)
        except (Pause, Abort):
            self._error = self._error or Interrupted()
        except Exception as error:
            self._error = self._error or ServerLost(
                f"The Prefect server failed: {clip(explain(error), 200)}\n", AGAIN, " to go on."
            )
        if self._error or not self._results:
            raise self._error or Interrupted()
        return self._results[0]


class PrefectTracker(Tracker):
    def __init__(self, stop: Callable[[], None]) -> None:
        """`stop` is called if one of its flow runs is paused, cancelled or deleted."""
        self._stop = stop

    async def stage(self, name: str, work: Callable[[], Awaitable[T]]) -> T:
        return await self.flow(f"trinity-{name}", name, work)

    async def flow(self, name: str, run_name: str, work: Callable[[], Awaitable[T]]) -> T:
        tracked_work, own_handler = _TrackedWork(work), signal.getsignal(signal.SIGTERM)

        async def body() -> State[Any]:
            # Prefect's handler raises wherever the loop happens to be, and would lose the calls in flight.
            signal.signal(signal.SIGTERM, own_handler)
            async with watched(self._stop):
                state = await tracked_work.execute()
            if state.is_cancelled():
                try:
                    await force_state(state)  # Prefect would leave the stage of a paused launch as Running.
                except ObjectNotFound:
                    raise Abort from None  # It was deleted, and Prefect would log a traceback.
            return state

        # Prefect finds a resumed launch's subflows by this name and their order, and would skip one that had ended.
        body.__qualname__ = uuid.uuid4().hex
        # Prefect treats a string run name as a template, and names hold the user's text, so pass a function.
        as_flow = flow(name=name, flow_run_name=lambda: run_name, persist_result=False)
        return await tracked_work.track(as_flow(body))

    async def task(self, name: str, work: Callable[[], Awaitable[T]]) -> T:
        tracked_work = _TrackedWork(work)

        @task(name=name.split()[0], task_run_name=lambda: name, cache_policy=NO_CACHE, persist_result=False)
        async def stage_task() -> State[Any]:
            return await tracked_work.execute()

        return await tracked_work.track(stage_task)
