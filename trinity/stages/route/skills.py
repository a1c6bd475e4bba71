"""Skills: notes on using one harness at one benchmark, frozen before the two meet in the test."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from trinity.config.plan import SKILL_CHARS, skill_file
from trinity.core.concurrency import together
from trinity.core.data import Record
from trinity.core.prompts import render
from trinity.core.schemas import object_of, text_of
from trinity.harness.module import Harness
from trinity.runtime.context import Context
from trinity.runtime.episode import Episode
from trinity.runtime.journal import Address
from trinity.runtime.player import Match
from trinity.stages.evidence import Evidence
from trinity.stages.route.plans import Trial


class Skill(Record):
    #: "" for none.
    text: str = ""
    why: str


class Skills:
    def __init__(self, context: Context, trials: list[Trial], supplied: Mapping[str, str], *, prepare: bool) -> None:
        """`supplied` holds frozen skills by their file names. With `prepare`, the missing ones are written."""
        self._context, self._supplied, self._prepare = context, supplied, prepare
        # A benchmark is prepared on its first task in the plan.
        self._first = {trial.task.benchmark: trial for trial in reversed(trials)}
        self._turns: dict[Address, asyncio.Lock] = {}

    async def of(self, trial: Trial, harness: Harness) -> str:
        benchmark = trial.task.benchmark
        address = self._context.address.at(skill=benchmark, of=harness.id)
        async with self._turns.setdefault(address, asyncio.Lock()):
            work = partial(self._make, address, self._first[benchmark], harness)
            return (await self._context.journal.once("skill", address, Skill, work)).text

    async def _make(self, address: Address, trial: Trial, harness: Harness) -> Skill:
        project = self._context.project
        if (text := self._supplied.get(skill_file(trial.task.benchmark, harness.id))) is not None:
            return Skill(text=text, why="it was supplied")
        if not self._prepare or not harness.modules:
            return Skill(why="none is prepared")
        lessons = trial.rehearsals(harness)
        checks = [replace(trial.match(case, harness), pool="gate") for case in trial.gate]
        if not checks and not project.published:
            # A task with no case to spare gives up some of its preparation.
            lessons, checks = lessons[len(lessons) // 2 :], lessons[: len(lessons) // 2]
        played = [episode for episode in await self._play(address, lessons) if episode.scored]
        heard = any(module.always_shows for module in harness.modules) or any(each.speakers for each in played)
        if not played or not (project.published or (heard and not all(each.won for each in played))):
            return Skill(why="the harness won every preparation episode, or had nothing to say in them")
        if not (text := await self._write(address, trial, harness, played)):
            return Skill(why="the author wrote none")
        if project.published:
            return Skill(text=text, why="it was prepared")
        skilled = [replace(match, harness=harness.with_skill(text)) for match in checks]
        before, after = await together(self._play(address, matches) for matches in (checks, skilled))
        # A fault is read against the skill.
        old, new = sum(each.won or not each.scored for each in before), sum(each.won for each in after)
        why = f"of {len(checks)} cases that its author never saw, {old} were won without it and {new} with it"
        return Skill(text=text if new > old else "", why=why)

    async def _play(self, address: Address, matches: list[Match]) -> list[Episode]:
        return await together(self._context.player.play(address, match) for match in matches)

    async def _write(self, address: Address, trial: Trial, harness: Harness, episodes: list[Episode]) -> str:
        project = self._context.project
        chars = SKILL_CHARS if project.author_codes else min(project.authoring.text_chars, SKILL_CHARS)
        evidence = Evidence(episodes, project.authoring.evidence_chars, exact=True, images=project.images_for("author"))
        prompt = render(
            __package__, "skill", task=trial.task, harness=harness, evidence=evidence.text, project=project, chars=chars
        )
        schema = object_of(notes=text_of(chars, 0))
        answer = await self._context.authors.ask(address, "author", prompt, schema, images=evidence.images)
        return answer["notes"].strip() if answer else ""
