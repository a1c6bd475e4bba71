"""Judgements on the library as a whole: what it lacks, its directions, and which tasks share an origin."""

from collections.abc import Sequence
from typing import NamedTuple

from trinity.config.discover import Discover
from trinity.core.concurrency import together
from trinity.core.data import digest
from trinity.core.model import Role
from trinity.core.prompts import render
from trinity.core.schemas import list_of, object_of, one_of, text_of
from trinity.core.text import one_line
from trinity.runtime.context import Context
from trinity.stages.discover.library import Direction, Specification
from trinity.stages.discover.names import NAME_CHARS

_MOST_GAPS, _BATCH = 3, 20
UNSORTED = Direction(name="Unsorted", definition="Tasks for which the author named no direction.")


class Arrangement(NamedTuple):
    coverage_gaps: tuple[str, ...]
    directions: tuple[Direction, ...]
    #: By task.
    direction_of: dict[str, str]
    #: Tasks with a common origin.
    links: list[list[str]]
    audited: bool


class Arranger:
    """Its calls are addressed by the tasks, so a round that finds none asks nothing again."""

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
        schema = object_of(gaps=list_of(text_of(self._chars), 0, _MOST_GAPS))
        prompt = self._prompt("coverage", most=_MOST_GAPS)
        answer = await self._context.authors.ask(self._scope.at(step="coverage"), "reviewer", prompt, schema)
        return (*dict.fromkeys(map(one_line, answer["gaps"])),) if answer else ("The coverage audit gave no answer.",)

    async def _name_directions(self) -> list[Direction]:
        most = max(min(self._config.areas, len(self._tasks) // 2), 1)
        direction = object_of(name=text_of(NAME_CHARS // 2), definition=text_of(self._chars))
        prompt, schema = self._prompt("directions", most=most), object_of(directions=list_of(direction, 1, most))
        answer = await self._context.authors.ask(self._scope.at(step="directions"), "author", prompt, schema)
        named = (
            {one_line(each["name"]): one_line(each["definition"]) for each in answer["directions"]} if answer else {}
        )
        return [Direction(name=name, definition=text) for name, text in named.items() if name] or [UNSORTED]

    async def _assign(self, number: int, batch: Sequence[Specification], directions: list[Direction]) -> dict[str, str]:
        ids = [task.id for task in batch]
        if len(directions) == 1:
            return dict.fromkeys(ids, directions[0].name)
        schema = object_of(**dict.fromkeys(ids, one_of(each.name for each in directions)))
        prompt = self._prompt("assign", tasks=batch, directions=directions)
        answer = await self._context.authors.ask(self._scope.at(step="assign", batch=number), "author", prompt, schema)
        return answer or dict.fromkeys(ids, UNSORTED.name)

    async def _link(self, role: Role, known: list[list[str]]) -> list[list[str]] | None:
        if (count := len(self._tasks)) == 1:
            return []
        group = object_of(tasks=list_of(one_of(task.id for task in self._tasks), 2, count), origin=text_of(self._chars))
        prompt = self._prompt("groups", known=known, auditing=role == "reviewer")
        schema = object_of(groups=list_of(group, 0, count // 2))
        answer = await self._context.authors.ask(self._scope.at(step="groups"), role, prompt, schema)
        return None if answer is None else [each["tasks"] for each in answer["groups"]]

    def _prompt(self, template: str, **values: object) -> str:
        # Each task's line gets a share of the room, and its id is never cut.
        room = self._context.project.authoring.evidence_chars // len(self._tasks)
        shared = {"tasks": self._tasks, "topic": self._config.topic, "chars": self._chars, "room": room}
        return render(__package__, template, **shared | values)
