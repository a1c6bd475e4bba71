"""Using an export inside the user's own program."""

import contextlib
import copy
import itertools
import os
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from trinity.config.tables import Limits
from trinity.core.background import Background, Closing
from trinity.core.data import JsonObject
from trinity.core.driver import AgentTurn, Observation
from trinity.core.errors import BadInput, TrinityError
from trinity.core.model import Reply, Request
from trinity.core.replies import ReplyFormat
from trinity.core.tools import with_tools
from trinity.deploy.clients import Client, ModelChoice, open_client
from trinity.harness import router as routes
from trinity.harness.agent import Agent
from trinity.harness.export import Export, read_export
from trinity.harness.runner import ModuleFault, running
from trinity.models.structured import UnusableReply, ask_for, author_request
from trinity.sandbox.workers import Workers


def load(folder: str | os.PathLike[str], model: ModelChoice = None, *, router: ModelChoice = None) -> "TrainedAgent":
    """Open an export. `router` chooses a harness for tasks that the run did not route, and defaults to `model`.

    A model is a table like those under [models], a name as for TRINITY_MODEL, or a function from a request to its
    reply. With None, the TRINITY_* variables choose.
    """
    export, actor = read_export(Path(folder)), open_client(model)
    return TrainedAgent(export, actor, actor if router is None else open_client(router))


class TrainedAgent(Closing):
    """Made by `load`. Its episodes may be played from several threads. Close it, or use it in a `with`."""

    def __init__(self, export: Export, actor: Client, router: Client) -> None:
        self._export, self._actor, self._router = export, actor, router
        self._sandbox = Workers(Limits().module_seconds)
        self._settings = export.router or routes.RouterSettings()
        self._numbers = itertools.count(1)
        self._routed: dict[str, routes.Candidate] = {}
        self._background = Background()
        self._background.stacks.append(own := contextlib.AsyncExitStack())
        for close in {self._sandbox.close, actor.close, router.close}:
            own.push_async_callback(close)
        super().__init__(self._background.stop)

    @property
    def tasks(self) -> list[str]:
        """The ids of the tasks that it was trained or tested on."""
        return [*self._export.tasks]

    def start(self, task: str) -> "TrainedEpisode":
        """Begin an episode of one of `tasks`, or of a new task that `task` describes."""
        if not isinstance(task, str):
            raise BadInput(f"The task must be text, not a {type(task).__name__}.")
        return TrainedEpisode(self, task)

    async def _begin(
        self, task: str, observation: Observation, schema: JsonObject, stack: contextlib.AsyncExitStack
    ) -> tuple[str, Agent]:
        chosen, skill = self._export.routed(task) or (await self._route(task, observation, schema), "")
        self._background.stacks.append(stack)
        runner = await stack.enter_async_context(running(chosen.harness.with_skill(skill), self._sandbox))
        known, scope = self._export.tasks.get(task), f"episode={next(self._numbers)}"

        async def actor(request: Request, step: int, ask: int) -> Reply:
            return await self._actor.ask(request, f"{scope}/step={step}/ask={ask}")

        config = known.agent if known else self._export.agent
        return chosen.name, Agent(config, runner, actor, self._actor.traits)

    async def _route(self, task: str, observation: Observation, schema: JsonObject) -> routes.Candidate:
        """Choose a harness for a task. The choice is made once and reused, as in a run."""
        if task not in self._routed:
            known = self._export.tasks.get(task)
            about = known.description if known else ""
            public = routes.PublicTask(id=task, description=about, openings=((observation, schema),))
            choice = await routes.choose(public, self._export.routing, self._settings, self._sandbox, self._ask_router)
            if choice.fallback:
                warnings.warn(
                    f"The router gave no usable choice for the new task {task!r}, so it runs bare.", stacklevel=1
                )
                return choice.candidate
            self._routed[task] = choice.candidate
        return self._routed[task]

    async def _ask_router(self, prompt: str, wanted: ReplyFormat[routes.HarnessPick]) -> routes.HarnessPick | None:
        complete = partial(self._router.ask, address="route")
        with contextlib.suppress(UnusableReply):
            return await ask_for(wanted, complete, author_request(prompt, self._settings.max_tokens))
        return None


class TrainedEpisode(Closing):
    """Made by `TrainedAgent.start`. It holds a sandbox until it is closed or dropped."""

    def __init__(self, owner: TrainedAgent, task: str) -> None:
        self._owner, self._task, self._stack = owner, task, contextlib.AsyncExitStack()
        self._agent: Agent | None = None
        self._schema: JsonObject | None = None
        self._given: tuple[Mapping[str, Any] | None, Sequence[Mapping[str, Any]]] = None, ()
        super().__init__(partial(owner._background.release, self._stack))
        #: The name of the harness in use, from the first action on.
        self.harness: str | None = None
        #: What the modules said before the last action.
        self.notes: list[str] = []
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
            return self._owner._background.run(self._act(seen, self._schema))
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
        self.notes, self.agent_turn = [note.text for note in decision.notes], decision.turn
        if decision.problem is not None:
            raise TrinityError(f"The model gave no valid action: {decision.problem}.")
        return decision.action
