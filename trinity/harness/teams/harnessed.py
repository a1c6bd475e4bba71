"""A member that is a model with an exported harness."""

from trinity.config.task import AgentConfig
from trinity.core.data import compact
from trinity.core.driver import Observation
from trinity.core.model import Complete, Reply, Request, Turn
from trinity.harness.agent import ActorTraits, Agent
from trinity.harness.module import Harness
from trinity.harness.runner import ModuleFault, running
from trinity.sandbox.cells import Sandbox


async def through_harness(harness: Harness, sandbox: Sandbox, request: Request, brief: str, ask: Complete) -> Reply:
    """Answer one request. Nothing is kept between requests, so the modules first catch up on the earlier steps.

    Raises ValueError if a module fails, or there is no valid answer.
    """
    turn = request.turn or _as_turn(request)
    config = AgentConfig(system_prompt=request.system or None, max_tokens=request.max_tokens)
    async with running(harness, sandbox) as runner:
        agent = Agent(config, runner, lambda asked, *_: ask(asked), ActorTraits())
        try:
            for step in turn.earlier:
                agent.recall(step)
            notes = [*turn.notes, *turn.refusals, *filter(None, [brief])]
            decision = await agent.act(turn.observation, turn.action_schema, notes)
        except ModuleFault as fault:
            raise ValueError(str(fault)) from None
    if decision.problem is not None:
        raise ValueError(decision.problem)
    if request.turn is not None:
        return Reply.of(compact({"answer": decision.action}))
    return Reply.of(str(decision.action) if request.reply_schema is None else compact(decision.action))


def _as_turn(request: Request) -> Turn:
    """Treat a request that is not an actor's as an episode of one step."""
    text = "\n\n".join(message.text for message in request.messages)
    seen = Observation(text=text, images=[image for message in request.messages for image in message.images])
    return Turn(step=1, observation=seen, action_schema=request.reply_schema or {"type": "string"})
