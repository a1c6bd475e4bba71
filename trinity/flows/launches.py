"""What happens inside the flow of a form: the run, its stop, and its state."""

import os
import signal
import time
from collections.abc import Awaitable, Callable
from typing import Any

from prefect import get_run_logger
from prefect.client.schemas.objects import State
from prefect.states import Completed

from trinity.core import lifeline
from trinity.core.errors import Interrupted, TrinityError
from trinity.core.text import printable
from trinity.flows.orders import Launch
from trinity.flows.pipeline import run_stages
from trinity.flows.progress import FlowProgress
from trinity.flows.tracker import state_of

_GRACE_SECONDS = 30


async def launch(order: Callable[[], Launch]) -> State[Any]:
    async def work() -> None:
        lifeline.when_orphaned(os.getppid(), _stop_unbidden)
        progress = FlowProgress()
        async with progress.shown(), order().opened(progress, patient=True) as (host, pending):
            await run_stages(host, pending, watched=True)

    return await reported(work)


def _stop_unbidden() -> None:
    """`serve` was killed. Do as its runner would have done on Cancel."""
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)


async def reported(work: Callable[[], Awaitable[None]]) -> State[Any]:
    try:
        await work()
    except (TrinityError, OSError) as error:
        if not isinstance(error, Interrupted):
            get_run_logger().error("%s", printable(str(error)))
        return state_of(error)
    return Completed()
