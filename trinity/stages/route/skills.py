"""Skills: notes on using one harness at one benchmark, which are frozen before the test."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated

from trinity.config.plan import SKILL_CHARS, skill_file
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
    """Gives each pair of a benchmark and a harness its skill, once."""

    def __init__(
        self,
        context: Context,
        task_plans: Sequence[TaskPlan],
        supplied: Mapping[str, str],
        *,
        writes: bool = False,
        checks: bool = False,
    ) -> None:
        """`supplied` holds frozen skills by their file names. With `writes`, the author writes the missing ones.

        With `checks`, a skill is written only where it could help, and kept only if it does better on cases that its
        author never saw. The published protocol does not check.
        """
        self._context, self._supplied, self._writes, self._checks = context, supplied, writes, checks
        # A benchmark is prepared on its first task in the plan.
        self._first = {task_plan.task.benchmark: task_plan for task_plan in reversed(task_plans)}
        self._locks: dict[Address, asyncio.Lock] = {}

    async def of(self, task_plan: TaskPlan, harness: Harness) -> str:
        benchmark = task_plan.task.benchmark
        address = self._context.address.at(skill=benchmark, of=harness.id)
        async with self._locks.setdefault(address, asyncio.Lock()):
            work = partial(self._prepare, address, self._first[benchmark], harness)
            return (await self._context.journal.once("skill", address, Skill, work)).text

    async def _prepare(self, address: Address, plan: TaskPlan, harness: Harness) -> Skill:
        if (text := self._supplied.get(skill_file(plan.task.benchmark, harness.id))) is not None:
            return Skill(text=text, why="it was supplied")
        if not self._writes or harness.is_bare:
            return Skill(why="none is prepared")
        practice = [spec for world, case in plan.preparation for spec in plan.specs("practice", [case], world)]
        held_out = plan.specs("gate", plan.gate)
        if self._checks and not held_out:
            held_out, practice = practice[: len(practice) // 2], practice[len(practice) // 2 :]
            if not held_out:
                return Skill(why="there is no case to check one on")

        played = [episode for episode in await evaluate(self._context, address, harness, practice) if episode.scored]
        if not played or (self._checks and not _could_help(harness, played)):
            return Skill(why="the harness won every preparation episode, or had nothing to say in them")
        if not (text := await self._write(address, plan, harness, played)):
            return Skill(why="the author wrote none")
        if plan.task.is_private and (problem := disclosed([text], [], played)):
            return Skill(why=problem)
        if not self._checks:
            return Skill(text=text, why="it was prepared")
        return await self._checked(address, harness, text, held_out)

    async def _write(self, address: Address, plan: TaskPlan, harness: Harness, episodes: list[Episode]) -> str:
        project = self._context.project
        chars = SKILL_CHARS if project.author_codes else min(project.authoring.text_chars, SKILL_CHARS)
        evidence = Evidence(episodes, project.authoring.evidence_chars, exact=True, images=project.images_for("author"))
        prompt = render(
            __package__, "skill", task=plan.task, harness=harness, evidence=evidence.text, project=project, chars=chars
        )
        wanted = WrittenSkill.within(chars=chars)
        answer = await self._context.authors.ask(address, "author", prompt, wanted, images=evidence.images)
        return answer.notes.strip() if answer else ""

    async def _checked(self, address: Address, harness: Harness, text: str, cases: Sequence[EpisodeSpec]) -> Skill:
        table = await compare(self._context, address, [harness, skilled := harness.with_skill(text)], cases)
        # A technical failure on either side counts against the skill.
        old, new = total(table[harness]) + sum(not each.scored for each in table[harness]), total(table[skilled])
        why = f"on {len(cases)} cases that its author never saw, the total was {old:g} without it and {new:g} with it"
        return Skill(text=text if new > old else "", why=why)


def _could_help(harness: Harness, played: Sequence[Episode]) -> bool:
    """Whether the harness showed itself to the agent in these episodes, and still lost some."""
    always_shows = harness.rewords or any(module.always_shows for module in harness.modules)
    return (always_shows or any(each.speakers for each in played)) and any(each.value < 1 for each in played)
