"""An export at work inside the user's own program."""

import asyncio
import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Coroutine, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from trinity.config.loading import model_from_variables
from trinity.config.project import Authoring, Limits, ModelConfig
from trinity.core.data import JsonObject, explain
from trinity.core.driver import Observation
from trinity.core.errors import BadInput, TrinityError
from trinity.core.model import Message, Model, ProviderError, Reply, Request
from trinity.core.schemas import require_schema
from trinity.harness import router as routes
from trinity.harness.agent import Agent
from trinity.harness.export import Export, read_export
from trinity.harness.runner import ModuleFault, running
from trinity.models.function import Function, FunctionModel
from trinity.models.providers import open_model
from trinity.models.retries import persist
from trinity.sandbox.bubblewrap import Bubblewrap

T = TypeVar("T")
ModelChoice = str | Mapping[str, Any] | Function | None


def load(folder: str | os.PathLike[str], model: ModelChoice = None, *, router: ModelChoice = None) -> "TrainedAgent":
    """Open an export. `router` chooses a harness for tasks that the run did not route, and defaults to `model`.

    A model is a table like those under [models], a name as for TRINITY_MODEL, or a function from a request to its
    reply. With None, the TRINITY_* variables choose.
    """
    export, actor = read_export(Path(folder)), _Line(model)
    return TrainedAgent(export, actor, actor if router is None else _Line(router))


class _Line:
    """A model, with its retries."""

    def __init__(self, choice: ModelChoice) -> None:
        self.model: Model
        if callable(choice):
            self.model, self._retries = FunctionModel(choice), 0
            return
        try:
            config = ModelConfig(**choice) if isinstance(choice, Mapping) else model_from_variables(choice)
        except ValueError as error:
            raise BadInput(f"The model's table is not valid: {explain(error)}.") from None
        self.model, self._retries = open_model(config), config.retries

    async def ask(self, request: Request, address: str) -> Reply:
        attempt = partial(self.model.complete, request.model_copy(update={"address": address}))
        try:
            return await persist(attempt, self._retries, lambda error, seconds: None)
        except ProviderError as error:
            raise TrinityError(f"The model does not answer: {error}") from None


class TrainedAgent:
    """Made by `load`. Its episodes may be played from several threads. Close it, or use it in a `with`."""

    def __init__(self, export: Export, actor: _Line, router: _Line) -> None:
        self._export, self._actor, self._router = export, actor, router
        self._sandbox = Bubblewrap(Limits().module_seconds)
        self._open: set[contextlib.AsyncExitStack] = set()
        self._numbers = itertools.count(1)
        self._routed: dict[str, routes.Candidate] = {}
        # A loop of its own: the caller may be inside another, and sandboxes end with the thread that started them.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="trinity", daemon=True)
        self._thread.start()
        self._close = weakref.finalize(
            self, _shut_down, self._loop, self._thread, self._open, self._sandbox, actor, router
        )

    @property
    def tasks(self) -> list[str]:
        """The ids of the tasks that it was trained or tested on."""
        return [*self._export.tasks]

    def start(self, task: str) -> "TrainedEpisode":
        """Begin an episode of one of `tasks`, or of a new task that `task` describes."""
        return TrainedEpisode(self, task)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        if not self._close.alive:
            work.close()
            raise TrinityError("This agent is closed. Load the export again.")
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _begin(
        self, task: str, observation: Observation, schema: JsonObject, stack: contextlib.AsyncExitStack
    ) -> tuple[str, Agent]:
        chosen, skill = self._export.routed(task) or (await self._route(task, observation, schema), "")
        self._open.add(stack)
        runner = await stack.enter_async_context(running(chosen.harness.with_skill(skill), self._sandbox))
        known, scope = self._export.tasks.get(task), f"episode={next(self._numbers)}"

        async def actor(request: Request, step: int, ask: int) -> Reply:
            return await line.ask(request, f"{scope}/step={step}/ask={ask}")

        line = self._actor
        return chosen.name, Agent(known.agent if known else self._export.agent, runner, actor)

    async def _route(self, task: str, observation: Observation, schema: JsonObject) -> routes.Candidate:
        """A task is routed once, as in a run."""
        if task not in self._routed:
            known, routing = self._export.tasks.get(task), self._export.routing
            about = known.description if known else ""
            public = routes.PublicTask(id=task, description=about, openings=((observation, schema),))
            chars = Authoring().evidence_chars // 4
            choice = await routes.choose(
                public, routing.candidates, routing.records, self._sandbox, self._choose, chars
            )
            if choice.fallback:
                return choice.candidate
            self._routed[task] = choice.candidate
        return self._routed[task]

    async def _choose(self, prompt: str, schema: JsonObject) -> Any:
        messages = (Message(role="user", text=prompt),)
        request = Request(system="", messages=messages, reply_schema=schema, max_tokens=Authoring().max_tokens)
        with contextlib.suppress(ValueError):
            return (await self._router.ask(request, "route")).read(schema)
        return None


