"""What a stage is given to work with."""

import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from pathlib import Path

from trinity.adapters.environment import Environments
from trinity.adapters.worlds import Playable
from trinity.config.project import Project
from trinity.core.model import Model, Role
from trinity.core.sandbox import Sandbox
from trinity.harness.export import read_export
from trinity.models.providers import open_model
from trinity.runtime.authors import Authors
from trinity.runtime.budget import Budget
from trinity.runtime.calls import Calls
from trinity.runtime.journal import Address, Journal
from trinity.runtime.loop import Link, Setup, play_out
from trinity.runtime.player import Player
from trinity.runtime.progress import Progress, Tracker
from trinity.runtime.remote import Remote
from trinity.sandbox.workers import Workers


@dataclass
class Host:
    """What outlives a stage: the models and the workers. Each starts on first use."""

    project: Project
    environments: Environments
    sandbox: Sandbox
    progress: Progress
    tracker: Tracker = field(default_factory=Tracker)
    #: Of the stage that is running.
    budget: Budget | None = None
    models: dict[str, Model] = field(default_factory=dict)
    #: Where episodes and sandbox work go, if not to this machine.
    remote: Remote | None = None

    async def play_here(self, setup: Setup, environment: Playable, link: Link) -> dict[str, object]:
        return await play_out(setup, environment, self.sandbox, link)

    def model_for(self, role: Role) -> Model:
        name = self.project.model_name(role)
        if name not in self.models:
            config = self.project.models[name]
            if config.provider == "local":
                self.progress.say(f"Loading {config.model}, after downloading it if this is its first use")
            self.models[name] = open_model(config, self.environments.folder, self.progress.say)
        return self.models[name]


@contextlib.asynccontextmanager
async def open_host(project: Project, folder: Path, progress: Progress | None = None) -> AsyncIterator[Host]:
    if project.training.start_from is not None and project.given.export is None:
        project = project.with_given(export=read_export(folder / project.training.start_from).as_json())
    environments = Environments(folder, project.limits.driver_seconds)
    sandbox = Workers(project.limits.module_seconds)
    host = Host(project, environments, sandbox, progress or Progress())
    try:
        yield host
    finally:
        await environments.aclose()
        await sandbox.close()
        for model in host.models.values():
            await model.close()


class Context:
    """One stage's view of the run. Recording, retries and the cap are behind `player` and `authors`."""

    def __init__(self, stage: str, host: Host, journal: Journal, budget: Budget, *, finish: bool = False) -> None:
        self.address = Address(stage)
        self.project, self.environments = host.project, host.environments
        self.sandbox: Sandbox = host.remote or host.sandbox
        self.progress, self.tracker = host.progress, host.tracker
        self.journal, self.budget = journal, budget
        #: The user asked to stop training and test what was kept.
        self.finish = finish
        model_for: Callable[[Role], Model] | None = None if journal.replaying else host.model_for
        self.calls = Calls(self.project, journal, budget, self.progress, model_for)
        self.player = Player(
            self.project, journal, self.calls, budget, self.environments, host.remote or host.play_here
        )
        self.authors = Authors(self.calls, journal, self.project.authoring.max_tokens)

    async def warn(self, address: Address, text: str) -> None:
        """Tell the user now, and again in `metrics`."""
        self.progress.warn(text)
        await self.journal.record("warning", address, {"text": text})
