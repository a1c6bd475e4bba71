"""The Explorer reads failures and proposes one change to a harness."""

from collections.abc import Sequence

from trinity.core.data import Record, clip
from trinity.core.prompts import render
from trinity.core.schemas import list_of, object_of, one_of
from trinity.harness.module import Module
from trinity.harness.runner import failed_example
from trinity.runtime.context import Context
from trinity.runtime.episode import Episode
from trinity.runtime.journal import Address
from trinity.stages.evidence import Evidence, Quote
from trinity.stages.train.results import Change
from trinity.stages.train.shortlist import Option

_MOST_QUOTES, _CHANGES_SHOWN = 12, 5


class Proposal(Record):
    module: Module
    evidence: tuple[Quote, ...] = ()


async def propose(
    context: Context, address: Address, lost: Sequence[Episode], options: Sequence[Option], earlier: Sequence[Change]
) -> Proposal | None:
    """None for a failed attempt, which is recorded."""
    limits = context.project.authoring
    evidence = Evidence(lost, limits.evidence_chars)
    by_name = {option.name: option for option in options}
    prompt = render(
        __package__,
        "propose",
        evidence=evidence.text,
        options=[(option, clip(option.sample, limits.text_chars)) for option in options],
        earlier=[change for change in earlier if not change.kept][-_CHANGES_SHOWN:],
    )
    quotes = list_of(evidence.reference(), 1, min(_MOST_QUOTES, len(evidence.quotes)))
    answer = await context.authors.ask(address, "author", prompt, object_of(module=one_of(by_name), steps=quotes))
    if answer is None:
        return None
    module = by_name[answer["module"]].module
    if problem := await failed_example(module, context.sandbox):
        await context.journal.record("unusable", address, {"problem": f"{module.id} fails its examples: {problem}"})
        return None
    return Proposal(module=module, evidence=tuple(evidence.quotes[step] for step in dict.fromkeys(answer["steps"])))
