"""The replies in which the author specifies tasks."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from trinity.config.tables import Authoring
from trinity.core.data import JsonObject
from trinity.ledger.records.discovery import WrittenCode
from trinity.models.structured import AuthorReply, ReplyFormat, chosen, sized

LEAST_QUOTE_CHARS, MOST_QUOTE_CHARS = 12, 600
_MOST_STEPS = 200
_Code = Annotated[str, sized(0, "code_chars")]


class QuotedClaim(AuthorReply):
    quote: Annotated[str, sized(0, MOST_QUOTE_CHARS, choices="sentences")]
    claim: Annotated[str, sized("least", "chars")]


_NO_CLAIM = QuotedClaim(quote="", claim="")


class TaskDraft(AuthorReply):
    """A small author's draft."""

    inputs: QuotedClaim
    outputs: QuotedClaim
    actions: QuotedClaim
    success: QuotedClaim


class _DraftOutcome(AuthorReply):
    id: Annotated[str, chosen("ids")]
    outcome: Literal["specified", "needs audio", "not a task", "off the topic", "too little evidence"]
    like: Annotated[str, chosen("others")] = ""


class CodedDraft(TaskDraft, _DraftOutcome):
    """A strong author's draft, as the prompt `_runnable` describes it. The order of the bases puts `id` first."""

    inputs: QuotedClaim = _NO_CLAIM
    outputs: QuotedClaim = _NO_CLAIM
    actions: QuotedClaim = _NO_CLAIM
    success: QuotedClaim = _NO_CLAIM
    files: Annotated[tuple[Annotated[str, chosen("files")], ...], sized(0, "most_files")] = ()
    converter: _Code = ""
    part: Annotated[str, sized(0, "chars")] = ""
    instructions: Annotated[str, sized(0, 2000)] = ""
    reply: Literal["", "json", "free"] = ""
    scorer: Literal["", "exact", "number", "math", "tests", "written"] = ""
    scorer_source: _Code = ""
    driver: _Code = ""
    steps: int = 0

    def written(self) -> WrittenCode | None:
        if self.files and self.converter:
            code: Any = {"converter": self.converter}
            options: JsonObject = {"instructions": self.instructions, "reply": self.reply or "free"}
            if self.scorer == "written":
                code["scorer"] = self.scorer_source
            else:
                options["scorer"] = self.scorer or "exact"
            return WrittenCode(code=code, options=options, part=self.part)
        steps = min(max(self.steps, 1), _MOST_STEPS)
        return WrittenCode(code={"driver": self.driver}, steps=steps, part=self.part) if self.driver else None


class CodedDrafts(AuthorReply):
    drafts: Annotated[list[CodedDraft], sized("count", "count")]

    def by_id(self) -> dict[str, TaskDraft]:
        """Return the drafts, each with the fields that it leaves empty filled in from the draft that it is like."""
        drafts: dict[str, TaskDraft] = {}
        for draft in self.drafts:
            own = {name: value for name, value in draft if value and value != _NO_CLAIM}
            drafts[draft.id] = drafts.get(draft.like, draft).model_copy(update=own)
        return drafts


def drafts_format(
    ids: Sequence[str], files: Sequence[str], sentences: Sequence[str] | None, limits: Authoring
) -> ReplyFormat[dict[str, TaskDraft]]:
    """Return the format of the drafts of these tasks. A small author has one task, and `sentences` to quote from."""
    if sentences:
        return TaskDraft.within(sentences=sentences, least=1, chars=limits.text_chars).then(lambda one: {ids[0]: one})
    choices = {"ids": ids, "others": ["", *ids], "files": files or [""], "sentences": None}
    sizes = {"count": len(ids), "most_files": min(len(files), 4), "least": 0, "chars": limits.text_chars}
    return CodedDrafts.within(**choices, **sizes, code_chars=limits.code_chars).then(CodedDrafts.by_id)
