"""Using an export inside the user's own program."""

import asyncio
import contextlib
import copy
import itertools
import logging
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from trinity.config.model import ModelConfig
from trinity.config.tables import Authoring
from trinity.config.task import AgentConfig
from trinity.core.concurrency import Background, Closing
from trinity.core.data import JsonObject
from trinity.core.driver import AgentTurn, ModelAccess, Observation
from trinity.core.errors import BadInput, TrinityError
from trinity.core.model import ProviderError
from trinity.core.text import printable
from trinity.core.tools import with_tools
from trinity.harness import router as routes
from trinity.harness.agent import Agent
from trinity.harness.clients import ModelChoice, ModelChoices, UserModels, config_of, tables_of
from trinity.harness.endpoint import new_key
from trinity.harness.export import Export, KnownTask, read_export
from trinity.harness.module import Harness
from trinity.harness.production import Production
from trinity.harness.proxy import ServedHarness
from trinity.harness.recording import DEFAULT_MEGABYTES, Recorder
from trinity.harness.runner import ModuleFault, running
from trinity.models.structured import ReplyFormat, UnusableReply, ask_for, author_request

Folder = str | os.PathLike[str]
#: The share of conversations that an export on trial gets by default.
DEFAULT_SHARE = 0.1


def load(
    folder: Folder | None,
    model: ModelChoice = None,
    *,
    models: ModelChoices = (),
    environment: ModelChoice = None,
    router: ModelChoice = None,
    force: bool = False,
) -> "TrainedAgent":
    """Open an export, or with None the empty harness.

    `router` chooses a harness for tasks that the run did not route, and defaults to `model`.

    A model is a table like those under [models], a name as for TRINITY_MODEL, or a function from a request to its
    reply. With None, the TRINITY_* variables choose.

    `models` holds further models: those that the harness calls, and those that a served agent names. `environment`
    answers `llm.environment` in place of `model`.

    Without `force`, it refuses a harness that tested worse, and one that would answer in place of an untested model.
    """
    export = (read := partial(_checked_export, model, force))(folder)
    members = export.members_among(tables := tables_of(models), force=force)
    return TrainedAgent(export, read, partial(_Resources, model, tables, members, environment, router), force=force)


def _checked_export(model: ModelChoice, force: bool, folder: Folder | None) -> Export:
    if folder is None:
        routing = routes.Routing(candidates=(routes.NONE,), records=())
        return Export(release="", actor={}, agent=AgentConfig(), routing=routing, tasks={}, trained_on={}, tested_on=())
    export, name = read_export(Path(folder)), "function" if callable(model) else config_of(model).model
    if not force:
        export.require_not_worse()
        export.require_tested_if_it_acts(name)
    if not callable(model) and (problem := export.untested_with(name)):
        # Logged, since `warnings` would stop a program that treats them as errors.
        advice = "It can harm another model; `trinity evaluate` tests it."
        logging.getLogger("trinity").warning("Warning: %s %s", printable(problem), advice)
    return export


class _Resources:
    """What one process holds for an export: clients, sandboxes, and the event loop that they run on."""

    def __init__(
        self,
        model: ModelChoice,
        tables: Mapping[str, ModelConfig],
        members: Mapping[str, ModelConfig],
        environment: ModelChoice,
        router: ModelChoice,
    ) -> None:
        self.models = UserModels()
        self.models.add("actor", model)
        self.models.tables |= tables
        self.models.add_members(members)
        if environment is not None:
            self.models.add("environment", environment)
        #: The name of the model that routes.
        self.router = "actor" if router is None else "router"
        if router is not None:
            self.models.add("router", router)
        self.sandbox, self.background = self.models.sandbox, Background()
        self.background.stacks.append(own := contextlib.AsyncExitStack())
        own.push_async_callback(self.models.aclose)


def _stop_all(opened: dict[int, _Resources]) -> None:
    for each in opened.values():
        each.background.stop()


