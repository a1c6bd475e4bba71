"""The author specifies a benchmark's tasks and makes them runnable, the host checks both, and a reviewer judges."""

import itertools
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from trinity.config.tables import Discover
from trinity.core.concurrency import together
from trinity.core.data import digest, interleave, legible
from trinity.core.model import Address
from trinity.core.prompts import render
from trinity.core.text import clip, one_line
from trinity.ledger.records.discovery import ASPECTS, Claim, RejectedTask, Specification
from trinity.models.structured import AuthorReply, chosen, sized
from trinity.runtime.context import Context
from trinity.stages.discover.data_files import DataFiles, DataListing
from trinity.stages.discover.documents.passages import Passage, joined, locate, packed
from trinity.stages.discover.drafts import LEAST_QUOTE_CHARS, MOST_QUOTE_CHARS, CodedDraft, TaskDraft, drafts_format
from trinity.stages.discover.matching import Matcher
from trinity.stages.discover.names import name_key, words_of
from trinity.stages.discover.runnable import Trials
from trinity.stages.discover.sources import Sources
from trinity.stages.discover.sweep import TaskMention, reading_chars

_SHORT_QUOTE_CHARS, _MOST_CHOICES, _MOST_RELATIVES = 200, 24, 30
#: Search words for the rules that a benchmark states once for all its tasks.
_GENERAL_RULES_QUERY = "score reward answer evaluation action observation data"


class DraftReview(AuthorReply):
    id: Annotated[str, chosen("ids")]
    accept: bool
    published: bool
    reason: Annotated[str, sized(0, "chars")]


class DraftReviews(AuthorReply):
    reviews: Annotated[list[DraftReview], sized("count", "count")]


@dataclass
class TaskInProgress:
    id: str
    mention: TaskMention
    #: The captured passages that named it when it was last tried.
    evidence: frozenset[Passage] = frozenset()
    draft: TaskDraft | None = None
    #: What the reviewer is to see next, or has accepted.
    specification: Specification | None = None
    is_accepted: bool = False
    #: Why its latest draft was not accepted.
    objection: str = ""


