"""The commands that look for trouble before it costs anything: `check` and `doctor`."""

import asyncio
import contextlib
from collections.abc import Iterator
from pathlib import Path

from trinity.adapters.check import check_tasks
from trinity.cli.text import printable
from trinity.config.loading import load_project, model_from_variables
from trinity.config.presets import price_of
from trinity.config.project import Limits, ModelConfig, Project
from trinity.core.errors import TrinityError
from trinity.models.http import require_reachable
from trinity.models.providers import require_usable
from trinity.runtime.context import open_host
from trinity.sandbox.bubblewrap import Bubblewrap
from trinity.stages.plan import fingerprints
from trinity.stages.preflight import cap_warning


def check_drivers(path: Path) -> None:
    async def check() -> dict[str, str | None]:
        async with open_host(*load_project(path)) as host:
            return await check_tasks(host.environments, host.project.tasks)

    findings = asyncio.run(check())
    for task, problem in findings.items():
        print(printable(f"FAIL  {task}: {problem}" if problem else f"ok    {task}"))
    if failed := sum(map(bool, findings.values())):
        raise TrinityError(f"{failed} of {len(findings)} tasks fail the check.")


class Diagnosis:
    def __init__(self) -> None:
        self.failures = 0

    @contextlib.contextmanager
    def of(self, subject: str) -> Iterator[None]:
        try:
            yield
        except TrinityError as error:
            self.failures += 1
            print(printable(f"FAIL  {subject}: {error}"))
        else:
            print(printable(f"ok    {subject}"))


def diagnose(path: Path | None) -> None:
    project, folder = load_project(path) if path else (None, Path())
    diagnosis = Diagnosis()
    with diagnosis.of("sandbox (bubblewrap)"):
        try_sandbox()
    for name, config in (project.models_in_use() if project else {"default": model_from_variables()}).items():
        with diagnosis.of(f"models.{name} ({_describe(config)})"):
            require_usable(config, folder)
            if config.base_url:
                require_reachable(config.base_url)
    if project:
        with diagnosis.of("drivers load"):
            asyncio.run(_load_drivers(project, folder))
        with diagnosis.of(f"limits ({_caps(project.limits)})"):
            if warning := cap_warning(project):
                print(f"Warning: {warning}")
    if diagnosis.failures:
        raise TrinityError(f"{diagnosis.failures} checks failed.")


def _caps(limits: Limits) -> str:
    caps = limits.model_dump(include={"max_usd", "max_calls"}, exclude_none=True)
    return ", ".join(f"{name} = {value}" for name, value in caps.items()) or "no cap is set"


def _describe(config: ModelConfig) -> str:
    price = price_of(config)
    rates = "price unknown" if price is None else f"${price.input:g} in and ${price.output:g} out per million tokens"
    return f"{config.provider}, {config.model}, {rates}"


def try_sandbox() -> None:
    async def enter() -> None:
        sandbox = Bubblewrap(Limits().module_seconds)
        async with sandbox.cell():
            pass
        await sandbox.close()

    asyncio.run(enter())


async def _load_drivers(project: Project, folder: Path) -> None:
    async with open_host(project, folder) as host:
        await fingerprints(host)
