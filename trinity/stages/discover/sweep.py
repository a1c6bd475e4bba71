"""Plan and sweep: the author chooses search queries, and names the tasks in the passages that they find."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Annotated, NamedTuple

from trinity.config.tables import Discover
from trinity.core.concurrency import together
from trinity.core.data import interleave
from trinity.core.model import Address
from trinity.core.prompts import render
from trinity.core.text import one_line
from trinity.ledger.records.discovery import Specification
from trinity.models.structured import AuthorReply, sized
from trinity.runtime.context import Context
from trinity.stages.discover.documents.passages import Passage
from trinity.stages.discover.sources import Sources

NAME_CHARS = 80
_QUERY_CHARS, _SHORT_LINES = 120, 3


class SearchArea(AuthorReply):
    area: Annotated[str, sized(1, NAME_CHARS)]
    queries: Annotated[list[Annotated[str, sized(1, _QUERY_CHARS)]], sized(1, "queries")]


class SearchPlan(AuthorReply):
    areas: Annotated[list[SearchArea], sized(1, "areas")]


class NamedTask(AuthorReply):
    name: Annotated[str, sized(1, NAME_CHARS, choices="titles")]
    benchmark: Annotated[str, sized(1, "benchmark_chars")]


class NamedTasks(AuthorReply):
    tasks: Annotated[list[NamedTask], sized("least", "most")]


class TaskMention(NamedTuple):
    """A task that a passage names, and that is still to be specified."""

    name: str
    benchmark: str
    passage: Passage

    @property
    def keys(self) -> set[tuple[str, str]]:
        """Two mentions are of one task if they share a key: the name, with either the document or the benchmark."""
        return {(name_key(self.name), origin) for origin in (self.passage.source, name_key(self.benchmark))}


class Sweeper:
    """Remembers the queries and the passages of earlier rounds, so that each round reads something new."""

    def __init__(self, context: Context, config: Discover, sources: Sources) -> None:
        self._context, self._config, self._sources = context, config, sources
        self._asked: list[str] = []
        self._read: set[Passage] = set()

    async def plan(self, address: Address, gaps: Sequence[str], known: Sequence[Specification]) -> list[str]:
        """Return search queries for the areas of the topic or, in a later round, for the gaps."""
        config, chars = self._config, self._context.project.authoring.evidence_chars
        prompt = render(__package__, "plan", config=config, gaps=gaps, known=known, asked=self._asked, chars=chars)
        wanted = SearchPlan.within(areas=config.areas, queries=config.queries)
        answer = await self._context.authors.ask(address.at(step="plan"), "author", prompt, wanted)
        if answer is None:
            await self._context.warn(address, "The author planned no search, so the topic itself was searched for.")
        queries = [query for area in answer.areas for query in area.queries] if answer else []
        queries = [*dict.fromkeys(filter(None, map(one_line, queries)))] or [one_line(config.topic)]
        self._asked += queries
        return queries

    async def sweep(self, address: Address, queries: Sequence[str]) -> list[TaskMention]:
        """Run the queries and return their mentions, interleaved so that truncating the list is fair to all areas."""
        readings = []
        for query, texts in zip(queries, await self._sources.gather(address, queries), strict=True):
            unread = (each for each in self._sources.index.ranked(query, texts) if each not in self._read)
            readings.append(passages := [*itertools.islice(unread, self._config.passages)])
            self._read.update(passages)
        mentions = await together(
            self._context.tracker.task(
                f"sweep {query}", partial(self._name_tasks, address.at(sweep=number), query, own)
            )
            for number, (query, own) in enumerate(zip(queries, readings, strict=True), 1)
            if own
        )
        return interleave(*mentions)

    async def _name_tasks(self, address: Address, query: str, passages: list[Passage]) -> list[TaskMention]:
        """Ask the author which tasks the passages describe, and drop any name that no passage holds."""
        most = self._config.tasks_per_round
        if self._context.project.author_codes:
            wanted = NamedTasks.within(least=0, most=most, titles=None, benchmark_chars=NAME_CHARS)
        elif most := len(titles := _titles(passages)):
            # A small model cannot copy a name exactly, so it picks from the passages' titles.
            wanted = NamedTasks.within(least=1, most=most, titles=titles, benchmark_chars=NAME_CHARS // 2)
        else:
            return []
        prompt = render(__package__, "sweep", topic=self._config.topic, query=query, passages=passages, most=most)
        answer = await self._context.authors.ask(address, "author", prompt, wanted)
        named = [(one_line(task.name), one_line(task.benchmark)) for task in answer.tasks] if answer else []
        return [
            TaskMention(name, benchmark, passage)
            for name, benchmark in named
            if (passage := _introducing_passage(name, passages))
        ]


def _introducing_passage(name: str, passages: list[Passage]) -> Passage | None:
    """Return the passage that introduces a name. None if no passage has it, which means the model invented it."""
    naming = [each for each in passages if name_key(name) and name_key(name) in name_key(each.text)]
    titled = (each for each in naming if name_key(name) in map(name_key, _titles([each])))
    return next(itertools.chain(titled, naming), None)


def _titles(passages: list[Passage]) -> list[str]:
    """Return each passage's top-level headings, or its short lines if it has no heading."""
    titles: list[str] = []
    for passage in passages:
        headings = re.findall(r"^(#{1,6}) +(\S.*)", passage.text, re.MULTILINE)
        top = min((marks for marks, _ in headings), default=None)
        short = re.findall(r"^[\d. ]*([^\W\d_][^.:\n]{2,40})$", passage.text, re.MULTILINE)
        titles += [title for marks, title in headings if marks == top] or short[:_SHORT_LINES]
    return [title for title, count in Counter(map(one_line, titles)).items() if count == 1 and len(title) <= NAME_CHARS]


def name_key(name: str) -> str:
    """Return a key for comparing names, which is the same for "Go To Obj", "go_to_obj" and "GoToObj"."""
    return re.sub(r"[\W_]+", "", name.casefold())
