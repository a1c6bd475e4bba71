"""Deploying the forms, and starting a process for each launch of one."""

import asyncio
import inspect
import signal
from collections.abc import Callable
from pathlib import Path
from uuid import UUID

from prefect.runner import Runner
from prefect.types.entrypoint import EntrypointType

from trinity.flows.forms import FORMS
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
    if not serving.done():
        await runner.astop()
    await serving


def _defaults(project: Path | None) -> dict[str, str]:
    if project is None:
        return {}
    run = str((project if project.is_dir() else project.parent) / "run")
    return {"project": str(project), "out": run, "run": run}
