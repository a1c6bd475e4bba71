"""The author specifies a task from captured passages, the host finds each quote, and a reviewer accepts or returns."""

import itertools
import re
from typing import Annotated, Literal

from trinity.config.tables import Discover
from trinity.core.data import legible
from trinity.core.grouping import interleave
from trinity.core.model import Address
from trinity.core.prompts import render
from trinity.core.text import clip, one_line
from trinity.ledger.records.discovery import ASPECTS, Claim, RejectedTask, SourceQuote, Specification
from trinity.models.structured import AuthorReply, sized
from trinity.runtime.context import Context
from trinity.stages.discover.documents.passages import Passage, joined, locate
from trinity.stages.discover.sources import Sources
from trinity.stages.discover.sweep import Lead, name_key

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
    """A strong author may also drop the task, and says so first."""


class DraftReview(AuthorReply):
    accept: bool
    published: bool
    reason: Annotated[str, sized(0, "chars")]


class Specifier:
    def __init__(self, context: Context, config: Discover, sources: Sources) -> None:
        self._context, self._config, self._sources = context, config, sources
        self._can_copy, self._chars = context.project.author_codes, context.project.authoring.text_chars
        self.quotes_refused = 0

    async def specify(self, scope: Address, task_id: str, lead: Lead) -> Specification | RejectedTask:
        passages, objection, earlier = self._evidence(lead), None, None
        sentences = None if self._can_copy else _sentences(passages)
        reason = "its passage holds no sentence to quote"
        for version in range(1, self._config.revisions + 2) if sentences != [] else ():
            address = scope.at(found=task_id, version=version)
            earlier = await self._draft(address, lead, passages, sentences, earlier, objection)
            if earlier is None or (isinstance(earlier, JudgedDraft) and earlier.outcome != "specified"):
                reason = f"the author says: {earlier.outcome}" if earlier else "the author gave no usable answer"
                break
            claims, objection = self._verified(earlier, passages)
            if objection is None:
                draft = Specification(id=task_id, name=lead.name, benchmark=lead.benchmark, claims=claims)
                if (review := await self._review(address, draft, passages)) is None:
                    reason = "the reviewer gave no usable answer"
                    break
                if review.accept:
                    return draft.model_copy(update={"published": review.published})
                objection = f"the reviewer returned it: {one_line(review.reason)}"
            reason = objection
        return RejectedTask(name=lead.name, place=lead.passage.place, reason=reason)

    def _evidence(self, lead: Lead) -> list[Passage]:
        """Return the lead's passage, others that name the task, its neighbours, and the benchmark's general rules."""
        index = self._sources.index
        if not self._can_copy:
            # A small model quotes whatever it is shown, even about another task, so show only nearby passages.
            return joined([lead.passage, *index.around(lead.passage)][: self._config.passages])

        def naming(name: str, query: str) -> list[Passage]:
            best = itertools.islice(index.ranked(query), 50)
            return [each for each in best if name_key(name) in name_key(each.text) and each != lead.passage][:2]

        others = (
            naming(lead.name, lead.name),
            index.around(lead.passage),
            naming(lead.benchmark, f"{lead.benchmark} {_GENERAL_RULES_QUERY}"),
        )
        return joined([*dict.fromkeys([lead.passage, *interleave(*others)])][: self._config.passages])

    async def _draft(
        self,
        address: Address,
        lead: Lead,
        passages: list[Passage],
        sentences: list[str] | None,
        earlier: TaskDraft | None,
        objection: str | None,
    ) -> TaskDraft | None:
        prompt = render(
            __package__,
            "specify",
            lead=lead,
            passages=passages,
            copies=self._can_copy,
            chars=self._chars,
            lengths=(LEAST_QUOTE_CHARS, MOST_QUOTE_CHARS),
            earlier=legible(earlier and earlier.as_written),
            objection=objection,
        )
        shape = JudgedDraft if self._can_copy else TaskDraft
        wanted = shape.within(sentences=sentences, least=0 if self._can_copy else 1, chars=self._chars)
        return await self._context.authors.ask(address, "author", prompt, wanted)

    def _verified(self, answer: TaskDraft, passages: list[Passage]) -> tuple[dict[str, Claim], str | None]:
        claims, faults = {}, []
        for aspect in ASPECTS:
            said, text = getattr(answer, aspect).quote, one_line(getattr(answer, aspect).claim)
            if not text or len(one_line(said)) < LEAST_QUOTE_CHARS:
                faults.append(f"{aspect} needs a claim, and a quote of {LEAST_QUOTE_CHARS} characters or more")
            elif quote := self._find(said, passages):
                claims[aspect] = Claim(text=text, quote=quote)
            else:
                self.quotes_refused += 1
                faults.append(f"the quote for {aspect} is not in the passages: {legible(clip(said, 100))}")
        return claims, "; ".join(faults) or None

    def _find(self, said: str, passages: list[Passage]) -> SourceQuote | None:
        spans = ((passage, locate(said, passage.text)) for passage in passages)
        return next((self._sources.quote(passage, *span) for passage, span in spans if span), None)

    async def _review(self, address: Address, draft: Specification, passages: list[Passage]) -> DraftReview | None:
        prompt = render(
            __package__, "review", task=draft, passages=passages, topic=self._config.topic, chars=self._chars
        )
        wanted = DraftReview.within(chars=self._chars)
        return await self._context.authors.ask(address, "reviewer", prompt, wanted)


def _sentences(passages: list[Passage]) -> list[str]:
    """Return the sentences offered as quotes to a model that cannot copy text exactly."""
    prose = "\n\n".join(re.sub(r"(?m)^#.*", "", passage.text) for passage in passages)
    pieces = map(one_line, re.split(r"(?<=[.!?])\s+|\n\s*\n|\n(?=\s*[-*|])", prose))
    fitting = (each for each in pieces if 2 * LEAST_QUOTE_CHARS <= len(each) <= _SHORT_QUOTE_CHARS)
    return [*dict.fromkeys(each for each in fitting if len(re.findall(r"[^\W\d_]{2,}", each)) > 2)][:_MOST_CHOICES]
