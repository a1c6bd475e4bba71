"""The pipeline as a Prefect flow: a subflow for each stage, and a task for each batch of episodes or node."""

import signal
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.client.orchestration import get_client

from trinity.core.data import clip, explain
from trinity.core.errors import TrinityError
from trinity.runtime.context import Host
from trinity.runtime.progress import Tracker
from trinity.stages.pipeline import Pending, run_pending

T = TypeVar("T")


async def _as_flow(name: str, run_name: str, work: Callable[[], Awaitable[T]]) -> T:
    """Results stay out of Prefect: the ledger is the cache, and Prefect would walk through every one of them."""
    results: list[T] = []
    own_handler = signal.getsignal(signal.SIGTERM)

    # A run name is a template unless a function gives it, and names hold the user's text.
    @flow(name=name, flow_run_name=lambda: run_name, persist_result=False)
    async def body() -> None:
        # Prefect's handler raises wherever the loop happens to be, and would lose the calls in flight.
        signal.signal(signal.SIGTERM, own_handler)
        results.append(await work())

    await body()
    return results[0]


class PrefectTracker(Tracker):
    async def stage(self, name: str, work: Callable[[], Awaitable[T]]) -> T:
        return await _as_flow(f"trinity-{name}", name, work)

    async def task(self, name: str, work: Callable[[], Awaitable[T]]) -> T:
        results: list[T] = []

        @task(name=name.split()[0], task_run_name=lambda: name, cache_policy=NO_CACHE, persist_result=False)
        async def stage_task() -> None:
            results.append(await work())

        await stage_task()
        return results[0]


async def run_flow(host: Host, pending: Pending) -> None:
    async with get_client() as client:
        if problem := await client.api_healthcheck():
            raise TrinityError(
                f"The Prefect server at PREFECT_API_URL does not answer: {clip(explain(problem), 200)}\n"
                "Start it, or unset that variable to use a private one."
            )
    host.tracker = PrefectTracker()
    await _as_flow("trinity", pending.out.resolve().name, partial(run_pending, host, pending))
