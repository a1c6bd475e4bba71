"""Following a flow run's record. Pause and Delete in Prefect change only that record, and stop no process."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any
from uuid import UUID

from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import FlowRun, State, StateDetails, StateType
from prefect.exceptions import Abort, ObjectNotFound, Pause
from prefect.runtime import flow_run

_POLL_SECONDS = 1
_PAUSED = "Paused. Nothing is spent until you choose Resume, however long that takes."


@contextlib.asynccontextmanager
async def watched(stop: Callable[[], None]) -> AsyncIterator[None]:
    """Call `stop` if the current flow run is deleted, or is given any state but Running."""

    async def watch() -> None:
        while True:
            with contextlib.suppress(Exception):  # The run goes on while its server is away.
                if (record := await _read_flow_run()) is None or record.state_type != StateType.RUNNING:
                    stop()
                    return await _keep_resumable(record)
            await asyncio.sleep(_POLL_SECONDS)

    watching = asyncio.create_task(watch())
    try:
        yield
    finally:
        watching.cancel()


async def exit_if_paused_or_deleted() -> None:
    """End a form's process without a final state if its run was paused or deleted, or has been resumed already."""
    try:
        record = await _read_flow_run()
        await _keep_resumable(record)
    except Exception:  # The server is away.
        return
    if record is None or record.state_type == StateType.SCHEDULED:
        raise Abort
    if record.state_type == StateType.PAUSED:
        raise Pause(state=record.state)


async def force_state(state: State[Any]) -> None:
    """Set the current flow run's state, where Prefect's rules or its engine would leave it as it is."""
    async with get_client() as client:
        await client.set_flow_run_state(UUID(flow_run.id), state, force=True)


async def _read_flow_run() -> FlowRun | None:
    async with get_client() as client:
        try:
            return await client.read_flow_run(UUID(flow_run.id))
        except ObjectNotFound:
            return None


async def _keep_resumable(record: FlowRun | None) -> None:
    """Make Resume start a paused form in a new process. Prefect would also fail it once the pause's timeout is over."""
    state = record.state if record and record.deployment_id else None
    if state and state.is_paused() and state.message != _PAUSED:
        details = StateDetails(pause_reschedule=True)
        await force_state(State(type=StateType.PAUSED, name="Suspended", message=_PAUSED, state_details=details))
