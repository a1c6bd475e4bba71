"""Arranging the library: what it lacks, its directions and source groups, and which of its tasks stay unseen."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

from trinity.config.tables import Discover
from trinity.core.concurrency import together
from trinity.core.data import clusters, digest, seed_for
from trinity.core.model import Role
from trinity.core.prompts import render
from trinity.core.text import one_line
from trinity.ledger.records.discovery import Gap, LibraryTask, Specification, TaskDirection
from trinity.models.structured import AuthorReply, Definition, ReplyFormat, choice_for_each, chosen, sized
from trinity.runtime.context import Context
from trinity.stages.discover.matching import DriverMatch
from trinity.stages.discover.names import name_key
from trinity.stages.discover.sweep import NAME_CHARS

T = TypeVar("T")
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
    #: Whether the reviewer has checked the links.
    audited: bool


class Arranger:
    """Audits and groups the tasks. Addresses hash the task ids, so a round with no new task makes no new call."""

    def __init__(self, context: Context, config: Discover, tasks: Sequence[Specification]) -> None:
        self._context, self._config, self._tasks = context, config, tasks
        self._address = context.address.at(library=digest([task.id for task in tasks])[:12])
        self._chars = context.project.authoring.text_chars

    async def arrange(self) -> Arrangement:
        if not self._tasks:
            return Arrangement((), (), {}, [], audited=False)
        results: list[Any] = await together([self._audit_coverage(), self._sort(), self._group()])
        gaps, (used, direction_of), (links, missed) = results
        return Arrangement(gaps, used, direction_of, links + (missed or []), audited=missed is not None)

    async def _sort(self) -> tuple[tuple[TaskDirection, ...], dict[str, str]]:
        """Return the directions that have tasks, and the name of each task's."""
        directions, size = await self._name_directions(), _BATCH * (5 if self._context.project.author_codes else 1)
        batches = (self._tasks[at : at + size] for at in range(0, len(self._tasks), size))
        parts = await together(self._assign(number, batch, directions) for number, batch in enumerate(batches, 1))
        direction_of = {task: name for part in parts for task, name in part.items()}
        used = {each.name: each for each in [UNSORTED, *directions] if each.name in direction_of.values()}
        return (*used.values(),), direction_of

    async def _group(self) -> tuple[list[list[str]], list[list[str]] | None]:
        links = await self._link("author", []) or []
        return links, await self._link("reviewer", links)

    async def _audit_coverage(self) -> tuple[str, ...]:
        wanted = CoverageGaps.within(chars=self._chars)
        answer = await self._ask("coverage", "reviewer", wanted, most=_MOST_GAPS)
        return (*dict.fromkeys(map(one_line, answer.gaps)),) if answer else ("The coverage audit gave no answer.",)

    async def _name_directions(self) -> list[TaskDirection]:
        most = max(min(self._config.areas, len(self._tasks) // 2), 1)
        wanted = NamedDirections.within(most=most, name_chars=NAME_CHARS // 2, chars=self._chars)
        answer = await self._ask("directions", "author", wanted, most=most)
        named = {one_line(each.name): one_line(each.definition) for each in answer.directions} if answer else {}
        return [TaskDirection(name=name, definition=text) for name, text in named.items() if name] or [UNSORTED]

    async def _assign(
        self, number: int, batch: Sequence[Specification], directions: list[TaskDirection]
    ) -> dict[str, str]:
        ids = [task.id for task in batch]
        if len(directions) == 1:
            return dict.fromkeys(ids, directions[0].name)
        wanted = choice_for_each({task: [each.name for each in directions] for task in ids})
        answer = await self._ask("assign", "author", wanted, batch=number, tasks=batch, directions=directions)
        return {task: str(answer[task]) if answer else UNSORTED.name for task in ids}

    async def _link(self, role: Role, known: list[list[str]]) -> list[list[str]] | None:
        """Ask which tasks have a common origin, besides the `known` ones. Return None without a usable answer."""
        if (count := len(self._tasks)) == 1:
            return []
        wanted = Origins.within(ids=[task.id for task in self._tasks], count=count, most=count // 2, chars=self._chars)
        answer = await self._ask("groups", role, wanted, known=known, auditing=role == "reviewer")
        return None if answer is None else [each.tasks for each in answer.groups]

    async def _ask(self, step: str, role: Role, wanted: ReplyFormat[T], batch: int = 1, **values: object) -> T | None:
        # Each task's line gets an equal share of the character limit. Its id is never cut.
        line_chars = self._context.project.authoring.evidence_chars // len(self._tasks)
        shared = {"tasks": self._tasks, "topic": self._config.topic, "chars": self._chars, "line_chars": line_chars}
        prompt = render(__package__, step, **shared | values)
        return await self._context.authors.ask(self._address.at(step=step, batch=batch), role, prompt, wanted)


def place_tasks(
    tasks: Sequence[Specification], arrangement: Arrangement, matches: Mapping[str, DriverMatch]
) -> list[LibraryTask]:
    """Give each task its direction, source group and driver. All are training tasks until `split` is applied."""
    # Besides the models' links, group tasks that have the same name, data file, or family in a driver's catalogue.
    relatives = defaultdict(list)
    for task in tasks:
        relatives["name", name_key(task.name)].append(task.id)
        if task.written and task.written.files:
            relatives["file", next(iter(task.written.files.values()))].append(task.id)
        if offer := matches[task.id].offer:
            relatives["family", offer.kin].append(task.id)
    groups = source_groups(matches, [*arrangement.links, *relatives.values()])
    return [
        LibraryTask(
            **dict(task) | matches[task.id]._asdict(),
            direction=arrangement.direction_of[task.id],
            group=groups[task.id],
            audited=arrangement.audited,
            cohort="train",
        )
        for task in tasks
    ]


def source_groups(ids: Iterable[str], links: Iterable[Sequence[str]]) -> dict[str, str]:
    """Map each task to the smallest id among the tasks that `links` connect it with."""
    return clusters(sorted(ids), (pair for link in links for pair in itertools.pairwise(link)))


def split(tasks: Sequence[LibraryTask], fraction: float, seed: int) -> tuple[tuple[LibraryTask, ...], tuple[Gap, ...]]:
    """Make `fraction` of each direction's tasks unseen. Return the tasks, and a gap for each direction that is short.

    Tasks that are alone in their directions are split among themselves. The choice does not depend on their order.
    """
    sizes, directions = Counter(task.group for task in tasks), Counter(task.direction for task in tasks)
    unseen, gaps, parts = set[str](), [], defaultdict(list)
    for task in sorted(tasks, key=lambda task: (seed_for(seed, task.id), task.id)):
        parts[task.direction if directions[task.direction] > 1 else ""].append(task)

    def share(count: int) -> int:
        return max(0, min(count - 1, max(1, round(count * fraction))))

    for direction, own in sorted(parts.items()):
        wanted, runnable = share(len(own)), [task.id for task in own if task.status == "runnable"]
        eligible = [
            task.id
            for task in own
            if task.audited and task.published and task.status != "listed" and sizes[task.group] == 1
        ]
        # Training needs a task that can be run.
        if runnable and {*runnable} <= {*eligible}:
            eligible.remove(runnable[-1])
        # The tasks that can be run get their own share, since only they are tested.
        first = [task for task in eligible if task in runnable][: share(len(runnable))]
        eligible.sort(key=lambda task: (task not in first, task in runnable))
        unseen.update(eligible[:wanted])
        if direction and len(eligible) < wanted:
            gaps.append(Gap(direction=direction, tasks=len(own), wanted=wanted, found=len(eligible)))
    placed = (task.model_copy(update={"cohort": "unseen" if task.id in unseen else "train"}) for task in tasks)
    return tuple(placed), tuple(gaps)
