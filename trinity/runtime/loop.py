"""The one episode loop. It runs in the host or on a Dask worker, and reaches models only through `call`."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from trinity.adapters.worlds import Live, Playable
from trinity.config.task import AgentConfig
from trinity.core.data import JsonObject, Record
from trinity.core.model import Reply, Request
from trinity.core.sandbox import Sandbox
from trinity.harness.agent import Agent
from trinity.harness.module import Harness
from trinity.harness.runner import ModuleFault, running
from trinity.runtime.calls import Call
from trinity.runtime.environment_model import EnvironmentModel
from trinity.runtime.episode import Seen, Step
from trinity.runtime.journal import Address


class Setup(Record):
    """All that decides an episode, besides its environment and the replies."""

    #: The address that its calls lie under.
    scope: str
    world: JsonObject
    instance: JsonObject
    harness: Harness
    agent: AgentConfig
    native_tools: bool
    action_budget: int
    call_budget: int | None
    step_tokens: float
    recounts: bool = False


@dataclass(frozen=True)
class Link:
    """An episode's way to the run."""

    call: Call
    #: Stores an image, and gives its hash.
    put: Callable[[bytes], str]


async def play_out(setup: Setup, environment: Playable, sandbox: Sandbox, link: Link) -> dict[str, object]:
    """The fields of an `Episode` that playing decides. Raises TechnicalFailure, and whatever `link.call` raises."""
    scope = Address(setup.scope)

    def ask_actor(request: Request, step: int, ask: int) -> Awaitable[Reply]:
        return link.call(scope.at(step=step, role="actor", ask=ask), "actor", request)

    asker = EnvironmentModel(link.call, scope)
    async with (
        environment.session(setup.world, setup.instance, asker) as session,
        running(setup.harness, sandbox) as runner,
    ):
        agent = Agent(
            setup.agent,
            runner,
            ask_actor,
            setup.call_budget,
            setup.step_tokens,
            native_tools=setup.native_tools,
            recounts=setup.recounts,
        )
        result = await _steps(agent, session, setup.action_budget, link)
        counts = {"calls": agent.calls, "tokens": agent.tokens, "environment_calls": asker.calls}
        return result | counts | {"last": Seen.of(session.observation, link.put)}


async def _steps(agent: Agent, session: Live, action_budget: int, link: Link) -> dict[str, object]:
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
        seen = Seen.of(session.observation, link.put)
        step = Step(observation=seen, action_schema=schema if changed else None, decision=decision)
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
