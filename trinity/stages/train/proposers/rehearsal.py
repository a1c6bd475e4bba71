"""Scoring a draft's act modules against the answers of solved cases. It needs no model, and so costs nothing."""

import time
from functools import partial
from typing import NamedTuple

from trinity.core.data import JsonObject, Record, compact, legible
from trinity.core.driver import Observation
from trinity.core.model import Address
from trinity.core.text import clip
from trinity.harness.examples import SolvedCase
from trinity.harness.module import Harness
from trinity.harness.runner import ModuleFault, running
from trinity.runtime.context import Context
from trinity.sandbox.cells import Sandbox
from trinity.stages.train.proposers.dossier import Dossier
from trinity.stages.train.screening import schemas_in

MOST_CASES, MOST_SECONDS = 600, 60
#: With fewer cases than this in that time, the author is told why.
_ENOUGH_CASES = 100
_MISSES_SHOWN, _LINE_CHARS = 12, 300


class Rehearsal(Record):
    report: str = ""
    #: The ids of the cases that it quotes.
    shown: tuple[str, ...] = ()


class _Acted(NamedTuple):
    is_right: bool = False
    #: What the modules did. "" if they left the case to the model, or asked it.
    did: str = ""


class Rehearsals:
    """Those of one proposal. A harness plays a case once, however many drafts are compared with it."""

    def __init__(self, context: Context, dossier: Dossier) -> None:
        self._context, self._dossier = context, dossier
        self._acted: dict[tuple[str, str], _Acted] = {}

    async def report(self, address: Address, old: Harness, new: Harness) -> str:
        """Say how often the act modules of `new` give the known answer, and what they miss. "" if they give none.

        It is recorded, since the clock decides how far it gets.
        """
        old, new = _acting_part(old), _acting_part(new)
        if not new.modules or (schema := _shared_schema(self._dossier)) is None:
            return ""
        work = partial(self._rehearse, old, new, schema)
        rehearsal = await self._context.journal.once("rehearsal", address, Rehearsal, work)
        self._dossier.shown.update(rehearsal.shown)
        return rehearsal.report

    async def _rehearse(self, old: Harness, new: Harness, schema: JsonObject) -> Rehearsal:
        # The last cases are those that races use least.
        solved = reversed(self._dossier.bank.cases)
        cases = [each for each in solved if not (each.before or each.model_written)][:MOST_CASES]
        end, played = time.monotonic() + MOST_SECONDS, []
        for case in cases:
            played.append((case, await self._once(old, case, schema), await self._once(new, case, schema)))
            if time.monotonic() >= end:
                break
        return _summary(played, len(cases))

    async def _once(self, harness: Harness, case: SolvedCase, schema: JsonObject) -> _Acted:
        if (key := (harness.id, case.case)) not in self._acted:
            self._acted[key] = await _act(self._context.sandbox, harness, case, schema)
        return self._acted[key]


def _acting_part(harness: Harness) -> Harness:
    return Harness(modules=tuple(each for each in harness.modules if each.hook == "act"), examples=harness.examples)


def _shared_schema(dossier: Dossier) -> JsonObject | None:
    """A solved case holds only its text, so it can be played again only where all else is the same for every case."""
    played = [each for _, each in dossier.episodes if each.pool == "practice" and each.steps]
    schemas = schemas_in(played)
    is_text = all(each.steps[0].observation.data is None and not each.steps[0].observation.images for each in played)
    return schemas[0] if is_text and len({*map(compact, schemas)}) == 1 else None


def _summary(played: list[tuple[SolvedCase, _Acted, _Acted]], cases: int) -> Rehearsal:
    if not (decided := sum(bool(now.did) for _, _, now in played)):
        return Rehearsal()
    before, after = ({case.case for case, *both in played if both[side].is_right} for side in (0, 1))
    lines = [
        f"Of {len(played)} solved cases, each left out of the examples in its turn, the act modules decide {decided} "
        f"without the model, and give exactly the known answer in {len(after)}."
    ]
    if before:
        lines += [
            f"The base gives it in {len(before)}: {len(after - before)} are gained and {len(before - after)} lost."
        ]
    if len(played) < min(cases, _ENOUGH_CASES):
        lines += [
            f"{MOST_SECONDS} s were too few for all {cases} cases. Slowness costs no points within the time limit."
        ]
    missed = [(case, now.did) for case, _, now in played if now.did and not now.is_right][:_MISSES_SHOWN]
    for case, did in missed:
        known = clip(compact(case.answer), _LINE_CHARS)
        lines.append(f"- On {legible(clip(case.text, _LINE_CHARS))}: {clip(did, _LINE_CHARS)}; known: {known}")
    return Rehearsal(report="\n".join(lines), shown=tuple(case.case for case, _ in missed))


async def _act(sandbox: Sandbox, harness: Harness, case: SolvedCase, schema: JsonObject) -> _Acted:
    async with running(harness, sandbox, case.case) as runner:
        await runner.begin_step(Observation(text=case.text), schema)
        try:
            notes = await runner.run("decision")
            outcome = _Acted(runner.state.proposal == case.answer, notes[0].text) if notes else _Acted()
        except ModuleFault as fault:
            outcome = _Acted(did=str(fault))
    return _Acted() if runner.services.asks_in_step else outcome
