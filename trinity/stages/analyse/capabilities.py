"""From behaviours to a catalogue of the capabilities that they show to be missing."""

import re

from trinity.core.data import Record
from trinity.core.prompts import render
from trinity.core.schemas import list_of, object_of, one_of, text_of
from trinity.runtime.context import Context
from trinity.stages.analyse.behaviours import Behaviour

_NAME_CHARS = 40


class Capability(Record):
    key: str
    definition: str


async def induce(context: Context, behaviours: list[Behaviour]) -> list[Capability]:
    limits = context.project.authoring
    entry = object_of(name=text_of(_NAME_CHARS), definition=text_of(limits.text_chars))
    answer = await context.authors.ask(
        context.address.at(step="induce"),
        "author",
        render(__package__, "induce", behaviours=behaviours, limits=limits, name_chars=_NAME_CHARS),
        object_of(capabilities=list_of(entry, 1, min(limits.capabilities, len(behaviours)))),
    )
    catalogue: dict[str, Capability] = {}
    for item in answer["capabilities"] if answer else ():
        key = "-".join(re.findall(r"[^\W_]+", item["name"].lower())) or "unnamed"
        catalogue.setdefault(key, Capability(key=key, definition=item["definition"]))
    return list(catalogue.values())


async def assign(context: Context, number: int, behaviour: Behaviour, catalogue: list[Capability]) -> Behaviour:
    """Give the behaviour exactly one capability."""
    if len(catalogue) == 1:
        return behaviour.model_copy(update={"capability": catalogue[0].key})
    answer = await context.authors.ask(
        context.address.at(step="assign", behaviour=number),
        "author",
        render(__package__, "assign", behaviour=behaviour, catalogue=catalogue),
        object_of(capability=one_of(capability.key for capability in catalogue)),
    )
    return behaviour.model_copy(update=answer or {})
