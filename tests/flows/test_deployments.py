import asyncio
import inspect
import uuid

import anyio
from prefect.runner._process_manager import ProcessHandle, ProcessManager

from trinity.flows.deployments import kill_after_draining


def parameters(function):
    return [(each.name, each.kind) for each in inspect.signature(function).parameters.values()]


def test_a_cancelled_launch_is_not_killed_when_prefects_patience_ends():
    """If this fails with a new release of Prefect, the private method that `serve` replaces has changed."""
    assert parameters(kill_after_draining) == parameters(ProcessManager.kill)

    async def cancel():
        """The process stands for a launch that records a slow call after SIGTERM."""
        script = "trap 'sleep 0.2; exit 7' TERM; echo ready; while :; do sleep 0.05; done"
        async with await anyio.open_process(["sh", "-c", script]) as process, ProcessManager() as manager:
            await process.stdout.receive()
            await manager.add(launched := uuid.uuid4(), ProcessHandle(process))
            await kill_after_draining(manager, launched, grace_seconds=0)
            return await process.wait()

    assert asyncio.run(cancel()) == 7
