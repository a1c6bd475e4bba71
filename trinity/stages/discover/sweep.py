"""Plan and sweep: the author chooses search queries, and names the tasks in the passages that they find."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Annotated, NamedTuple

from trinity.config.tables import Discover
from trinity.core.concurrency import together
from trinity.core.data import interleave
from trinity.core.model import Address
from trinity.core.prompts import render
from trinity.core.text import one_line
from trinity.ledger.records.discovery import Specification
from trinity.models.structured import AuthorReply, ReplyFormat, sized
from trinity.runtime.context import Context
from trinity.stages.discover.data_files import DataFiles, DataListing
from trinity.stages.discover.documents.passages import Passage, packed
from trinity.stages.discover.names import name_key
from trinity.stages.discover.sources import Sources

NAME_CHARS = 80
_QUERY_CHARS, _SHORT_LINES = 120, 3
#: How many requests' worth of passages a strong author reads in a round, and how many tasks it may name in each.
_SWEEPS, _MOST_NAMED = 2, 100


class SearchArea(AuthorReply):
    area: Annotated[str, sized(1, NAME_CHARS)]
    queries: Annotated[list[Annotated[str, sized(1, _QUERY_CHARS)]], sized(1, "queries")]


class SearchPlan(AuthorReply):
    areas: Annotated[list[SearchArea], sized(1, "areas")]


class NamedTask(AuthorReply):
    name: Annotated[str, sized(1, NAME_CHARS, choices="titles")]
    benchmark: Annotated[str, sized(1, "benchmark_chars")]


class NamedTasks(AuthorReply):
    tasks: Annotated[list[NamedTask], sized(1, "most")]


class LocatedTask(NamedTask):
    #: The number of the passage that describes it. Another benchmark's documents may name it too.
    passage: int = 0


class LocatedTasks(AuthorReply):
    tasks: Annotated[list[LocatedTask], sized(0, _MOST_NAMED)]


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

    def __init__(self, context: Context, config: Discover, sources: Sources, data: DataFiles) -> None:
        self._context, self._config, self._sources, self._data = context, config, sources, data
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
        index, readings, taken = self._sources.index, [], {*self._read}
        *found, readmes = await self._sources.gather(address, queries)
        for query, texts in zip(queries, found, strict=True):
            unread = (each for each in index.ranked(query, texts) if each not in taken)
            readings.append(passages := [*itertools.islice(unread, self._config.passages)])
            taken.update(passages)
        if self._context.project.author_codes:
            # A strong author reads the results of many queries in one request.
            wanted = interleave(interleave(*map(index.whole, sorted(readmes))), interleave(*readings))
            unread = (each for each in dict.fromkeys(wanted) if each not in self._read)
            read = packed(unread, lambda each: len(each.text), _SWEEPS * reading_chars(self._context))[:1]
            in_order = sorted(itertools.chain(*read), key=lambda each: (each.place, each.start))
            readings = packed(in_order, lambda each: len(each.text), reading_chars(self._context) * 11 // 10)
        self._read.update(*readings)
        mentions = await together(
            self._context.tracker.task(f"sweep {number}", partial(self._name_tasks, address.at(sweep=number), own))
            for number, own in enumerate(readings, 1)
            if own
        )
        return interleave(*mentions)

    async def _name_tasks(self, address: Address, passages: list[Passage]) -> list[TaskMention]:
        """Ask the author which tasks the passages describe, and drop any name that no passage or data file has."""
        most, strong, near = _MOST_NAMED, self._context.project.author_codes, DataListing()
        wanted: ReplyFormat[NamedTasks | LocatedTasks]
        if strong:
            wanted = LocatedTasks.within(titles=None, benchmark_chars=NAME_CHARS)
            near = await self._sources.once("listing", address, DataListing, partial(self._data.names_near, passages))
        elif most := len(titles := _titles(passages)):
            # A small model cannot copy a name exactly, so it picks from the passages' titles.
            wanted = NamedTasks.within(most=most, titles=titles, benchmark_chars=NAME_CHARS // 2)
        else:
            return []
        shown = {"topic": self._config.topic, "passages": passages, "files": near.files}
        prompt = render(__package__, "sweep", most=most, strong=strong, **shown)
        answer: NamedTasks | LocatedTasks | None = await self._context.authors.ask(address, "author", prompt, wanted)
        named = ((one_line(task.name), task) for task in (answer.tasks if answer else []))
        return [
            TaskMention(name, one_line(task.benchmark), passage)
            for name, task in named
            if (passage := _introducing_passage(name, passages, getattr(task, "passage", 0), near.files))
        ]


def reading_chars(context: Context) -> int:
    """Return how much a strong author reads in one request."""
    return 3 * context.project.authoring.reading_tokens


def _introducing_passage(name: str, passages: list[Passage], number: int, files: Iterable[str]) -> Passage | None:
    """Return the passage that introduces a name. None if no passage or file has it, so that the model invented it."""
    if not name_key(name):
        return None
    chosen = passages[number - 1 : number]
    said = {each.source for each in chosen}
    naming = [each for each in passages if name_key(name) in name_key(each.place + each.text)]
    if any(name_key(name) in name_key(file) for file in files):
        naming += chosen
    return min(
        naming,
        key=lambda each: (each.source not in said, name_key(name) not in map(name_key, _titles([each]))),
        default=None,
    )


def _titles(passages: list[Passage]) -> list[str]:
    """Return each passage's top-level headings, or its short lines if it has no heading."""
    titles: list[str] = []
    for passage in passages:
        headings = re.findall(r"^(#{1,6}) +(\S.*)", passage.text, re.MULTILINE)
        top = min((marks for marks, _ in headings), default=None)
        short = re.findall(r"^[\d. ]*([^\W\d_][^.:\n]{2,40})$", passage.text, re.MULTILINE)
        titles += [title for marks, title in headings if marks == top] or short[:_SHORT_LINES]
    return [title for title, count in Counter(map(one_line, titles)).items() if count == 1 and len(title) <= NAME_CHARS]
