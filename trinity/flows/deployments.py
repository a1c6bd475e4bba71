"""Deploying the forms, and starting a process for each launch of one."""

import asyncio
import contextlib
import inspect
import signal
from collections.abc import Callable
from pathlib import Path
from uuid import UUID

from prefect.runner import Runner
from prefect.runner._process_manager import ProcessManager
from prefect.types.entrypoint import EntrypointType

from trinity.flows.forms import DRAIN_SECONDS, FORMS
from trinity.flows.pipeline import require_server

_ASK_SECONDS, _MOST_AT_ONCE = 1, 8


async def serve_forms(project: Path | None, announce: Callable[[UUID], None]) -> None:
    """Serve the forms until SIGINT or SIGTERM, which cancels the launches that are running.

    `announce` is called once they can be launched, with the id of the deployment to start with.
    """
    await require_server()
    runner = Runner(name="trinity", query_seconds=_ASK_SECONDS, limit=_MOST_AT_ONCE, pause_on_shutdown=False)
    defaults, ids = _defaults(project), {}
    for form in FORMS:
        own = {name: value for name, value in defaults.items() if name in form.parameters.properties}
        deployment = await form.ato_deployment(
            form.fn.__name__,
            description=inspect.getdoc(form.fn),
            parameters=own,
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        ids[deployment.name] = await runner.aadd_deployment(deployment)
    serving, stop = asyncio.create_task(runner.start()), asyncio.Event()
    while not runner.started and not serving.done():
        await asyncio.sleep(0.05)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    announce(ids["run"])
    await asyncio.wait([serving, asyncio.create_task(stop.wait())], return_when=asyncio.FIRST_COMPLETED)
    # A second signal ends this process at once. The launches still record their calls in flight, as orphans.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    if not serving.done():
        await runner.astop()
    await serving


async def _kill_patiently(
    self: ProcessManager, flow_run_id: UUID, grace_seconds: float = 0, *, force: bool = False
) -> None:
    """End a launch. Prefect's own way kills it after a fixed 30 seconds, so a slower call would be paid twice."""
    if (process := self.get(flow_run_id)) is None:
        return
    with contextlib.suppress(ProcessLookupError):
        process.graceful_kill()
        try:
            async with asyncio.timeout(0 if force else DRAIN_SECONDS):
                while process.is_alive():
                    await asyncio.sleep(0.2)
        except TimeoutError:
            process.hard_kill()


ProcessManager.kill = _kill_patiently  # type: ignore[method-assign]


def _defaults(project: Path | None) -> dict[str, str]:
    if project is None:
        return {}
    run = str((project if project.is_dir() else project.parent) / "run")
    return {"project": str(project), "out": run, "run": run}
