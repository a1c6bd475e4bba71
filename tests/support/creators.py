"""The real search with generated cases, on a simulated landscape. Episodes and the Creator's cases are made up."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

from tests.support.searching import STEP, Cases, train
from trinity import Observation, Receipt
from trinity.config.project import Project
from trinity.core.data import digest
from trinity.core.model import Reply
from trinity.core.progress import Progress
from trinity.models.pool import Providers
from trinity.runtime.host import Host

_WRITTEN = 40


def _form(number):
    return {"seed": number, "text": f"case {digest(number)[:12]}"}


class WrittenCases(Cases):
    """Each case is won by its own number."""

    def of(self, task):
        return WrittenCases(self.count, task)

    async def full_instance(self, instance):
        return _form(instance["seed"])

    @contextlib.asynccontextmanager
    async def session(self, world, instance, asker=None):
        async def step(action, turn=None):
            return Receipt(observation=Observation(), done=True, success=action == instance["seed"])

        yield SimpleNamespace(observation=Observation(text=f"<{instance['seed']}>"), action_schema={}, step=step)


class SimulatedCreator:
    """The author, the reviewer and the sandbox that runs the author's program."""

    def __init__(self, landscape, kind):
        self.requests, self._landscape, self._kind = 0, landscape, kind
        # The next number is the test case's.
        landscape.new_case()

    async def complete(self, request):
        self.requests += 1
        if "source" in request.reply_schema["properties"]:
            numbers = [self._landscape.new_case() for _ in range(_WRITTEN)]
            return Reply.of(json.dumps({"name": "more", "idea": "", "source": json.dumps(numbers)}))
        numbers = [each.partition(">")[0] for each in request.messages[0].text.split('"<')[1:]]
        actions = [{"case": place, "action": each * (self._kind != "refused")} for place, each in enumerate(numbers, 1)]
        return Reply.of(json.dumps({"working": "", "actions": actions}))

    @contextlib.asynccontextmanager
    async def cell(self):
        yield self

    async def run(self, source, inputs, carry):
        cases = [{"aspect": str(each % 4), "case": _form(each)} for each in json.loads(inputs["source"])]
        return {"cases": cases, "more": False}, None


def search_with_worlds(make, seed, episodes, kind, **training):
    """Search on the landscape `make(seed)`, with a Creator of this kind.

    Candidates do on "faithful" cases as on new real ones. The cases may also be "all won" or "all lost", or "refused"
    since the reviewer can win none.
    """
    landscape = make(seed)
    creator, counts = SimulatedCreator(landscape, kind), {"practice": 0, "world": 0}

    def propose(harness, episodes):
        parent, lost = (
            int(harness.system_prompt or 0),
            [each["instance"]["seed"] for each in episodes if each["score"] < 1],
        )
        real = [each if each < landscape.cases or kind == "faithful" else None for each in lost]
        return harness.model_copy(update={"system_prompt": str(landscape.propose(parent, real))})

    def wins(candidate, case):
        counts["practice" if case < landscape.cases else "world"] += 1
        if case < landscape.cases or kind == "faithful":
            return landscape.play(candidate, case)
        return kind == "all won"

    async def play_here(setup, environment, link):
        won = wins(int(setup.harness.system_prompt or 0), setup.case.instance["seed"])
        return {"outcome": "won" if won else "lost", "reason": "", "steps": [STEP], "calls": 1}

    project = Project.model_validate(
        {
            "seed": seed,
            "models": {"creator": {"provider": "openai", "model": "none"}},
            "training": {"proposer": "simulated", "max_episodes": episodes, "worlds": "cases"} | training,
            "tasks": [{"id": "task", "driver": "cases", "action_budget": 1, "split": "split"}],
        }
    )
    host = Host(
        project,
        WrittenCases(landscape.cases),
        creator,
        Progress(),
        propose=propose,
        providers=Providers(opened={"creator": creator}),
    )
    host.play_here = play_here
    asyncio.run(train(host))
    return SimpleNamespace(episodes=sum(counts.values()), in_worlds=counts["world"], requests=creator.requests)
