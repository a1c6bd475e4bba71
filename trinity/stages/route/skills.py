"""Skills: notes on using one harness at one benchmark, frozen before the test."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Annotated, ClassVar

from trinity.config.plan import PREPARATION_WORLDS, SKILL_CHARS, skill_file
from trinity.core.data import Record
from trinity.core.model import Address
from trinity.core.prompts import render
from trinity.harness.module import Harness
from trinity.ledger.records.episodes import Episode
from trinity.models.structured import AuthorReply, sized
from trinity.runtime.context import Context
from trinity.runtime.evaluate import compare, evaluate, total
from trinity.runtime.player import EpisodeSpec
from trinity.stages.evidence import Evidence
from trinity.stages.privacy import disclosed
from trinity.stages.route.plans import TaskPlan


class Skill(Record):
    #: "" for none.
    text: str = ""
    why: str


class WrittenSkill(AuthorReply):
    notes: Annotated[str, sized(0, "chars")]


class Skills:
    """As published: a skill is written for every harness that has modules, and used unchecked."""

    #: How many cases of each task's gate pool are needed to check a skill.
    gate_cases: ClassVar[int] = 0

    def __init__(
        self, context: Context, task_plans: list[TaskPlan], supplied: Mapping[str, str], *, prepare: bool
    ) -> None:
        """`supplied` holds frozen skills by their file names. With `prepare`, the missing ones are written."""
        self._context, self._supplied, self._prepares = context, supplied, prepare
        # A benchmark is prepared on its first task in the plan.
        self._first = {task_plan.task.benchmark: task_plan for task_plan in reversed(task_plans)}
        self._locks: dict[Address, asyncio.Lock] = {}

    async def of(self, task_plan: TaskPlan, harness: Harness) -> str:
        benchmark = task_plan.task.benchmark
        address = self._context.address.at(skill=benchmark, of=harness.id)
        async with self._locks.setdefault(address, asyncio.Lock()):
            work = partial(self._make, address, self._first[benchmark], harness)
            return (await self._context.journal.once("skill", address, Skill, work)).text

    async def _make(self, address: Address, task_plan: TaskPlan, harness: Harness) -> Skill:
        if (text := self._supplied.get(skill_file(task_plan.task.benchmark, harness.id))) is not None:
            return Skill(text=text, why="it was supplied")
        if not self._prepares or harness.is_bare:
            return Skill(why="none is prepared")
        practice = [
            spec for world, case in task_plan.preparation for spec in task_plan.specs("practice", [case], world)
        ]
        return await self._prepare(address, task_plan, harness, practice)

    async def _prepare(
        self, address: Address, task_plan: TaskPlan, harness: Harness, practice: list[EpisodeSpec]
    ) -> Skill:
        played = [episode for episode in await evaluate(self._context, address, harness, practice) if episode.scored]
        if not self._could_help(harness, played):
            return Skill(why="the harness won every preparation episode, or had nothing to say in them")
        text = await self._write(address, task_plan, harness, played)
        if task_plan.task.is_private and (problem := disclosed([text], [], played)):
            return Skill(why=problem)
        return Skill(text=text, why="it was prepared" if text else "the author wrote none")

    def _could_help(self, harness: Harness, played: list[Episode]) -> bool:
        return bool(played)

    async def _write(self, address: Address, task_plan: TaskPlan, harness: Harness, episodes: list[Episode]) -> str:
        project = self._context.project
        chars = SKILL_CHARS if project.author_codes else min(project.authoring.text_chars, SKILL_CHARS)
        evidence = Evidence(episodes, project.authoring.evidence_chars, exact=True, images=project.images_for("author"))
        prompt = render(
            __package__,
            "skill",
            task=task_plan.task,
            harness=harness,
            evidence=evidence.text,
            project=project,
            chars=chars,
        )
        wanted = WrittenSkill.within(chars=chars)
        answer = await self._context.authors.ask(address, "author", prompt, wanted, images=evidence.images)
        return answer.notes.strip() if answer else ""


class CheckedSkills(Skills):
    """A skill is written only where it could help, and kept if it does better on cases that its author never saw."""

    gate_cases = PREPARATION_WORLDS

    async def _prepare(
        self, address: Address, task_plan: TaskPlan, harness: Harness, practice: list[EpisodeSpec]
    ) -> Skill:
        if not (checks := task_plan.specs("gate", task_plan.gate)):
            # With no gate cases, half of the preparation cases are held out for the check.
            practice, checks = practice[len(practice) // 2 :], practice[: len(practice) // 2]
        if not checks:
            return Skill(why="there is no case to check one on")
        if not (skill := await super()._prepare(address, task_plan, harness, practice)).text:
            return skill
        table = await compare(self._context, address, [harness, skilled := harness.with_skill(skill.text)], checks)
        # A technical failure on either side counts against the skill.
        old, new = total(table[harness]) + sum(not each.scored for each in table[harness]), total(table[skilled])
        why = f"on {len(checks)} cases that its author never saw, the total was {old:g} without it and {new:g} with it"
        return Skill(text=skill.text if new > old else "", why=why)

    def _could_help(self, harness: Harness, played: list[Episode]) -> bool:
        shows = harness.rewords or any(module.always_shows for module in harness.modules)
        return (shows or any(each.speakers for each in played)) and any(each.value < 1 for each in played)
