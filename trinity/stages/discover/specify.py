"""The author specifies a task from captured passages, the host finds each quote, and a reviewer accepts or returns."""

import itertools
import re
from functools import partial
from typing import Annotated, Literal

from trinity.config.tables import Discover
from trinity.core.concurrency import together
from trinity.core.data import interleave, legible
from trinity.core.model import Address
from trinity.core.prompts import render
from trinity.core.text import clip, one_line
from trinity.ledger.records.discovery import ASPECTS, Claim, RejectedTask, Specification
from trinity.models.structured import AuthorReply, sized
from trinity.runtime.context import Context
from trinity.stages.discover.documents.passages import Passage, joined, locate
from trinity.stages.discover.sources import Sources
from trinity.stages.discover.sweep import TaskMention, name_key

LEAST_QUOTE_CHARS, MOST_QUOTE_CHARS = 12, 600
_SHORT_QUOTE_CHARS, _MOST_CHOICES = 200, 24
#: Search words for the rules that a benchmark states once for all its tasks.
_GENERAL_RULES_QUERY = "score reward answer evaluation action observation"


class QuotedClaim(AuthorReply):
    quote: Annotated[str, sized(0, MOST_QUOTE_CHARS, choices="sentences")]
    claim: Annotated[str, sized("least", "chars")]


class TaskDraft(AuthorReply):
    inputs: QuotedClaim
    outputs: QuotedClaim
    actions: QuotedClaim
    success: QuotedClaim


class _DraftOutcome(AuthorReply):
    outcome: Literal["specified", "needs audio", "not a task", "too little evidence"]


class JudgedDraft(TaskDraft, _DraftOutcome):
    """The draft of a strong author, who may also drop the task. The order of the bases puts `outcome` first."""


class DraftReview(AuthorReply):
    accept: bool
    published: bool
    reason: Annotated[str, sized(0, "chars")]


class Specifier:
    """Specifies the tasks that each round names, and keeps the results of all rounds."""

    def __init__(self, context: Context, config: Discover, sources: Sources) -> None:
        self._context, self._config, self._sources = context, config, sources
        #: A small model cannot copy text exactly, so it picks its quotes from a list of sentences.
        self._can_copy = context.project.author_codes
        self._chars = context.project.authoring.text_chars
        self._ids = {task.id for task in context.project.tasks}
        self._accepted_keys: set[tuple[str, str]] = set()
        self.accepted: list[Specification] = []
        self.rejected: list[RejectedTask] = []
        #: The mentions beyond `tasks_per_round`, which wait for the next round.
        self.waiting: list[TaskMention] = []
        self.quotes_refused = 0

    async def specify(self, address: Address, found: list[TaskMention]) -> None:
        """Specify the tasks that are not yet in the library, as many as one round may."""
        seen, new, most = set(self._accepted_keys), [], self._config.tasks_per_round
        for mention in [*found, *self.waiting]:
            if not mention.keys & seen:
                new.append(mention)
                seen |= mention.keys
        new, self.waiting = new[:most], new[most:]
        self._context.progress.begin("specify", len(new))

        async def tracked(mention: TaskMention, task_id: str) -> Specification | RejectedTask:
            work = partial(self._specify, address.at(found=task_id), task_id, mention)
            result = await self._context.tracker.task(f"specify {task_id}", work)
            self._context.progress.advance()
            return result

        results = await together([tracked(mention, self._new_id(mention.name)) for mention in new])
        for mention, result in zip(new, results, strict=True):
            if isinstance(result, RejectedTask):
                self.rejected.append(result)
            else:
                self.accepted.append(result)
                self._accepted_keys |= mention.keys

    def _new_id(self, name: str) -> str:
        """Return an unused id that is safe as a file name, whatever characters `name` holds."""
        words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
        stem = "-".join(words)[:50].strip("-") or "task"
        candidates = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        self._ids.add(task_id := next(each for each in candidates if each not in self._ids))
        return task_id

    async def _specify(self, address: Address, task_id: str, mention: TaskMention) -> Specification | RejectedTask:
        """Draft, find the quotes, and review. An objection sends the draft back, up to `revisions` times."""
        rejected = partial(RejectedTask, name=mention.name, place=mention.passage.place)
        passages, ask, chars = self._evidence(mention), self._context.authors.ask, self._chars
        sentences = None if self._can_copy else _sentences(passages)
        if sentences == []:
            return rejected(reason="its passage holds no sentence to quote")
        shape = JudgedDraft if self._can_copy else TaskDraft
        wanted = shape.within(sentences=sentences, least=0 if self._can_copy else 1, chars=chars)
        prompt = partial(render, __package__, task=mention, passages=passages, chars=chars)
        draft, objection, lengths = None, "", (LEAST_QUOTE_CHARS, MOST_QUOTE_CHARS)
        for version in range(1, self._config.revisions + 2):
            here, earlier = address.at(version=version), draft and draft.as_written
            request = prompt("specify", copies=self._can_copy, lengths=lengths, earlier=earlier, objection=objection)
            if (draft := await ask(here, "author", request, wanted)) is None:
                return rejected(reason="the author gave no usable answer")
            if isinstance(draft, JudgedDraft) and draft.outcome != "specified":
                return rejected(reason=f"the author says: {draft.outcome}")
            claims, objection = self._verified(draft, passages)
            if objection:
                continue
            request = prompt("review", claims=claims, topic=self._config.topic)
            if (review := await ask(here, "reviewer", request, DraftReview.within(chars=chars))) is None:
                return rejected(reason="the reviewer gave no usable answer")
            if review.accept:
                return Specification(
                    id=task_id,
                    name=mention.name,
                    benchmark=mention.benchmark,
                    claims=claims,
                    published=review.published,
                )
            objection = f"the reviewer returned it: {one_line(review.reason)}"
        return rejected(reason=objection)

    def _evidence(self, mention: TaskMention) -> list[Passage]:
        """Return the mention's passage, its neighbours, others that name the task, and the benchmark's rules."""
        index = self._sources.index
        if not self._can_copy:
            # A small model quotes whatever it is shown, even about another task, so show only nearby passages.
            return joined([mention.passage, *index.around(mention.passage)][: self._config.passages])

        def naming(name: str, query: str) -> list[Passage]:
            best = itertools.islice(index.ranked(query), 50)
            return [each for each in best if name_key(name) in name_key(each.text) and each != mention.passage][:2]

        others = (
            naming(mention.name, mention.name),
            index.around(mention.passage),
            naming(mention.benchmark, f"{mention.benchmark} {_GENERAL_RULES_QUERY}"),
        )
        return joined([*dict.fromkeys([mention.passage, *interleave(*others)])][: self._config.passages])

    def _verified(self, draft: TaskDraft, passages: list[Passage]) -> tuple[dict[str, Claim], str]:
        """Return the claims whose quotes are in the passages, and an objection to the others, if there are any."""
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
        return claims, "; ".join(faults)


def _sentences(passages: list[Passage]) -> list[str]:
    """Return the sentences offered as quotes to a model that cannot copy text exactly."""
    prose = "\n\n".join(re.sub(r"(?m)^#.*", "", passage.text) for passage in passages)
    pieces = map(one_line, re.split(r"(?<=[.!?])\s+|\n\s*\n|\n(?=\s*[-*|])", prose))
    fitting = (each for each in pieces if 2 * LEAST_QUOTE_CHARS <= len(each) <= _SHORT_QUOTE_CHARS)
    return [*dict.fromkeys(each for each in fitting if len(re.findall(r"[^\W\d_]{2,}", each)) > 2)][:_MOST_CHOICES]
