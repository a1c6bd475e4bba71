"""Playing each episode once: return it from the journal, or else play it with retries and record it."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from weakref import WeakValueDictionary

from trinity.adapters.coded import CodedWorld
from trinity.adapters.environment import Environments
from trinity.adapters.playable import Case, Playable
from trinity.config.project import Project
from trinity.config.task import Task
from trinity.core.data import JsonObject, digest
from trinity.core.errors import TechnicalFailure, TrinityError
from trinity.core.model import Address, Complete, Reply, Request, Role
from trinity.core.secrets import record_without_keys
from trinity.harness.agent import ActorTraits
from trinity.harness.module import Harness
from trinity.ledger.budget import Budget
from trinity.ledger.journal import Journal
from trinity.ledger.records.episodes import Episode, Pool, Step
from trinity.runtime.remote import MOST_LOSSES, TOO_MANY_LOSSES, WorkerLost
from trinity.runtime.setup import EpisodeSetup, HostLink

TRIES = 2

#: Runs the episode loop somewhere.
Executor = Callable[[EpisodeSetup, Playable, HostLink], Awaitable[dict[str, object]]]


@dataclass(frozen=True)
class EpisodeSpec:
    """A case and the settings for playing it, apart from the harness."""

    task: Task
    pool: Pool
    case: Case
    #: None means the task's own options.
    world: JsonObject | None = None
    #: None means the task's driver.
    environment: Playable | None = None
    call_budget: int | None = None
    #: Tokens that the actor is made to use in each step, on average.
    step_tokens: float = 0
    #: A team in training that answers the episode's calls. None means the project's roles.
    team: Complete | None = None
    #: Which repeat of the case it is.
    trial: int = 1
    #: The role whose model takes the actor's place.
    played_by: Role = "actor"


class Player:
    def __init__(
        self,
        project: Project,
        journal: Journal,
        models: Complete,
        budget: Budget,
        environments: Environments,
        executor: Executor,
    ) -> None:
        self._project, self._journal, self._budget = project, journal, budget
        self._environments, self._executor, self._models = environments, executor, models
        self._turns: WeakValueDictionary[Address, asyncio.Lock] = WeakValueDictionary()
        most = project.limits.concurrency
        #: The `shown` hashes of all its episodes outside the test.
        self.shown: set[str] = set()
        self._slots = asyncio.Semaphore(most)
        self._task_slots = {task.id: asyncio.Semaphore(task.concurrency or most) for task in project.tasks}

    async def play(self, scope: Address, harness: Harness, spec: EpisodeSpec, *, retry_failed: bool = False) -> Episode:
        """Return the recorded episode, or else play and record a new one.

        `retry_failed` lets a resume try a technical failure again. It is for stages that built nothing on it.
        """
        scope = scope.at(trial=spec.trial) if spec.trial > 1 else scope
        address = scope.at(task=spec.task.id, case=spec.case.id, harness=harness.id)
        episode = await self._once(address, harness, spec, retry_failed=retry_failed)
        if episode.shown and spec.pool != "test":
            self.shown.add(episode.shown)
        return episode

    async def _once(self, address: Address, harness: Harness, spec: EpisodeSpec, *, retry_failed: bool) -> Episode:
        # Whoever asks for an episode that is being played waits for it, so that it is paid for once.
        async with self._turns.setdefault(address, asyncio.Lock()):
            if recorded := self._journal.find("episode", address):
                episode = Episode.model_validate(recorded)
                if episode.scored or not retry_failed or self._journal.replaying:
                    return episode
            async with self._task_slots[spec.task.benchmark], self._slots:
                self._budget.require_running()
                started = time.monotonic()
                episode = await self._with_retries(address, harness, spec)
            if episode.fault == "crashed" or not episode.scored:
                self._budget.require_running()  # The signal that stopped the run may also have ended its process.
            if spec.pool == "test":
                # An event of its own, since an episode has to come out the same in a replay.
                self._journal.record_soon("duration", address, {"seconds": round(time.monotonic() - started, 4)})
            await self._journal.record("episode", address, episode.as_json())
        return episode

    async def _with_retries(self, address: Address, harness: Harness, spec: EpisodeSpec) -> Episode:
        known = {"address": address, "task": spec.task.id, "pool": spec.pool, "harness": harness.id}
        for _ in range(TRIES):
            try:
                result = await self._attempt(address, harness, spec)
                break
            except TechnicalFailure as failure:
                result = {"outcome": "failed", "reason": str(failure)}
        episode = Episode.model_validate(known | result | {"case": spec.case})
        own_agent = spec.task.has_own_agent and not isinstance(spec.environment, CodedWorld)
        # An agent's requests come straight from the user's program, which has the keys.
        return with_settled_steps(self._journal, record_without_keys(episode)) if own_agent else episode

    async def _attempt(self, address: Address, harness: Harness, spec: EpisodeSpec) -> dict[str, object]:
        """Play one attempt. If its worker is lost, play it again without using up one of the episode's tries."""
        environment = spec.environment or self._environments.of(spec.task)

        models = spec.team or self._models

        def in_actors_place(request: Request) -> Awaitable[Reply]:
            return models(request.at(request.address, spec.played_by) if request.role == "actor" else request)

        link = HostLink(models if spec.played_by == "actor" else in_actors_place, self._journal.artifacts.put)
        for _ in range(MOST_LOSSES):
            setup = self._setup(await self._scope_of_calls(address, spec.task), harness, spec)
            with contextlib.suppress(WorkerLost):
                return await self._executor(setup, environment, link)
        raise self._budget.stop(TrinityError(TOO_MANY_LOSSES))

    async def _scope_of_calls(self, address: Address, task: Task) -> Address:
        """Return the address for the episode's calls. A task that does not replay gets a new one for each attempt."""
        if task.replayable:
            return address
        attempts = (address.at(attempt=number) for number in itertools.count(1))
        fresh = next(attempt for attempt in attempts if not self._journal.find("attempt", attempt))
        await self._journal.record("attempt", fresh, {})
        return fresh

    def _setup(self, scope: Address, harness: Harness, spec: EpisodeSpec) -> EpisodeSetup:
        actor = self._project.model_for(spec.played_by)
        return EpisodeSetup(
            scope=scope,
            world=spec.task.options if spec.world is None else spec.world,
            case=spec.case,
            harness=harness if spec.task.has_own_agent else harness.at_site(1),
            agent=self._project.agent_for(spec.task),
            traits=ActorTraits(
                native_tools=spec.team is None and actor.calls_tools,
                model=actor.model,
                protocols=actor.protocols,
                is_team=spec.team is not None or self._project.team_for(spec.played_by) is not None,
                call_budget=spec.call_budget,
                step_tokens=spec.step_tokens,
            ),
            action_budget=spec.task.action_budget,
            agent_seconds=self._project.limits.driver_seconds,
            # A coded world knows only wins.
            score_range=None if isinstance(spec.environment, CodedWorld) else spec.task.graded_range,
        )


def with_settled_steps(journal: Journal, episode: Episode) -> Episode:
    """Put the steps in their recorded order, and keep a schema or a system prompt only where it changes."""
    address, steps = Address(episode.address), [each.model_copy(update={"feedback": None}) for each in episode.steps]
    if len(steps) > 1:
        named = [(digest(step.as_json())[:12], step) for step in steps]
        order = (journal.find("step-order", address) or {"steps": []})["steps"]
        if sorted(order) == sorted(name for name, _ in named):
            steps = [*map(dict(named).__getitem__, order)]
        else:
            journal.record_soon("step-order", address, {"steps": [name for name, _ in named]})
    steps = [_changes(step, before) for step, before in zip(steps, [None, *steps], strict=False)]
    steps[-1:] = [step.model_copy(update={"feedback": episode.steps[-1].feedback}) for step in steps[-1:]]
    return episode.model_copy(update={"steps": tuple(steps)})


def _changes(step: Step, before: Step | None) -> Step:
    same = [name for name in ("action_schema", "system") if before and getattr(before, name) == getattr(step, name)]
    return step.model_copy(update=dict.fromkeys(same))