class Specifier:
    """Specifies the tasks that each round names, and keeps the results of all rounds."""

    def __init__(self, context: Context, config: Discover, sources: Sources, data: DataFiles, matcher: Matcher) -> None:
        self._context, self._config, self._sources, self._matcher = context, config, sources, matcher
        #: A small model writes no code, takes one task at a time, and picks its quotes from a list of sentences.
        self._is_strong = context.project.author_codes
        self._chars = context.project.authoring.text_chars
        self._data = data
        self._trials = Trials(context, sources, self._data)
        self._ids = {task.id for task in context.project.tasks}
        self._tasks: list[TaskInProgress] = []
        #: The mentions beyond `tasks_per_round`, which wait for the next round.
        self.waiting: list[TaskMention] = []
        self.quotes_refused = 0

    @property
    def accepted(self) -> list[Specification]:
        return [task.specification for task in self._tasks if task.specification and task.is_accepted]

    @property
    def rejected(self) -> list[RejectedTask]:
        others = ((task.mention, task.objection) for task in self._tasks if not task.is_accepted)
        return [RejectedTask(name=each.name, place=each.passage.place, reason=why) for each, why in others]

    async def specify(self, address: Address, found: list[TaskMention]) -> None:
        """Specify new tasks, and rejected ones with new evidence. An objection sends a draft back `revisions` times."""
        again = [task for task in self._tasks if not task.is_accepted and {*self._naming(task.mention)} - task.evidence]
        families = self._families([*again, *self._take_new(found)])
        self._context.progress.begin("specify", len(families))
        for version in range(1, self._config.revisions + 2):
            here, is_last = address.at(version=version), version > self._config.revisions
            returned = await together(
                self._context.tracker.task(
                    f"specify {family[0].id}",
                    partial(self._draft, here.at(found=family[0].id), family, is_last=is_last),
                )
                for family in families
            )
            ready = [own for family in families if (own := [task for task in family if task.specification])]
            most = reading_chars(self._context) if self._is_strong else 0
            packs = packed(ready, lambda family: len(self._for_review([family])), most)
            returned += await together(self._review(here.at(found=each[0][0].id), each) for each in packs)
            before, families = len(families), self._families([] if is_last else [*itertools.chain(*returned)])
            for _ in range(before - len(families)):
                self._context.progress.advance()

    def _take_new(self, found: list[TaskMention]) -> list[TaskInProgress]:
        """Begin as many new tasks as one round may, taking one from each benchmark in turn."""
        seen, by_benchmark = {key for task in self._tasks for key in task.mention.keys}, defaultdict(list)
        for mention in [*found, *self.waiting]:
            if not mention.keys & seen:
                by_benchmark[name_key(mention.benchmark) if self._is_strong else ""].append(mention)
                seen |= mention.keys
        new, most = interleave(*by_benchmark.values()), self._config.tasks_per_round
        tasks, self.waiting = [TaskInProgress(self._new_id(each.name), each) for each in new[:most]], new[most:]
        self._tasks += tasks
        return tasks

    def _families(self, tasks: list[TaskInProgress]) -> list[list[TaskInProgress]]:
        """Return the tasks that are drafted together: those of one benchmark."""
        families = defaultdict(list)
        for task in tasks:
            families[name_key(task.mention.benchmark) if self._is_strong else task.id].append(task)
        return [part for family in families.values() for part in packed(family, lambda _: 1, _MOST_RELATIVES)]

    def _new_id(self, name: str) -> str:
        """Return an unused id that is safe as a file name, whatever characters `name` holds."""
        stem = "-".join(words_of(name))[:50].strip("-") or "task"
        candidates = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        self._ids.add(task_id := next(each for each in candidates if each not in self._ids))
        return task_id

    async def _draft(self, address: Address, family: list[TaskInProgress], *, is_last: bool) -> list[TaskInProgress]:
        """Have the tasks drafted, find their quotes and try their code. Return those that are to be drafted again."""
        mentions, ids = [task.mention for task in family], [task.id for task in family]
        passages, listing, draft_of = self._evidence(mentions), DataListing(), {}
        if self._is_strong:
            work = partial(self._listing, family, passages)
            listing = await self._sources.once("listing", address.at(tasks=digest(ids)[:8]), DataListing, work)
        if (sentences := None if self._is_strong else _sentences(passages)) != []:
            shown = {"tasks": family, "passages": passages, "listing": listing, "chars": self._chars}
            lengths = LEAST_QUOTE_CHARS, MOST_QUOTE_CHARS
            prompt = render(__package__, "specify", strong=self._is_strong, lengths=lengths, **shown)
            wanted = drafts_format(ids, [*listing.files], sentences, self._context.project.authoring)
            draft_of = await self._context.authors.ask(address, "author", prompt, wanted) or {}
        returned = []
        for task in family:
            task.evidence, task.draft = frozenset(self._naming(task.mention)), draft_of.get(task.id)
            if task.draft is None:
                no_quote = "its passage holds no sentence to quote"
                task.objection = no_quote if sentences == [] else "the author gave no usable answer"
            elif isinstance(task.draft, CodedDraft) and task.draft.outcome != "specified":
                task.objection = f"the author says: {task.draft.outcome}"
            elif not await self._verify(address, task, passages, listing, is_last=is_last):
                returned.append(task)
        return returned

    async def _listing(self, family: list[TaskInProgress], passages: list[Passage]) -> DataListing:
        homes, names = [task.mention.passage.place for task in family], [task.mention.name for task in family]
        listing = await self._data.listing(passages, homes, [*names, family[0].mention.benchmark])
        offers = {
            task.id: [f"{each.key}: {clip(each.description, 200)}" for each in self._matcher.offers_for(name)]
            for task, name in zip(family, names, strict=True)
        }
        return listing.model_copy(update={"offers": offers})

    async def _verify(
        self, address: Address, task: TaskInProgress, passages: list[Passage], listing: DataListing, *, is_last: bool
    ) -> bool:
        """Give the task a specification for review, or an objection. Code that still fails at last goes on too."""
        draft = task.draft
        assert draft is not None
        claims, faults = self._claims(draft, passages)
        written = draft.written() if isinstance(draft, CodedDraft) else None
        if isinstance(draft, CodedDraft) and written:
            written = await self._trials.of(address, task.id, written, draft.files, listing)
            if written.problem and not (written.lacks_package or is_last):
                faults.append(f"its check failed: {written.problem}")
        name, benchmark, _ = task.mention
        found = Specification(id=task.id, name=name, benchmark=benchmark, claims=claims, written=written)
        task.specification, task.objection = None if faults else found, "; ".join(faults)
        return not faults

    def _for_review(self, families: list[list[TaskInProgress]]) -> str:
        tasks = [task.specification for family in families for task in family if task.specification]
        quotes = [claim.quote for task in tasks for claim in task.claims.values()]
        passages = joined(
            passage
            for source in dict.fromkeys(quote.source for quote in quotes)
            for passage in self._sources.index.whole(source)
            if any(each.source == source and passage.start < each.end and each.start < passage.end for each in quotes)
        )
        return render(
            __package__, "review", tasks=tasks, passages=passages, topic=self._config.topic, chars=self._chars
        )

    async def _review(self, address: Address, families: list[list[TaskInProgress]]) -> list[TaskInProgress]:
        """Have the reviewer judge the tasks of some benchmarks. Return those that it sends back."""
        tasks, returned = [*itertools.chain(*families)], []
        wanted = DraftReviews.within(ids=[task.id for task in tasks], count=len(tasks), chars=self._chars)
        answer = await self._context.authors.ask(address, "reviewer", self._for_review(families), wanted)
        reviews = {each.id: each for each in answer.reviews} if answer else {}
        for task in tasks:
            found, task.specification = task.specification, None
            if found is None or (review := reviews.get(task.id)) is None:
                task.objection = "the reviewer gave no usable answer"
            elif review.accept:
                task.specification, task.is_accepted = found.model_copy(update={"published": review.published}), True
            else:
                task.objection = f"the reviewer returned it: {one_line(review.reason)}"
                returned.append(task)
        return returned

    def _naming(self, mention: TaskMention) -> list[Passage]:
        """Return the captured passages, read or not, that name the task, and some of its benchmark's rules."""

        def best(name: str, query: str) -> list[Passage]:
            ranked = itertools.islice(self._sources.index.ranked(query), 50)
            return [each for each in ranked if name_key(name) in name_key(each.text)][: self._config.passages]

        rules = f"{mention.benchmark} {_GENERAL_RULES_QUERY}"
        return interleave(best(mention.name, mention.name), best(mention.benchmark, rules)) if self._is_strong else []

    def _evidence(self, mentions: list[TaskMention]) -> list[Passage]:
        """Return the mentions' passages, their neighbours and, as far as they fit, all that bear on the tasks."""
        index, own = self._sources.index, [each.passage for each in mentions]
        nearby = [*own, *interleave(*map(index.around, own))]
        if not self._is_strong:
            # A small model quotes whatever it is shown, even about another task, so show only nearby passages.
            return joined(nearby[: self._config.passages])
        documents = interleave(*map(index.whole, dict.fromkeys(each.source for each in own)))
        others = interleave(documents, interleave(*map(self._naming, mentions)))
        most = reading_chars(self._context) // 3
        return joined([*own, *packed(dict.fromkeys([*nearby, *others]), lambda each: len(each.text), most)[0]])

    def _claims(self, draft: TaskDraft, passages: list[Passage]) -> tuple[dict[str, Claim], list[str]]:
        """Return the claims whose quotes are in the passages, and an objection to each of the others."""
        claims, faults = {}, []
        for aspect in ASPECTS:
            said, text = getattr(draft, aspect).quote, one_line(getattr(draft, aspect).claim)
            quotes = (self._sources.quote(each, *span) for each in passages if (span := locate(said, each.text)))
            if not text or len(one_line(said)) < LEAST_QUOTE_CHARS:
                faults.append(f"{aspect} needs a claim, and a quote of {LEAST_QUOTE_CHARS} characters or more")
            elif quote := next(quotes, None):
                claims[aspect] = Claim(text=text, quote=quote)
            else:
                self.quotes_refused += 1
                faults.append(f"the quote for {aspect} is not in the passages: {legible(clip(said, 100))}")
        return claims, faults


def _sentences(passages: list[Passage]) -> list[str]:
    """Return the sentences offered as quotes to a model that cannot copy text exactly."""
    prose = "\n\n".join(re.sub(r"(?m)^#.*", "", passage.text) for passage in passages)
    pieces = map(one_line, re.split(r"(?<=[.!?])\s+|\n\s*\n|\n(?=\s*[-*|])", prose))
    fitting = (each for each in pieces if 2 * LEAST_QUOTE_CHARS <= len(each) <= _SHORT_QUOTE_CHARS)
    return [*dict.fromkeys(each for each in fitting if len(re.findall(r"[^\W\d_]{2,}", each)) > 2)][:_MOST_CHOICES]
