"""A proposer that picks a starter module, with its parameters."""

from collections.abc import AsyncIterator
from typing import Annotated

from trinity.core.prompts import render
from trinity.core.replies import AuthorReply, chosen, sized
from trinity.core.text import clip
from trinity.evaluation.evidence import Evidence
from trinity.runtime.context import Context
from trinity.runtime.journal import Address
from trinity.stages.train.proposers.proposals import MOST_QUOTES, REJECTIONS_SHOWN, Brief, ChangeKind, Proposal

_OWN = "write my own"


class StarterPick(AuthorReply):
    module: Annotated[str, chosen("modules")]
    steps: Annotated[list[Annotated[str, chosen("steps")]], sized(1, "quotes")]


async def pick(context: Context, address: Address, brief: Brief) -> AsyncIterator[tuple[Address, Proposal]]:
    """Yield one proposal, or none if the author would rather write a module."""
    if not brief.starters:
        return
    limits, address = context.project.authoring, address.at(step="propose")
    evidence = Evidence(brief.episodes, limits.evidence_chars)
    by_name = {option.name: option.module for option in brief.starters}
    own = [_OWN] if context.project.author_codes else []
    prompt = render(
        __package__,
        "pick",
        evidence=evidence.text,
        options=[(option, clip(option.sample, limits.text_chars)) for option in brief.starters],
        rejections=brief.rejections[-REJECTIONS_SHOWN:],
        own=own,
    )
    quotes = min(MOST_QUOTES, len(evidence.quotes))
    wanted = StarterPick.within(modules=[*by_name, *own], steps=evidence.quotes, quotes=quotes)
    answer = await context.authors.ask(address, "author", prompt, wanted, purpose="pick a module")
    if answer and (module := by_name.get(answer.module)):
        change: ChangeKind = "revise" if brief.harness.find(module.id) else "install"
        yield address, brief.propose(change, module, evidence.resolve(answer.steps))
