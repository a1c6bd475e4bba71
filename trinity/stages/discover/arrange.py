"""Judgements on the library as a whole: what it lacks, its directions, and which tasks share an origin."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Annotated, NamedTuple

from trinity.config.tables import Discover
from trinity.core.concurrency import together
from trinity.core.data import digest, seed_for
from trinity.core.model import Role
from trinity.core.prompts import render
from trinity.core.text import one_line
from trinity.ledger.records.discovery import Gap, Specification, TaskDirection
from trinity.models.structured import AuthorReply, Definition, choice_for_each, chosen, sized
from trinity.runtime.context import Context
from trinity.stages.discover.sweep import NAME_CHARS

_MOST_GAPS, _BATCH = 3, 20
UNSORTED = TaskDirection(name="Unsorted", definition="Tasks for which the author named no direction.")


class CoverageGaps(AuthorReply):
    gaps: Annotated[list[Annotated[str, sized(1, "chars")]], sized(0, _MOST_GAPS)]


class NamedDirections(AuthorReply):
    directions: Annotated[list[Definition], sized(1, "most")]


class SharedOrigin(AuthorReply):
    tasks: Annotated[list[Annotated[str, chosen("ids")]], sized(2, "count")]
    origin: Annotated[str, sized(1, "chars")]


class Origins(AuthorReply):
    groups: Annotated[list[SharedOrigin], sized(0, "most")]


class Arrangement(NamedTuple):
    coverage_gaps: tuple[str, ...]
    directions: tuple[TaskDirection, ...]
    #: The name of each task's direction, by task id.
    direction_of: dict[str, str]
    #: Tasks with a common origin.
    links: list[list[str]]
    audited: bool


class Arranger:
    """Audits and groups the tasks. Addresses hash the task ids, so a round with no new task makes no new call."""

    def __init__(self, context: Context, config: Discover, tasks: Sequence[Specification]) -> None:
        self._context, self._config, self._tasks = context, config, tasks
        self._scope = context.address.at(library=digest([task.id for task in tasks])[:12])
        self._chars = context.project.authoring.text_chars

    async def arrange(self) -> Arrangement:
        if not self._tasks:
            return Arrangement((), (), {}, [], audited=False)
        gaps, directions = await self._audit_coverage(), await self._name_directions()
        batches = [self._tasks[at : at + _BATCH] for at in range(0, len(self._tasks), _BATCH)]
        parts = await together(self._assign(number, batch, directions) for number, batch in enumerate(batches, 1))
        direction_of = {task: name for part in parts for task, name in part.items()}
        used = {each.name: each for each in [UNSORTED, *directions] if each.name in direction_of.values()}
        links = await self._link("author", []) or []
        missed = await self._link("reviewer", links)
        return Arrangement(gaps, (*used.values(),), direction_of, links + (missed or []), audited=missed is not None)

    async def _audit_coverage(self) -> tuple[str, ...]:
        wanted = CoverageGaps.within(chars=self._chars)
        prompt = self._prompt("coverage", most=_MOST_GAPS)
        answer = await self._context.authors.ask(self._scope.at(step="coverage"), "reviewer", prompt, wanted)
        return (*dict.fromkeys(map(one_line, answer.gaps)),) if answer else ("The coverage audit gave no answer.",)

    async def _name_directions(self) -> list[TaskDirection]:
        most = max(min(self._config.areas, len(self._tasks) // 2), 1)
        prompt = self._prompt("directions", most=most)
        wanted = NamedDirections.within(most=most, name_chars=NAME_CHARS // 2, chars=self._chars)
        answer = await self._context.authors.ask(self._scope.at(step="directions"), "author", prompt, wanted)
        named = {one_line(each.name): one_line(each.definition) for each in answer.directions} if answer else {}
        return [TaskDirection(name=name, definition=text) for name, text in named.items() if name] or [UNSORTED]

    async def _assign(
        self, number: int, batch: Sequence[Specification], directions: list[TaskDirection]
    ) -> dict[str, str]:
        ids = [task.id for task in batch]
        if len(directions) == 1:
            return dict.fromkeys(ids, directions[0].name)
        wanted = choice_for_each({task: [each.name for each in directions] for task in ids})
        prompt = self._prompt("assign", tasks=batch, directions=directions)
        answer = await self._context.authors.ask(self._scope.at(step="assign", batch=number), "author", prompt, wanted)
        return {task: str(answer[task]) if answer else UNSORTED.name for task in ids}

    async def _link(self, role: Role, known: list[list[str]]) -> list[list[str]] | None:
        if (count := len(self._tasks)) == 1:
            return []
        prompt = self._prompt("groups", known=known, auditing=role == "reviewer")
        wanted = Origins.within(ids=[task.id for task in self._tasks], count=count, most=count // 2, chars=self._chars)
        answer = await self._context.authors.ask(self._scope.at(step="groups"), role, prompt, wanted)
        return None if answer is None else [each.tasks for each in answer.groups]

    def _prompt(self, template: str, **values: object) -> str:
        # Each task's line gets an equal share of the character limit. Its id is never cut.
        room = self._context.project.authoring.evidence_chars // len(self._tasks)
        shared = {"tasks": self._tasks, "topic": self._config.topic, "chars": self._chars, "room": room}
        return render(__package__, template, **shared | values)


class CohortTask(NamedTuple):
    id: str
    direction: str
    group: str
    #: Audited, published and not already listed. Only such a task may be unseen.
    vouched: bool
    runnable: bool


class Split(NamedTuple):
    unseen: frozenset[str]
    gaps: tuple[Gap, ...]


def source_groups(ids: Iterable[str], links: Iterable[Collection[str]]) -> dict[str, str]:
    """Map each task to the smallest id in its connected component under `links`."""
    groups = {task: {task} for task in ids}
    for link in links:
        merged = {member for task in link for member in groups[task]}
        groups |= dict.fromkeys(merged, merged)
    return {task: min(group) for task, group in groups.items()}


def split(members: Collection[CohortTask], fraction: float, seed: int) -> Split:
    sizes = Counter(member.group for member in members)
    unseen: set[str] = set()
    gaps = []
    for direction in sorted({member.direction for member in members}):
        own = [member for member in members if member.direction == direction]
        own.sort(key=lambda member: (seed_for(seed, member.id), member.id))
        eligible = [member for member in own if member.vouched and sizes[member.group] == 1]
        wanted = min(len(own) - 1, max(1, round(len(own) * fraction)))
        # Training needs a task that can be run.
        if (runnable := [member for member in own if member.runnable]) and {*runnable} <= {*eligible}:
            eligible.remove(runnable[-1])
        unseen.update(member.id for member in eligible[:wanted])
        if len(eligible) < wanted:
            gaps.append(Gap(direction=direction, tasks=len(own), wanted=wanted, found=len(eligible)))
    return Split(frozenset(unseen), tuple(gaps))
