import asyncio
import uuid

import anyio


def test_a_cancelled_launch_is_not_killed_when_prefects_patience_ends():
    from prefect.runner._process_manager import ProcessHandle, ProcessManager

    import trinity.flows.deployments  # noqa: F401

    async def cancel():
        """The process stands for a launch that records a slow call after SIGTERM."""
        script = "trap 'sleep 0.2; exit 7' TERM; echo ready; while :; do sleep 0.05; done"
        async with await anyio.open_process(["sh", "-c", script]) as process, ProcessManager() as manager:
            await process.stdout.receive()
            await manager.add(launched := uuid.uuid4(), ProcessHandle(process))
            await manager.kill(launched, grace_seconds=0)
            return await process.wait()

    assert asyncio.run(cancel()) == 7
