"""The pipeline as a Prefect flow: a subflow for each stage, and a task for each batch of episodes or node."""

import contextlib
import gc
import sys

from prefect.client.orchestration import get_client

from trinity.core.errors import TrinityError
from trinity.core.text import clip, explain
from trinity.flows.interrupts import Stopper
from trinity.flows.launch import run_here_or_on_dask
from trinity.flows.publishing import publish
from trinity.flows.tracker import PrefectTracker
from trinity.runtime.host import Host
from trinity.stages.pipeline.run import Pending


async def require_server() -> None:
    async with get_client() as client:
        if problem := await client.api_healthcheck():
            raise TrinityError(
                f"The Prefect server at PREFECT_API_URL does not answer: {clip(explain(problem), 200)}\n"
                "Start it, or unset that variable to use a private one."
            )
        try:
            await client.read_flows(limit=1)
        except Exception as error:
            raise TrinityError(
                f"The Prefect server at PREFECT_API_URL refuses: {clip(explain(error), 200)}\n"
                "If it has a password, set PREFECT_API_AUTH_STRING."
            ) from None


async def run_flow(host: Host, pending: Pending, stopper: Stopper, *, has_ui: bool) -> None:
    """Run a command's pending stages as a flow. If the server `has_ui`, publish the run's artifacts too."""

    async def work() -> None:
        try:
            await run_stages(host, pending, stopper)
        finally:
            if has_ui:
                with contextlib.suppress(Exception):  # Do not hide how the run ended. `metrics` can publish again.
                    await publish(pending.out)

    await require_server()
    await PrefectTracker(stopper.stop).flow("trinity", pending.out.resolve().name, work)


async def run_stages(host: Host, pending: Pending, stopper: Stopper) -> None:
    """Run the pending stages inside the current flow."""
    host.tracker = PrefectTracker(stopper.stop)
    # A full garbage collection would traverse all that Prefect has imported, and block every episode meanwhile.
    gc.freeze()
    gc.set_threshold(20_000)
    # DuckDB takes the interpreter lock many times in each commit, and by default waits up to 5 ms for it each time.
    sys.setswitchinterval(0.0005)
    await run_here_or_on_dask(host, pending)
