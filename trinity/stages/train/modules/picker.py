"""The Explorer picks a starter module, with its parameters."""

from collections.abc import Sequence

from trinity.core.prompts import render
from trinity.core.schemas import list_of, object_of, one_of
from trinity.core.text import clip
from trinity.harness.runner import failed_example
from trinity.runtime.context import Context
from trinity.runtime.journal import Address
from trinity.stages.evidence import Evidence
from trinity.stages.train.modules.proposals import MOST_QUOTES, REJECTIONS_SHOWN, Brief, Proposal
from trinity.stages.train.modules.shortlist import Option

_OWN = "write my own"


async def pick(context: Context, address: Address, brief: Brief, options: Sequence[Option]) -> Proposal | None:
    """None for a failed attempt, which is recorded, and for an author that would rather write a module."""
    limits = context.project.authoring
    evidence = Evidence(brief.episodes, limits.evidence_chars)
    by_name = {option.name: option for option in options}
    own = [_OWN] if context.project.author_codes else []
    prompt = render(
        __package__,
        "pick",
        evidence=evidence.text,
        options=[(option, clip(option.sample, limits.text_chars)) for option in options],
        rejections=brief.rejections[-REJECTIONS_SHOWN:],
        own=own,
    )
    quotes = list_of(evidence.reference(), 1, min(MOST_QUOTES, len(evidence.quotes)))
    schema = object_of(module=one_of([*by_name, *own]), steps=quotes)
    answer = await context.authors.ask(address, "author", prompt, schema, purpose="pick a module")
    if answer is None or answer["module"] == _OWN:
        return None
    module = by_name[answer["module"]].module
    if problem := await failed_example(module, context.sandbox, context.journal.artifacts.get):
        await context.journal.record("unusable", address, {"problem": f"{module.id} fails its examples: {problem}"})
        return None
    return brief.propose(
        "revise" if brief.harness.find(module.id) else "install", module, evidence.resolve(answer["steps"])
    )
