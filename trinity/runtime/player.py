"""Playing each episode once: find it in the journal, or copy an equal one, or else play it with retries."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from weakref import WeakValueDictionary

from trinity.adapters.coded import CodedWorld
from trinity.adapters.playable import Case, Playable
from trinity.config.task import Task
from trinity.core.data import JsonObject, digest
from trinity.core.errors import TechnicalFailure, TrinityError
from trinity.core.model import Address, Complete, Reply, Request, Role
from trinity.core.notices import AGAIN, Notice
from trinity.core.secrets import record_without_keys
from trinity.harness.agent import ActorTraits
from trinity.harness.module import Harness
from trinity.ledger.journal import Journal
from trinity.ledger.records.episodes import Episode, Pool, Step
from trinity.runtime.calls import Calls
from trinity.runtime.host import Host
from trinity.runtime.known_agents import KnownAgents
from trinity.runtime.playback import Playbacks, is_actors
from trinity.runtime.remote import MOST_LOSSES, TOO_MANY_LOSSES, WorkerLost
from trinity.runtime.setup import EpisodeSetup, HostLink

TRIES = 2
_CACHED = Notice(
    "The agent answered a case without calling its model, though it called it for that case before. Such an episode "
    "says nothing of a harness. The likely cause is a cache of replies in the agent or its framework: turn that off "
    "while it is trained. Or one client serves all episodes, and sent the call to another: make it inside the agent. "
    "Then ",
    AGAIN,
    " to go on. If the agent skips its model at random, set replayable = false for the task.",
)
#: For each episode that may run at once, this many may wait for another of their case. The rest wait in the order in
#: which they came, so that the arms of a test stay interleaved.
_WAITING = 3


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
    #: Which repeat of the case it is.
    trial: int = 1
    #: The role whose model takes the actor's place.
    played_by: Role = "actor"


class Player:
    def __init__(self, host: Host, calls: Calls, models: Complete) -> None:
        project = self._project = host.project
        self._calls, self._journal, self._budget, self._models = calls, calls.journal, calls.budget, models
        self._environments, self._executor = host.environments, host.remote or host.play_here
        self._playbacks = Playbacks(calls, host.remote or host.sandbox)
        self._turns: WeakValueDictionary[Address, asyncio.Lock] = WeakValueDictionary()
        most = project.limits.concurrency
        #: The `shown` hashes of all its episodes outside the test.
        self.shown: set[str] = set()
        self.agents = KnownAgents(project)
        self._slots = asyncio.Semaphore(most)
        self._task_slots = {task.id: asyncio.Semaphore(task.concurrency or most) for task in project.tasks}
        self._admitted = {task.id: asyncio.Semaphore((1 + _WAITING) * most) for task in project.tasks}

    def share_limits_of(self, other: "Player") -> None:
        """Count the episodes of both players against one limit on concurrency."""
        self._slots, self._task_slots, self._admitted = other._slots, other._task_slots, other._admitted

    async def play(self, scope: Address, harness: Harness, spec: EpisodeSpec, *, retry_failed: bool = False) -> Episode:
        """Return the recorded episode, or else record a new one: a copy if the harness changes nothing in another's.

        `retry_failed` lets a resume try a technical failure again. It is for stages that built nothing on it.
        """
        scope = scope.at(trial=spec.trial) if spec.trial > 1 else scope
        address = scope.at(task=spec.task.id, case=spec.case.id, harness=harness.id)
        episode = await self._once(address, harness, spec, retry_failed=retry_failed)
        if episode.shown and spec.pool != "test":
            self.shown.add(episode.shown)
        return episode

    async def is_unchanged(self, harness: Harness, address: str) -> bool:
        """Whether the harness would send the model the same requests as in this recorded episode, and act the same.

        It starts nothing but the harness's modules, and records nothing. It is False wherever that cannot be known.
        """
        if not (recorded := self._journal.find("episode", address)):
            return False
        episode = Episode.model_validate(recorded)
        if not (task := next((task for task in self._project.tasks if task.id == episode.task), None)):
            return False
        setup = self._setup(Address(address), harness, EpisodeSpec(task, episode.pool, episode.case))
        return await self._playbacks.is_unchanged(setup, episode)

    async def _once(self, address: Address, harness: Harness, spec: EpisodeSpec, *, retry_failed: bool) -> Episode:
        # Whoever asks for an episode that is being played waits for it, so that it is paid for once.
        async with self._turns.setdefault(address, asyncio.Lock()):
            if recorded := self._journal.find("episode", address):
                episode = Episode.model_validate(recorded)
                is_final = episode.scored or not retry_failed or self._journal.replaying
                if is_final and self._accepts(address, spec, episode):
                    return episode
            # A replay plays copies too, which checks them. Work that is retraced has to stop where it stopped before.
            may_copy = self._may_share(spec) and not self._calls.is_retracing
            turn = self._playbacks.turn(address, harness) if may_copy else contextlib.nullcontext()
            async with self._admitted[spec.task.benchmark], turn:
                self._budget.require_running()
                copied = await self._copy(address, harness, spec) if may_copy else None
                episode, seconds = copied or await self._play_anew(address, harness, spec)
                if spec.pool == "test":
                    # An event of its own, since an episode has to come out the same in a replay.
                    self._journal.record_soon("duration", address, {"seconds": round(seconds, 4)})
                self._journal.record_soon("episode", address, episode.as_json())
            await self._journal.commit()
        return episode

    def _may_share(self, spec: EpisodeSpec) -> bool:
        """What a team was asked is not on record, only what its members were."""
        has_team = (
            self._project.given.member_exports
            or self._project.team_for("actor")
            or self._project.team_for("environment")
        )
        return spec.task.replayable and spec.played_by == "actor" and not has_team

    async def _copy(self, address: Address, harness: Harness, spec: EpisodeSpec) -> tuple[Episode, float] | None:
        setup = self._setup(address, harness, spec)
        if not (copied := await self._playbacks.copy(setup, _conditions(setup, spec))):
            return None
        own = {"address": str(address), "harness": harness.id, "pool": spec.pool}
        episode = self._settled(copied[0].model_copy(update=own), spec)
        return (episode, copied[1]) if self._accepts(address, spec, episode) else None

    async def _play_anew(self, address: Address, harness: Harness, spec: EpisodeSpec) -> tuple[Episode, float]:
        async with self._task_slots[spec.task.benchmark], self._slots:
            self._budget.require_running()
            started = time.monotonic()
            episode = await self._until_valid(address, harness, spec)
        if episode.fault == "crashed" or not episode.scored:
            self._budget.require_running()  # The signal that stopped the run may also have ended its process.
        if self._journal.replaying:
            episode = episode.model_copy(update={"same_as": self._playbacks.original_of(address)})
        return episode, time.monotonic() - started

    async def _until_valid(self, address: Address, harness: Harness, spec: EpisodeSpec) -> Episode:
        """Play, and play again if the user's own agent got the wrong model, or seems to have answered from a cache."""
        if spec.task.has_own_agent and self._journal.find("several-names", _task_in_stage(address, spec.task)):
            self.agents.actor_names[spec.task.benchmark] = ()
        for _ in range(TRIES):
            episode = await self._with_retries(address, harness, spec)
            if not self._accepts(address, spec, episode):
                episode = await self._with_retries(address, harness, spec)
                self._accepts(address, spec, episode)
            if not self.agents.looks_cached(spec.task, episode):
                return episode
        raise self._budget.stop(TrinityError(_CACHED))

    def _accepts(self, address: Address, spec: EpisodeSpec, episode: Episode) -> bool:
        before = self.agents.actor_names.get(spec.task.benchmark)
        is_valid = self.agents.accepts(spec.task, spec.played_by, episode)
        if self.agents.actor_names.get(spec.task.benchmark) != before:
            # A replay may play the episodes in another order, so it has to know this from the start.
            self._journal.record_soon("several-names", _task_in_stage(address, spec.task), {})
        return is_valid

    async def _with_retries(self, address: Address, harness: Harness, spec: EpisodeSpec) -> Episode:
        known = {"address": address, "task": spec.task.id, "pool": spec.pool, "harness": harness.id}
        for _ in range(TRIES):
            try:
                result = await self._attempt(address, harness, spec)
                break
            except TechnicalFailure as failure:
                result = {"outcome": "failed", "reason": str(failure)}
        return self._settled(Episode.model_validate(known | result | {"case": spec.case}), spec)

    def _settled(self, episode: Episode, spec: EpisodeSpec) -> Episode:
        own_agent = spec.task.has_own_agent and not isinstance(spec.environment, CodedWorld)
        # An agent's requests come straight from the user's program, which has the keys.
        return with_settled_steps(self._journal, record_without_keys(episode)) if own_agent else episode

    async def _attempt(self, address: Address, harness: Harness, spec: EpisodeSpec) -> dict[str, object]:
        """Play one attempt. If its worker is lost, play it again without using up one of the episode's tries."""
        environment = spec.environment or self._environments.of(spec.task)

        def in_actors_place(request: Request) -> Awaitable[Reply]:
            replaced = request.role == "actor" and request.route is None
            return self._models(request.at(request.address, spec.played_by) if replaced else request)

        link = HostLink(self._models if spec.played_by == "actor" else in_actors_place, self._journal.artifacts.put)
        for _ in range(MOST_LOSSES):
            setup = self._setup(await self._scope_of_calls(address, spec.task), harness, spec)
            self._playbacks.forget(address)
            with contextlib.suppress(WorkerLost), self._calls.watching(address) as made:
                result = await self._executor(setup, environment, link)
                if spec.pool == "test":
                    self._playbacks.record_module_time(address, link.module_ns)
                exchanges = result.pop("exchanges", None)
                if result.pop("is_whole", False) and self._may_share(spec):
                    self._playbacks.keep(setup, _conditions(setup, spec), made, exchanges)
                return result | {"requests": sorted(call.reply for at, call in made.items() if call and is_actors(at))}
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
        actor, is_own = self._project.model_for(spec.played_by), spec.task.has_own_agent
        team = self._project.team_for(spec.played_by)
        return EpisodeSetup(
            scope=scope,
            world=spec.task.options if spec.world is None else spec.world,
            case=spec.case,
            harness=harness if spec.task.has_own_agent else harness.at_site(1),
            agent=self._project.agent_for(spec.task),
            traits=ActorTraits(
                native_tools=team.native_tools if team else actor.calls_tools,
                model=actor.model,
                protocols=actor.protocols,
                is_team=bool(team or self._project.given.member_exports),
                call_budget=spec.call_budget,
                step_tokens=spec.step_tokens,
            ),
            action_budget=spec.task.action_budget,
            agent_seconds=self._project.limits.driver_seconds,
            names=self.agents.names_for(spec.task, spec.played_by) if is_own else None,
            environment_traits=ActorTraits.of(self._project.model_for("environment")) if is_own else ActorTraits(),
            may_use_one_name=is_own and not self.agents.is_fixed(spec.task),
            # A coded world knows only wins.
            score_range=None if isinstance(spec.environment, CodedWorld) else spec.task.graded_range,
        )


def _conditions(setup: EpisodeSetup, spec: EpisodeSpec) -> str:
    """A hash of what two episodes of one case must have in common before either can stand for the other."""
    world = spec.environment.source if isinstance(spec.environment, CodedWorld) else spec.task.driver
    settings = setup.model_dump(mode="json", include={"case", "agent", "traits", "action_budget", "score_range"})
    return digest([world, spec.world, settings])[:16]


def _task_in_stage(address: Address, task: Task) -> Address:
    """Each version in a comparison is an agent of its own."""
    stage, scope, *_ = address.split("/")
    return Address(f"{stage}/{scope}" if scope.startswith("version=") else stage).at(task=task.benchmark)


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
