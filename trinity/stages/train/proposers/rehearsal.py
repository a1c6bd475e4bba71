"""Scoring a draft's act modules against the answers of solved cases. It needs no model, and so costs nothing."""

from dataclasses import dataclass, field

from trinity.core.data import JsonObject, compact, legible
from trinity.core.driver import Observation
from trinity.core.sandbox import Sandbox
from trinity.core.text import clip
from trinity.harness.examples import SolvedCase
from trinity.harness.module import Harness
from trinity.harness.runner import ModuleFault, running
from trinity.stages.train.proposers.dossier import Dossier
from trinity.stages.train.search.screening import schemas_in

_MOST_CASES, _MISSES_SHOWN, _LINE_CHARS = 150, 12, 300


@dataclass
class _Tally:
    right: set[str] = field(default_factory=set)
    #: Each case that got another answer than the known one, with what the modules did.
    missed: list[tuple[SolvedCase, str]] = field(default_factory=list)


async def rehearse(sandbox: Sandbox, dossier: Dossier, old: Harness, new: Harness) -> str:
    """Say how often the act modules of `new` give the known answer, and which cases they miss. "" if it has none."""
    if (schema := _shared_schema(dossier)) is None:
        return ""
    # The last cases are those that races use least.
    cases = [each for each in dossier.bank.cases if not (each.before or each.model_written)][-_MOST_CASES:]
    now = await _tally(sandbox, new, cases, schema)
    if not (decided := len(now.right) + len(now.missed)):
        return ""
    lines = [
        f"Of {len(cases)} solved cases, each left out of the examples in its turn, the act modules decide {decided} "
        f"without the model, and give exactly the known answer in {len(now.right)}."
    ]
    if (before := await _tally(sandbox, old, cases, schema)).right:
        lines[0] += (
            f" The base gives it in {len(before.right)}: "
            f"{len(now.right - before.right)} are gained and {len(before.right - now.right)} lost."
        )
    for case, did in now.missed[:_MISSES_SHOWN]:
        dossier.shown.add(case.case)
        known = clip(compact(case.answer), _LINE_CHARS)
        lines.append(f"- On {legible(clip(case.text, _LINE_CHARS))}: {clip(did, _LINE_CHARS)}; known: {known}")
    return "\n".join(lines)


def _shared_schema(dossier: Dossier) -> JsonObject | None:
    """A solved case holds only its text, so it can be played again only where all else is the same for every case."""
    played = [each for _, each in dossier.episodes if each.pool == "practice" and each.steps]
    schemas = schemas_in(played)
    is_text = all(each.steps[0].observation.data is None and not each.steps[0].observation.images for each in played)
    return schemas[0] if is_text and len({*map(compact, schemas)}) == 1 else None


async def _tally(sandbox: Sandbox, harness: Harness, cases: list[SolvedCase], schema: JsonObject) -> _Tally:
    tally, acting = _Tally(), [module for module in harness.modules if module.hook == "act"]
    harness = Harness(modules=tuple(acting), examples=harness.examples)
    for case in cases if acting else ():
        async with running(harness, sandbox, case.case) as runner:
            await runner.advise(Observation(text=case.text), schema)
            try:
                action, notes = await runner.act()
                did = notes[0].text if notes else ""
            except ModuleFault as fault:
                action, did = None, str(fault)
        if did and not runner.services.asks_in_step:
            if action == case.answer:
                tally.right.add(case.case)
            else:
                tally.missed.append((case, did))
    return tally
