"""Playing a few steps through a harness, with a scripted model and no run."""

import json

from tests.support import projects
from trinity import Observation
from trinity.config.task import AgentConfig
from trinity.core.model import Reply
from trinity.harness.agent import ActorTraits, Agent
from trinity.harness.module import Module
from trinity.harness.runner import running
from trinity.harness.starters import starters

NUMBER = {"type": "integer"}


def with_sandbox(work):
    """Await `work(sandbox)`, with the sandbox that all tests in this process share."""
    return projects.LOOP.run(work(projects._warm_sandbox(20)))


def starter(name, **parameters):
    module = next(each.module for each in starters() if each.module.id == name)
    return module.model_copy(update={"parameters": module.parameters | parameters})


def written(hook, inputs, body, kind="loop"):
    source = f"def run(inputs, carry):\n    {body}"
    return Module(id="own", kind=kind, hook=hook, description="", source=source, inputs=inputs)


def play(harness, texts, replies, schemas=None, case=None, native=False, system="Mine."):
    """Return the decisions, and the requests that the model was sent. A reply that is not text is an action."""
    requests, replies = [], iter(replies)

    async def model(request):
        requests.append(request)
        reply = next(replies)
        return Reply.of(reply if isinstance(reply, str) else json.dumps({"answer": reply}))

    async def episode(sandbox):
        async with running(harness, sandbox, case) as runner:
            agent = Agent(AgentConfig(system_prompt=system), runner, model, ActorTraits(native_tools=native))
            steps = zip(texts, schemas or [NUMBER] * len(texts), strict=True)
            return [await agent.act(Observation(text=text), schema) for text, schema in steps]

    return with_sandbox(episode), requests