class TrainedAgent(Closing):
    """Made by `load`. It may be used from several threads, and after a fork. Close it, or use it in a `with`."""

    def __init__(
        self,
        export: Export,
        read: Callable[[Folder | None], Export],
        open_here: Callable[[], _Resources],
        *,
        force: bool,
    ) -> None:
        self._read, self._export, self._force, self._open = read, export, force, open_here
        self._settings = self._export.router or routes.RouterSettings()
        self._numbers = itertools.count(1)
        self._routed: dict[tuple[str, ...], routes.Candidate] = {}
        self._opened = {os.getpid(): self._open()}
        super().__init__(partial(_stop_all, self._opened))

    @property
    def _here(self) -> _Resources:
        """A forked process opens its own. A lock could have been inherited in its held state, so none is used."""
        if (pid := os.getpid()) not in self._opened:
            if not self._clean_up.alive:
                raise TrinityError("This agent is closed. Load the export again.")
            if self._opened.setdefault(pid, new := self._open()) is not new:
                new.background.stop()
        return self._opened[pid]

    @property
    def tasks(self) -> list[str]:
        """The ids of the tasks that it was trained or tested on."""
        return [*self._export.tasks]

    def start(self, task: str) -> "TrainedEpisode":
        """Begin an episode of one of `tasks`, or of a new task that `task` describes."""
        if not isinstance(task, str):
            raise BadInput(f"The task must be text, not a {type(task).__name__}.")
        if not self._force:
            self._export.require_not_worse(task)
        return TrainedEpisode(self, task)

    def serve(
        self,
        task: str | None = None,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        api_key: str | None = None,
        record: Folder | None = None,
        record_mb: float = DEFAULT_MEGABYTES,
        trial: Folder | None = None,
        share: float = DEFAULT_SHARE,
    ) -> "ServedAgent":
        """Serve a task's harness to your own agent, until the result is closed. With one task, it need not be named.

        Port 0 is any free one. Without `api_key` a new key is made, and "" asks for none, which only loopback allows.
        Calls and feedback are written to the folder `record`. The export `trial` gets a `share` of the conversations.
        """
        here, key = self._here, new_key() if api_key is None else api_key

        async def start() -> ServedAgent:
            async with contextlib.AsyncExitStack() as stack:
                recorder = None if record is None else Recorder(Path(record).resolve(), record_mb, key)
                production = Production(here.models, recorder and stack.enter_context(contextlib.closing(recorder)))
                await self._switch(production, task, self._export, trial, share)
                access = await stack.enter_async_context(production.listening(key, host, port))
                here.background.servers.append(kept := stack.pop_all())
            return ServedAgent(self, production, task, access, partial(here.background.end_server, kept))

        return here.background.run(start())

    async def _switch(
        self, production: Production, task: str | None, export: Export, trial: Folder | None, share: float
    ) -> None:
        if not 0 < share < 1:
            raise BadInput(f"The share of a trial must lie between 0 and 1, such as 0.1. It is {share}.")
        new = None if trial is None else await self._served(await asyncio.to_thread(self._read, trial), task)
        await production.switch(await self._served(export, task), new, share)

    async def _served(self, export: Export, task: str | None) -> ServedHarness:
        if not (tasks := [*export.tasks]):
            any_agent = KnownTask(description="", agent=export.agent, actor_names=())
            return ServedHarness(Harness(), any_agent, self._here.models)
        if task is None and len(tasks) != 1:
            raise BadInput(f"This export has several tasks. Name the one to serve: {', '.join(tasks)}.")
        if (task := tasks[0] if task is None else task) not in tasks:
            raise BadInput(f"This export has no task {task!r}. It has: {', '.join(tasks)}.")
        if not self._force:
            export.require_not_worse(task)
        self._here.models.add_members(export.members_among(self._here.models.tables, force=self._force))
        chosen, skill = export.routed(task) or (await self._route(export, task, ()), "")
        return ServedHarness(chosen.harness.with_skill(skill), export.tasks[task], self._here.models)

    async def _begin(
        self, task: str, observation: Observation, schema: JsonObject, stack: contextlib.AsyncExitStack
    ) -> tuple[str, Agent]:
        chosen, skill = self._export.routed(task) or (
            await self._route(self._export, task, ((observation, schema),)),
            "",
        )
        self._here.background.stacks.append(stack)
        runner = await stack.enter_async_context(running(chosen.harness.with_skill(skill), self._here.sandbox))
        known, models = self._export.tasks.get(task), self._here.models
        config, scope = known.agent if known else self._export.agent, f"episode={next(self._numbers)}"
        return chosen.name, Agent(config, runner, models.complete, models.traits["actor"], scope)

    async def _route(
        self, export: Export, task: str, openings: tuple[tuple[Observation, JsonObject], ...]
    ) -> routes.Candidate:
        """Choose a harness for a task. The choice is made once and reused, as in a run."""
        if (key := (task, *(each.harness.id for each in export.routing.candidates))) not in self._routed:
            known = export.tasks.get(task)
            about = known.description if known else ""
            public = routes.PublicTask(id=task, description=about, openings=openings)
            here, router = self._here, self._here.models.single.get(self._here.router)
            images = Authoring().images if router and router.config.reads_images else 0
            choice = await routes.choose(public, export.routing, self._settings, here.sandbox, self._ask_router, images)
            if choice.fallback:
                warnings.warn(
                    f"The router gave no usable choice for the new task {task!r}, so it runs bare.", stacklevel=1
                )
                return choice.candidate
            self._routed[key] = choice.candidate
        return self._routed[key]

    async def _ask_router(
        self, prompt: str, wanted: ReplyFormat[routes.HarnessPick], images: Sequence[bytes]
    ) -> routes.HarnessPick | None:
        request = author_request(prompt, self._settings.max_tokens, images)
        request = request.model_copy(update={"model": self._here.router, "address": "route"})
        with contextlib.suppress(UnusableReply):
            return await ask_for(wanted, self._here.models.complete, request)
        return None


