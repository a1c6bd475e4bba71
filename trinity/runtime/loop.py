"""The episode loop. It runs in the host or on a Dask worker, and reaches models only through its link."""

from operator import itemgetter

from pydantic import JsonValue

from trinity.adapters.environment import Environment
from trinity.adapters.playable import Playable, PlayableSession, grade_of
from trinity.core.data import compact
from trinity.core.driver import Question
from trinity.core.errors import TechnicalFailure
from trinity.core.messages import Message, Text
from trinity.core.model import Address, Complete, Reply, Request
from trinity.core.prompts import render
from trinity.core.schemas import definitions_of, object_of
from trinity.harness.agent import Agent
from trinity.harness.runner import ModuleFault, running
from trinity.ledger.records.episodes import Step, StoredObservation
from trinity.models.structured import ReplyFormat, ask_for
from trinity.runtime.agent_loop import run_agent_episode
from trinity.runtime.setup import EpisodeSetup, HostLink
from trinity.sandbox.cells import Sandbox


async def run_episode(
    setup: EpisodeSetup, environment: Playable, sandbox: Sandbox, link: HostLink
) -> dict[str, object]:
    """Play one episode and return its `Episode` fields. Raises TechnicalFailure, and what `link.complete` raises.

    Beside them, `is_whole` says whether its steps, or an own agent's `exchanges`, hold all that a playback needs.
    """
    if isinstance(environment, Environment) and environment.task.has_own_agent:
        return await run_agent_episode(setup, environment, sandbox, link)
    asker = EnvironmentModel(link.complete, Address(setup.scope))
    async with (
        environment.session(setup.world, setup.case.instance, asker) as session,
        running(setup.harness, sandbox, setup.case.id) as runner,
    ):
        agent = Agent(setup.agent, runner, link.complete, setup.traits, setup.scope)
        result = await _steps(agent, session, setup, link)
        link.module_ns.update(runner.module_ns)
        counts = {"calls": agent.actor.calls, "tokens": agent.actor.tokens, "environment_calls": asker.calls}
        return result | counts | {"last": StoredObservation.of(session.observation, link.put)}


async def _steps(agent: Agent, session: PlayableSession, setup: EpisodeSetup, link: HostLink) -> dict[str, object]:
    """Play the steps. If the budget runs out the latest score counts; if the agent breaks off, the grade is 0."""
    steps: list[Step] = []
    cost, grade, score, schema = 0.0, 0.0, None, None
    outcome, reason, is_whole = "lost", "the action budget ran out", True
    for _ in range(setup.action_budget):
        changed, schema = session.action_schema != schema, session.action_schema
        try:
            decision = await agent.act(session.observation, schema)
        except ModuleFault as fault:
            grade, reason, is_whole = 0.0, str(fault), False
            break
        seen = StoredObservation.of(session.observation, link.put)
        step = Step(observation=seen, action_schema=schema if changed else None, decision=decision)
        if decision.problem is not None:
            steps.append(step)
            grade, reason = 0.0, f"the actor gave no valid action: {decision.problem}"
            break
        receipt = await session.step(decision.action, decision.turn)
        steps.append(step.model_copy(update={"feedback": receipt.feedback}))
        cost, score = cost + receipt.cost, score if receipt.score is None else receipt.score
        if setup.score_range:
            grade = grade_of(score, setup.score_range, done=receipt.done)
        if receipt.done:
            outcome, reason = "won" if receipt.success else "lost", "the environment ended it"
            break
    graded = {"grade": grade} if setup.score_range else {}
    ending = {"outcome": outcome, "reason": reason, "is_whole": is_whole}
    return ending | {"steps": steps, "cost": cost, "score": score} | graded


class EnvironmentModel:
    def __init__(self, model: Complete, scope: Address) -> None:
        self._model, self._scope = model, scope
        self.calls = 0

    async def __call__(self, question: Question) -> JsonValue:
        """Answer a driver's question. An unusable reply is a technical failure, so a broken judge decides no score."""
        messages = tuple(Message(role=said.role, parts=(Text(text=said.content),)) for said in question.messages)
        request = Request(system=question.system, messages=messages, max_tokens=question.max_tokens)
        try:
            if question.reply_schema is None:
                return (await self._complete(request)).whole_text()
            schema = object_of(answer=question.reply_schema) | definitions_of(question.reply_schema)
            system = render(__package__, "environment", system=question.system, schema=compact(schema))
            wanted = ReplyFormat[JsonValue](schema, itemgetter("answer"))
            return await ask_for(wanted, self._complete, request.model_copy(update={"system": system}))
        except ValueError as problem:
            raise TechnicalFailure(f"the environment model gave no usable reply to self.ask: {problem}") from None

    async def _complete(self, request: Request) -> Reply:
        self.calls += 1
        return await self._model(request.at(self._scope.at(role="environment", ask=self.calls), "environment"))
