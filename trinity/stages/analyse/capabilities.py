"""From behaviours to a catalogue of the capabilities that they show to be missing."""

import re
from typing import Annotated

from trinity.core.concurrency import together
from trinity.core.prompts import render
from trinity.core.replies import AuthorReply, Definition, chosen, sized
from trinity.ledger.records.analysis import Behaviour, Capability
from trinity.runtime.context import Context
from trinity.runtime.journal import Address
from trinity.stages.analyse.behaviours import quoted

_NAME_CHARS = 40


class NamedCapabilities(AuthorReply):
    capabilities: Annotated[list[Definition], sized(1, "most")]


class Assignment(AuthorReply):
    capability: Annotated[str, chosen("keys")]


Capabilities = list[Capability]


async def propose(context: Context, behaviours: list[Behaviour], count: int) -> Capabilities:
    """Have `count` proposers name capabilities, each from its own order and angle, and a judge merge the lists."""
    offers = await together(_offer(context, number, count, behaviours) for number in range(count))
    offers = [offer for offer in offers if offer]
    if len(offers) < 2:
        return offers[0] if offers else []
    return await judge(context, context.address.at(step="judge"), behaviours, offers, []) or offers[0]


async def _offer(context: Context, number: int, count: int, behaviours: list[Behaviour]) -> Capabilities:
    first = number * len(behaviours) // count
    address = context.address.at(step="induce", proposer=number + 1)
    return await _ask(context, address, "induce", behaviours[first:] + behaviours[:first], angle=number)


async def judge(
    context: Context, address: Address, behaviours: list[Behaviour], offers: list[Capabilities], objections: list[str]
) -> Capabilities:
    steps = quoted(behaviours, context.project.authoring.evidence_chars)
    return await _ask(context, address, "judge", behaviours, quoted=steps, offers=offers, objections=objections)


async def _ask(
    context: Context, address: Address, template: str, behaviours: list[Behaviour], **values: object
) -> Capabilities:
    limits = context.project.authoring
    most = min(limits.capabilities, len(behaviours))
    answer = await context.authors.ask(
        address,
        "author",
        render(__package__, template, behaviours=behaviours, limits=limits, name_chars=_NAME_CHARS, **values),
        NamedCapabilities.within(most=most, name_chars=_NAME_CHARS, chars=limits.text_chars),
    )
    catalogue: dict[str, Capability] = {}
    for item in answer.capabilities if answer else ():
        key = "-".join(re.findall(r"[^\W_]+", item.name.lower())) or "unnamed"
        catalogue.setdefault(key, Capability(key=key, definition=item.definition))
    return list(catalogue.values())


async def assign(
    context: Context, address: Address, behaviour: Behaviour, catalogue: Capabilities, objections: list[str]
) -> Behaviour:
    """Give the behaviour exactly one capability. Without a usable answer it has none."""
    if len(catalogue) == 1:
        return behaviour.model_copy(update={"capability": catalogue[0].key})
    answer = await context.authors.ask(
        address,
        "author",
        render(__package__, "assign", behaviour=behaviour, catalogue=catalogue, objections=objections),
        Assignment.within(keys=[capability.key for capability in catalogue]),
    )
    return behaviour.model_copy(update={"capability": answer and answer.capability})