class ServedAgent(Closing):
    """Made by `TrainedAgent.serve`. It is the `llm` that an agent takes."""

    def __init__(
        self,
        owner: TrainedAgent,
        production: Production,
        task: str | None,
        access: ModelAccess,
        stop: Callable[[], None],
    ) -> None:
        self._owner = owner  # Which would close once nothing refers to it.
        self._production, self._task = production, task
        self.base_url, self.api_key, self.model = access.base_url, access.api_key, access.model
        #: The same three for a simulated user or a judge. No harness changes its calls.
        self.environment = access.environment
        super().__init__(stop)

    @property
    def shares(self) -> dict[str, float]:
        """The share of conversations that each harness gets now, by its id."""
        return self._production.shares

    def switch(self, export: Folder | None, *, trial: Folder | None = None, share: float = DEFAULT_SHARE) -> None:
        """Serve another export at the same address, and drop no request. If one is refused, nothing changes."""
        if not self._clean_up.alive:
            raise TrinityError("This server is closed. Serve the export again.")
        owner = self._owner
        owner._here.background.run(owner._switch(self._production, self._task, owner._read(export), trial, share))


class TrainedEpisode(Closing):
    """Made by `TrainedAgent.start`. It holds a sandbox until it is closed or dropped."""

    def __init__(self, owner: TrainedAgent, task: str) -> None:
        self._owner, self._task, self._stack = owner, task, contextlib.AsyncExitStack()
        self._agent: Agent | None = None
        self._schema: JsonObject | None = None
        self._given: tuple[Mapping[str, Any] | None, Sequence[Mapping[str, Any]]] = None, ()
        self._background = owner._here.background
        super().__init__(partial(self._background.release, self._stack))
        #: The name of the harness in use, from the first action on.
        self.harness: str | None = None
        #: What the modules said before the last action.
        self.notes: list[str] = []
        #: The vetoes that the last action stands against, since the model proposed nothing that passed.
        self.overruled: list[str] = []
        #: The reply that the last action is part of, as in a Session.
        self.agent_turn: AgentTurn | None = None

    def act(
        self,
        observation: Observation | str,
        action_schema: Mapping[str, Any] | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> Any:
        """Return the next action. The schema and tools are as in a Session, and may be omitted while unchanged.

        Raises TrinityError if the model gives no valid action, or a module fails. The episode is then over.
        """
        if not self._clean_up.alive:
            raise TrinityError("This episode is over. Start another.")
        given = (self._given[0] if action_schema is None else action_schema, self._given[1] if tools is None else tools)
        if given != self._given:
            try:
                self._schema, self._given = with_tools(*given), copy.deepcopy(given)
            except ValueError as error:
                raise BadInput(str(error)) from None
        if self._schema is None:
            raise BadInput("The first action of an episode needs an action_schema.")
        if not isinstance(observation, Observation | str):
            raise BadInput("The observation must be text or an Observation; JSON goes in Observation(data=...).")
        seen = Observation(text=observation) if isinstance(observation, str) else observation
        try:
            return self._background.run(self._act(seen, self._schema))
        except BaseException:
            self.close()
            raise

    async def _act(self, observation: Observation, schema: JsonObject) -> Any:
        if self._agent is None:
            self.harness, self._agent = await self._owner._begin(self._task, observation, schema, self._stack)
        try:
            decision = await self._agent.act(observation, schema)
        except ModuleFault as fault:
            raise TrinityError(f"No action: {fault}.") from None
        except ProviderError as error:
            raise TrinityError(f"The model does not answer: {error}") from None
        self.overruled, self.agent_turn = [veto.text for veto in decision.overruled], decision.turn
        self.notes = [note.text for note in decision.notes] + [f"Overruled: {text}" for text in self.overruled]
        if decision.problem is not None:
            raise TrinityError(f"The model gave no valid action: {decision.problem}.")
        return decision.action