class TrainedEpisode:
    """Made by `TrainedAgent.start`. It holds a sandbox until it is closed or dropped."""

    def __init__(self, owner: TrainedAgent, task: str) -> None:
        self._owner, self._task, self._stack = owner, task, contextlib.AsyncExitStack()
        self._agent: Agent | None = None
        self._schema: JsonObject | None = None
        self._close = weakref.finalize(self, _release, owner._loop, owner._open, self._stack)
        #: The name of the harness in use, from the first action on.
        self.harness: str | None = None
        #: What the modules said before the last action.
        self.notes: list[str] = []

    def act(self, observation: Observation | str, action_schema: Mapping[str, Any] | None = None) -> Any:
        """The next action. The schema may be left out while it stays the same.

        Raises TrinityError if the model gives no valid action, or a module fails. The episode is then over.
        """
        if not self._close.alive:
            raise TrinityError("This episode is over. Start another.")
        if action_schema is not None and action_schema != self._schema:
            try:
                require_schema({**action_schema})
            except ValueError as error:
                raise BadInput(f"action_schema {error}") from None
            self._schema = {**action_schema}
        if self._schema is None:
            raise BadInput("The first action of an episode needs an action_schema.")
        seen = Observation(text=observation) if isinstance(observation, str) else observation
        try:
            return self._owner._run(self._act(seen, self._schema))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _act(self, observation: Observation, schema: JsonObject) -> Any:
        if self._agent is None:
            self.harness, self._agent = await self._owner._begin(self._task, observation, schema, self._stack)
        try:
            decision = await self._agent.act(observation, schema)
        except ModuleFault as fault:
            raise TrinityError(f"No action: {fault}.") from None
        self.notes = [note.text for note in decision.notes]
        if decision.problem is not None:
            raise TrinityError(f"The model gave no valid action: {decision.problem}.")
        return decision.action


def _release(
    loop: asyncio.AbstractEventLoop, stacks: set[contextlib.AsyncExitStack], stack: contextlib.AsyncExitStack
) -> None:
    """This may run in any thread, when an episode is collected, so it does not wait."""

    async def release() -> None:
        await stack.aclose()
        stacks.discard(stack)

    if not loop.is_closed():
        asyncio.run_coroutine_threadsafe(release(), loop)


def _shut_down(
    loop: asyncio.AbstractEventLoop,
    thread: threading.Thread,
    stacks: set[contextlib.AsyncExitStack],
    sandbox: Bubblewrap,
    *lines: _Line,
) -> None:
    async def shut_down() -> None:
        await asyncio.gather(*(asyncio.all_tasks() - {asyncio.current_task()}), return_exceptions=True)
        for stack in [*stacks]:
            await stack.aclose()
        await sandbox.close()
        for line in dict.fromkeys(lines):
            await line.model.close()

    done = asyncio.run_coroutine_threadsafe(shut_down(), loop)
    done.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
    if threading.current_thread() is not thread:
        thread.join()
        loop.close()
