"""Connects GRPO to the run: it supplies the prompts, takes rewards from real episodes, and records each batch."""

import asyncio
import itertools
import os
import random
import threading
from collections.abc import Sequence
from functools import partial
from statistics import fmean

from trinity.config.team import Grpo, Roster, SavedConductor
from trinity.core.concurrency import together
from trinity.core.data import Record, digest, seed_for
from trinity.core.errors import Interrupted, TrinityError
from trinity.core.text import clip, explain
from trinity.harness.teams.conductor import Workflow, conductor_request, follow, read_workflow, workflow_schema
from trinity.stages.team.episodes import TaskCase
from trinity.stages.team.training import TeamTraining


class TrainedAdapter(Record):
    #: The names of two artifacts: the adapter after the warm-up, and after GRPO.
    before: str
    after: str
    #: The mean reward of each step.
    rewards: tuple[float, ...]


class GrpoTraining:
    def __init__(self, training: TeamTraining, roster: Roster, conductor: SavedConductor, settings: Grpo) -> None:
        self._training, self._roster, self._conductor, self._settings = training, roster, conductor, settings
        self._context, self._batches = training.context, 0

    async def train(self) -> TrainedAdapter:
        """Train the adapter. A resumed run starts over, as the optimiser's state is lost, but reuses the replies."""
        journal, address = self._context.journal, self._context.address
        while recorded := journal.find("workflows", address.at(batch=self._batches)):
            await self._score(recorded["prompts"], recorded["texts"])
        return await journal.once("adapter", address, TrainedAdapter, self._train)

    async def _train(self) -> TrainedAdapter:
        """Run TRL in a thread. Its calls for rewards come back to this event loop, which plays the episodes."""
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        loop, ended, means = asyncio.get_running_loop(), threading.Event(), list[float]()
        openings = [self._training.profile.openings[case.id] for _, case in self._training.cases]
        prompts = [conductor_request(self._conductor, self._roster, opening) for opening in openings]

        def on_step() -> None:
            if ended.is_set():
                raise Interrupted
            self._context.budget.require_running()
            loop.call_soon_threadsafe(self._context.progress.advance)

        def score(numbers: list[int], texts: list[str]) -> list[float | None]:
            rewards = asyncio.run_coroutine_threadsafe(self._score(numbers, texts), loop).result()
            means.append(round(fmean([each for each in rewards if each is not None] or [0]), 4))
            return rewards

        def work() -> tuple[bytes, bytes]:
            from trinity.stages.team import adapter

            seed = seed_for(self._context.project.seed, "grpo")
            warm_up_texts = _warm_up_texts(self._roster, seed, self._settings.warm_up * adapter.WARM_UP_BATCH)
            return adapter.train_adapter(self._settings, seed, prompts, warm_up_texts, score, on_step)

        try:
            before, after = map(self._context.journal.artifacts.put, await asyncio.to_thread(work))
        except (OSError, ValueError, RuntimeError) as error:
            raise TrinityError(
                f"conductor.grpo: cannot train {self._settings.base}: {clip(explain(error), 400)}"
            ) from None
        finally:
            ended.set()
        return TrainedAdapter(before=before, after=after, rewards=tuple(means))

    async def _score(self, numbers: Sequence[int], texts: Sequence[str]) -> list[float | None]:
        address, self._batches = self._context.address.at(batch=self._batches), self._batches + 1
        await self._context.journal.record("workflows", address, {"prompts": [*numbers], "texts": [*texts]})
        return await together(map(self._reward, (self._training.cases[number] for number in numbers), texts))

    async def _reward(self, task_case: TaskCase, text: str) -> float | None:
        """Score a workflow as published: 0 if malformed, 0.5 if wrong, 1 if right, less half of the price term."""
        try:
            workflow = read_workflow(
                text, workflow_schema(self._roster.names, self._roster.aside_chars), self._roster.may_check
            )
        except ValueError:
            return 0
        label = f"workflow {digest(workflow.as_json())[:16]}"
        played = await self._training.episodes.play(label, self._roster, partial(follow, workflow), task_case)
        return None if played.outcome.won is None else max(0.5 + self._training.reward(played.outcome) / 2, 0.01)


def _warm_up_texts(roster: Roster, seed: int, count: int) -> list[str]:
    """Return valid workflows with random members, which teach the format but not who is good at what."""
    rng, alone = random.Random(seed), [*map(Workflow.of_one, roster.names)]
    pairs = [
        Workflow(workers=(first, second), subtasks=("", ""), access=((), (1,)))
        for first, second in itertools.permutations(roster.names, 2)
        if roster.may_check(second, first)
    ]
    # Every round has each member once, so that chance favours none of them.
    drawn: list[Workflow] = []
    while len(drawn) < count:
        batch = alone + rng.sample(pairs, bool(pairs))
        drawn += rng.sample(batch, len(batch))
    return [workflow.text for workflow in drawn[:count]]
