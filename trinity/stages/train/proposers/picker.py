"""A proposer that picks a starter module, with its parameters."""

from collections.abc import AsyncIterator
from typing import Annotated

from trinity.core.model import Address
from trinity.core.prompts import render
from trinity.core.text import clip
from trinity.ledger.records.training import ChangeKind, Proposal
from trinity.models.structured import AuthorReply, chosen, sized
from trinity.runtime.context import Context
from trinity.stages.evidence import Evidence, failures
from trinity.stages.train.proposers.dossier import Dossier, Suggestion
from trinity.stages.train.proposers.proposals import MOST_QUOTES, REJECTIONS_SHOWN, Brief
from trinity.stages.train.proposers.shortlist import shortlist

_OWN = "write my own"
_LOSSES_TRIED = 20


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


async def pick_starter(context: Context, address: Address, dossier: Dossier) -> Suggestion | None:
    """Have an author that writes no code add a starter to the leader. No setting of one is offered twice."""
    leader, played = (
        dossier.leader.harness,
        [episode for candidate, episode in dossier.episodes if candidate is dossier.leader],
    )
    tried = {module.behaviour for each in dossier.candidates for module in each.harness.modules}
    lost = [*{each.address: each for each in failures([*dossier.fresh, *played])}.values()][:_LOSSES_TRIED]
    dry_run = dossier.screen.dry_run
    options = [
        each for each in await shortlist(dry_run, leader, lost, frozenset()) if each.module.behaviour not in tried
    ]
    # A small author leans to the first choice, so settings of a starter that was tried wait for the others.
    used = {module.id for each in dossier.candidates for module in each.harness.modules}
    options.sort(key=lambda option: (option.module.asks, option.module.id in used))
    # It also picks almost blindly, so starters that cost further calls wait until the free ones that speak were tried.
    if any(not option.module.asks and option.module.id not in used for option in options):
        options = [option for option in options if not option.module.asks]
    brief = Brief(dossier.node.id, None, [*dossier.tasks], leader, [*dossier.fresh], [], options)
    dossier.show(dossier.fresh)
    async for _, proposal in pick(context, address, brief):
        name = next(each.name for each in options if each.module.behaviour == proposal.module.behaviour)
        return Suggestion(dossier.leader, leader.with_module(proposal.module), f"add {name}")
    return None
