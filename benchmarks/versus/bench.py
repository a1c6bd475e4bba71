"""What all arms of one seed share: the project, its pools, its models, and one way to play an episode."""

import asyncio
import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from trinity.core.concurrency import together
from trinity.harness.agent import ActorTraits
from trinity.harness.module import Harness
from trinity.pipeline.run import open_run, run_pending
from trinity.runtime.host import Host
from trinity.runtime.setup import EpisodeSetup, HostLink
from trinity.stages.discover.stage import Handoff

BARE = Harness()


@dataclass
class Point:
    """An arm after some training, and how it then did on the sealed cases."""

    arm: str
    budget: int
    actor_calls: int = 0
    author_tokens: int = 0
    #: By task, then by case.
    won: dict | None = None
    #: What it had learnt, in a line.
    learnt: str = ""


@dataclass
class Bench:
    host: Host
    folder: Path
    handoff: Handoff
    actor: object
    #: Takes the name of an arm.
    author_of: object
    slots: asyncio.Semaphore = dataclasses.field(default_factory=lambda: asyncio.Semaphore(16))

    async def play(self, task, case, harness=BARE, system=None):
        """Through Trinity's own episode loop, so that no arm has a better format."""
        setup = EpisodeSetup(
            scope="versus",
            world=task.options,
            instance=case.instance,
            harness=harness,
            agent=self.host.project.agent_for(task).model_copy(update={"system_prompt": system}),
            traits=ActorTraits(),
            action_budget=task.action_budget,
            score_range=None,
        )
        link = HostLink(lambda address, role, request: self.actor.complete(request), lambda image: "")
        async with self.slots:
            return await self.host.play_here(setup, self.host.environments.of(task), link)

    async def test(self, **agent):
        won = {}
        for task in self.host.project.tasks:
            cases = self.handoff.pools[task.id].test
            played = await together(self.play(task, case, **agent) for case in cases)
            won[task.id] = {case.id: each["outcome"] == "won" for case, each in zip(cases, played, strict=True)}
        return won

    async def once(self, name, work):
        """An arm's points are kept in a file, so that the same command goes on after a stop."""
        if not (file := self.folder / f"{name}.json").exists():
            file.write_text(json.dumps([dataclasses.asdict(point) for point in await work()]))
            print(f"{self.folder.name}: {name} is done", flush=True)


async def run_stages(host, names, out, **options):
    async with open_run(host, names, out, **options) as pending:
        await run_pending(host, pending)
