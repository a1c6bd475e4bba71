"""The pipeline as a Prefect flow: a subflow for each stage, and a task for each batch of episodes or node."""

from collections.abc import Awaitable, Callable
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


class PrefectTracker(Tracker):
    """Results stay out of Prefect: the ledger is the cache, and Prefect would walk through every one of them."""

    async def stage(self, name: str, work: Callable[[], Awaitable[T]]) -> T:
        results: list[T] = []

        @flow(name=f"trinity-{name}", flow_run_name=name, persist_result=False)
        async def stage_flow() -> None:
            results.append(await work())

        await stage_flow()
        return results[0]

    async def task(self, name: str, work: Callable[[], Awaitable[T]]) -> T:
        results: list[T] = []

        # A run name is a template unless a function gives it, and task ids are the user's text.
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

    @flow(name="trinity", flow_run_name=lambda: pending.out.resolve().name, persist_result=False)
    async def pipeline() -> None:
        await run_pending(host, pending)

    host.tracker = PrefectTracker()
    await pipeline()
