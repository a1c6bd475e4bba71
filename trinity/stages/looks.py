"""Who has looked at which test cases. A test that is taken again after more training is no longer sealed."""

import contextlib
from functools import partial
from typing import Literal

from trinity.core.data import Record, digest
from trinity.harness.export import Export
from trinity.harness.router import Routing
from trinity.runtime.context import Context

#: In the project's folder, since separate runs know nothing of each other.
FILE_NAME = "test-looks.jsonl"


class Look(Record):
    version: Literal[1] = 1
    #: A hash of the harnesses, or of the team, that were tested.
    training: str
    cases: tuple[str, ...]
    #: How many of the cases had been tested before, and how many of those with other harnesses.
    repeated: int = 0
    retrained: int = 0


def training_of(routing: Routing) -> str:
    return digest(sorted(candidate.harness.id for candidate in routing.candidates))[:16]


async def record_look(context: Context, look: Look) -> Look:
    if context.journal.replaying:
        return look
    look = await context.journal.once("look", context.address, Look, partial(_compare, context, look))
    if look.retrained:
        await context.warn(
            context.address.at(pool="test"),
            f"{look.retrained} of the {len(look.cases)} test cases were looked at before, after other training. A gain "
            "that is picked from several looks is overstated. Change `seed` for a fresh test.",
        )
    return look


async def _compare(context: Context, look: Look) -> Look:
    file, earlier = context.environments.folder / FILE_NAME, []
    if given := context.project.given.export:
        export = Export.model_validate(given)
        earlier.append(Look(training=training_of(export.routing), cases=export.tested_on))
    try:
        with file.open("a+", encoding="utf-8", errors="replace") as log:
            log.seek(0)
            for line in (lines := log.readlines()):
                with contextlib.suppress(ValueError):  # A line that a kill cut short.
                    earlier.append(Look.model_validate_json(line))
            if (entry := look.model_dump_json(exclude={"repeated", "retrained"}) + "\n") not in lines:
                log.write(entry if not lines or lines[-1].endswith("\n") else f"\n{entry}")
    except OSError as error:
        problem = f"{FILE_NAME} cannot be written in the project's folder ({error.strerror})"
        await context.warn(context.address.at(file=FILE_NAME), f"{problem}, so a second look would go unnoticed.")
    seen = {case for each in earlier for case in each.cases}
    otherwise = {case for each in earlier if each.training != look.training for case in each.cases}
    return look.model_copy(update={"repeated": len(seen & {*look.cases}), "retrained": len(otherwise & {*look.cases})})
