"""Find the starter modules that would have said something in a set of failed episodes."""

import itertools
from collections.abc import Sequence, Set

from trinity.core.data import Record, compact
from trinity.harness.module import Harness, Module
from trinity.harness.starters import Starter, starters
from trinity.ledger.records.episodes import Episode
from trinity.runtime.dry_run import DryRun


class Option(Record):
    name: str
    module: Module
    #: The share of the failed steps at which it speaks.
    reach: float
    #: One thing that it says there.
    sample: str


async def shortlist(dry_run: DryRun, harness: Harness, lost: Sequence[Episode], barred: Set[str]) -> list[Option]:
    """Return the starters, or other settings of installed ones, that would say something new, widest reach first."""
    options = []
    for starter in starters():
        if starter.module.id in barred:
            continue
        heard = {await dry_run.remarks(harness.find(starter.module.id), lost)}
        for name, module in _variants(starter):
            if module.asks:
                # Only a real reply shows what it would say. One that mends invalid replies needs some.
                if "problem" not in module.inputs or any(episode.problem for episode in lost):
                    options.append(Option(name=name, module=module, reach=0, sample=""))
                continue
            remarks = await dry_run.remarks(module, lost)
            if remarks not in heard and (said := [text for text in remarks if text]):
                heard.add(remarks)
                options.append(Option(name=name, module=module, reach=len(said) / len(remarks), sample=said[0]))
    return sorted(options, key=lambda option: -option.reach)


def _variants(starter: Starter) -> list[tuple[str, Module]]:
    module, found = starter.module, []
    for values in itertools.product(*starter.choices.values()):
        parameters = dict(zip(starter.choices, values, strict=True))
        own = ", ".join(
            f"{key}={compact(value)}" for key, value in parameters.items() if value != module.parameters[key]
        )
        found.append(
            (f"{module.id}({own})" if own else module.id, module.model_copy(update={"parameters": parameters}))
        )
    return found
