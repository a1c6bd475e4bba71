"""The one episode loop."""

import asyncio
import itertools
from dataclasses import dataclass
from functools import partial

from trinity.adapters.environment import Environments
from trinity.adapters.worlds import Case, Live, Playable
from trinity.config.project import Project, Task
from trinity.core.data import JsonObject
from trinity.core.driver import Observation
from trinity.core.errors import TechnicalFailure
from trinity.core.model import Reply, Request
from trinity.core.sandbox import Sandbox
from trinity.harness.agent import Agent
from trinity.harness.module import Harness
from trinity.harness.runner import ModuleFault, running
from trinity.runtime.budget import Budget
from trinity.runtime.calls import Calls
from trinity.runtime.environment_model import EnvironmentModel
from trinity.runtime.episode import Episode, Pool, Seen, Step
from trinity.runtime.journal import Address, Journal

TRIES = 2


@dataclass(frozen=True)
class Match:
    """An episode to be played."""

    task: Task
    pool: Pool
    case: Case
    harness: Harness
    #: None is the task's own.
    world: JsonObject | None = None
    #: None is the task's driver.
    environment: Playable | None = None
    call_budget: int | None = None
    #: Tokens that the actor is made to use in each step, on average.
    step_tokens: float = 0


class Player:
    def __init__(
        self,
        project: Project,
        journal: Journal,
        calls: Calls,
        budget: Budget,
        environments: Environments,
        sandbox: Sandbox,
    ) -> None:
        self._project, self._journal, self._calls, self._budget = project, journal, calls, budget
        self._environments, self._sandbox = environments, sandbox
        most = project.limits.concurrency
        self._slots = asyncio.Semaphore(most)
        self._task_slots = {task.id: asyncio.Semaphore(task.concurrency or most) for task in project.tasks}

    async def play(self, scope: Address, match: Match, *, retry_failed: bool = False) -> Episode:
        """The recorded episode, or else a new one.

        `retry_failed` lets a resume try a technical failure again. It is for stages that built nothing on it.
        """
        address = scope.at(task=match.task.id, case=match.case.id, harness=match.harness.id)
        if recorded := self._journal.find("episode", address):
            episode = Episode.model_validate(recorded)
            if episode.scored or not retry_failed or self._journal.replaying:
                return episode
        async with self._task_slots[match.task.benchmark], self._slots:
            self._budget.require_running()
            episode = await self._persist(address, match)
        await self._journal.record("episode", address, episode.as_json())
        return episode

    async def _persist(self, address: Address, match: Match) -> Episode:
        known = {"address": address, "task": match.task.id, "pool": match.pool, "harness": match.harness.id}
        for _ in range(TRIES):
            try:
                result = await self._attempt(await self._scope_of_calls(address, match.task), match)
                break
            except TechnicalFailure as failure:
                result = {"outcome": "failed", "reason": str(failure)}
        return Episode.model_validate(known | result | {"case": match.case})

    async def _scope_of_calls(self, address: Address, task: Task) -> Address:
        """An environment that does not replay shows new things after a reset, so old replies are of no use."""
        if task.replayable:
            return address
        attempts = (address.at(attempt=number) for number in itertools.count(1))
        fresh = next(attempt for attempt in attempts if not self._journal.find("attempt", attempt))
        await self._journal.record("attempt", fresh, {})
        return fresh

    async def _attempt(self, scope: Address, match: Match) -> dict[str, object]:
        task = match.task
        world = task.options if match.world is None else match.world
        asker = EnvironmentModel(self._calls, scope)
        async with (
            (match.environment or self._environments.of(task)).session(world, match.case.instance, asker) as session,
            running(match.harness, self._sandbox) as runner,
        ):
            agent = Agent(
                self._project.agent_for(task),
                runner,
                partial(self._ask_actor, scope),
                match.call_budget,
                match.step_tokens,
                native_tools=self._project.model_for("actor").calls_tools,
            )
            result = await self._loop(agent, session, task.action_budget)
            counts = {"calls": agent.calls, "tokens": agent.tokens, "environment_calls": asker.calls}
            return result | counts | {"last": self._seen(session.observation)}

    async def _loop(self, agent: Agent, session: Live, action_budget: int) -> dict[str, object]:
        steps: list[Step] = []
        cost, score, schema = 0.0, None, None
        outcome, reason = "lost", "the action budget ran out"
        for _ in range(action_budget):
            changed, schema = session.action_schema != schema, session.action_schema
            try:
                decision = await agent.act(session.observation, schema)
            except ModuleFault as fault:
                reason = str(fault)
                break
            step = Step(
                observation=self._seen(session.observation),
                action_schema=schema if changed else None,
                decision=decision,
            )
            if decision.problem is not None:
                steps.append(step)
                reason = f"the actor gave no valid action: {decision.problem}"
                break
            receipt = await session.step(decision.action)
            steps.append(step.model_copy(update={"feedback": receipt.feedback}))
            cost, score = cost + receipt.cost, score if receipt.score is None else receipt.score
            if receipt.done:
                outcome, reason = "won" if receipt.success else "lost", "the environment ended it"
                break
        return {"outcome": outcome, "reason": reason, "steps": steps, "cost": cost, "score": score}

    async def _ask_actor(self, scope: Address, request: Request, step: int, ask: int) -> Reply:
        return await self._calls.call(scope.at(step=step, role="actor", ask=ask), "actor", request)

    def _seen(self, observation: Observation) -> Seen:
        return Seen.of(observation, self._journal.artifacts.put)
