"""The author's "try" move: run a draft's modules over recorded steps and solved cases. It calls no model."""

import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from trinity.core.data import JsonObject, Record, compact, legible
from trinity.core.driver import Observation
from trinity.core.model import Address
from trinity.core.text import clip
from trinity.harness.examples import SolvedCase
from trinity.harness.module import Harness, Module
from trinity.harness.patches import changed_parts
from trinity.harness.runner import ModuleFault, running
from trinity.ledger.records.episodes import Episode
from trinity.runtime.context import Context
from trinity.stages.train.proposers.interface import ProposalRequest, ProposedChange
from trinity.stages.train.proposers.lookups import LINE_CHARS, Lookups
from trinity.stages.train.screening import schemas_in

#: Act modules are scored on this many solved cases, or on as many as fit in this time.
MOST_CASES, MOST_SECONDS = 600, 60
#: If the time allowed fewer cases than this, the author is told so.
_ENOUGH_CASES = 100
#: Other modules run over this many of the worst episodes, and as many of the best.
_EPISODES_AT_EACH_END = 30
_MISSES_SHOWN, _REMARKS_SHOWN = 12, 16


class SolvedCasesReport(Record):
    report: str = ""
    #: The ids of the cases that it quotes.
    shown: tuple[str, ...] = ()


class _Answer(NamedTuple):
    """What act modules did on one solved case."""

    is_right: bool = False
    #: "" if they left the case to the model, or asked it.
    did: str = ""


class DraftTrials:
    """The trials of one conversation. A harness answers a case once, however many drafts are compared with it."""

    def __init__(self, context: Context, request: ProposalRequest, lookups: Lookups) -> None:
        self._context, self._request, self._lookups = context, request, lookups
        self._answers: dict[tuple[str, str], _Answer] = {}

    async def report(self, address: Address, change: ProposedChange) -> str:
        """Say what each new or changed module would have done."""
        old, new = change.base.harness, change.harness
        scored = await self._on_solved_cases(address, _acting_part(old), _acting_part(new))
        changed = (module for name in changed_parts(old, new) if (module := new.find(name)) and module.source)
        others = [await self._on_episodes(each) for each in changed if not (scored and each.when == "decision")]
        return "\n".join(filter(None, [scored, *others]))

    async def _on_episodes(self, module: Module) -> str:
        screen, each_end = self._request.screen, _EPISODES_AT_EACH_END
        episodes = [*screen.episodes[:each_end], *screen.episodes[each_end:][-each_end:]]
        said = [(each, await screen.dry_run.remarks(module, [each])) for each in episodes]
        lines = [f"{module.id} acts in {_share(said, won=False)} lost and {_share(said, won=True)} won episodes."]
        remarks = [(each, step, text) for each, texts in said for step, text in enumerate(texts, 1) if text]
        for episode, step, text in remarks[:: max(len(remarks) // _REMARKS_SHOWN, 1)][:_REMARKS_SHOWN]:
            self._request.show([episode])
            seen, remark = clip(episode.steps[step - 1].observation.text, LINE_CHARS), clip(text, 2 * LINE_CHARS)
            lines.append(f"- {self._lookups.heading(episode)}, step {step}, on {legible(seen)}: {legible(remark)}")
        return "\n".join(lines)

    async def _on_solved_cases(self, address: Address, old: Harness, new: Harness) -> str:
        """Say how often the act modules of `new` give the known answer, and what they miss. "" if they give none."""
        if not new.modules or (schema := self._shared_schema()) is None:
            return ""
        # The clock decides how far it gets, so a resume has to read the result from the journal.
        work = partial(self._score, old, new, schema)
        scored = await self._context.journal.once("rehearsal", address, SolvedCasesReport, work)
        self._request.shown.update(scored.shown)
        return scored.report

    def _shared_schema(self) -> JsonObject | None:
        """A solved case holds only its text, so it can be played again only if all else is the same in every case."""
        played = [each for _, each in self._request.episodes if each.pool == "practice" and each.steps]
        schemas, openings = schemas_in(played), [each.steps[0].observation for each in played]
        is_text = all(each.data is None and not each.images for each in openings)
        return schemas[0] if is_text and len({*map(compact, schemas)}) == 1 else None

    async def _score(self, old: Harness, new: Harness, schema: JsonObject) -> SolvedCasesReport:
        # The last cases are the ones that races use least.
        solved = reversed(self._request.examples.cases)
        cases = [each for each in solved if not (each.before or each.model_written)][:MOST_CASES]
        end, played = time.monotonic() + MOST_SECONDS, []
        for case in cases:
            for harness in (old, new):
                if (harness.id, case.case) not in self._answers:
                    self._answers[harness.id, case.case] = await self._answer(harness, case, schema)
            played.append((case, self._answers[old.id, case.case], self._answers[new.id, case.case]))
            if time.monotonic() >= end:
                break
        return _report_of(played, len(cases))

    async def _answer(self, harness: Harness, case: SolvedCase, schema: JsonObject) -> _Answer:
        async with running(harness, self._context.sandbox, case.case) as runner:
            await runner.begin_step(Observation(text=case.text), schema)
            try:
                notes = await runner.run("decision")
                answer = _Answer(runner.state.proposal == case.answer, notes[0].text) if notes else _Answer()
            except ModuleFault as fault:
                answer = _Answer(did=str(fault))
        return _Answer() if runner.services.asks_in_step else answer


def _acting_part(harness: Harness) -> Harness:
    return Harness(modules=tuple(harness.modules_at("decision")), examples=harness.examples)


def _share(said: Sequence[tuple[Episode, Sequence[str]]], *, won: bool) -> str:
    spoke = [any(texts) for episode, texts in said if (episode.value >= 1) == won]
    return f"{sum(spoke)} of {len(spoke)}"


def _report_of(played: Sequence[tuple[SolvedCase, _Answer, _Answer]], cases: int) -> SolvedCasesReport:
    """`played` holds each case that there was time for, with the answers of the base and of the draft."""
    if not (decided := sum(bool(new.did) for _, _, new in played)):
        return SolvedCasesReport()
    before = {case.case for case, old, _ in played if old.is_right}
    after = {case.case for case, _, new in played if new.is_right}
    lines = [
        f"Of {len(played)} solved cases, each left out of the examples in its turn, the act modules decide {decided} "
        f"without the model, and give exactly the known answer in {len(after)}."
    ]
    if before:
        gained, lost = len(after - before), len(before - after)
        lines.append(f"The base gives it in {len(before)}: {gained} are gained and {lost} lost.")
    if len(played) < min(cases, _ENOUGH_CASES):
        lines.append(f"{MOST_SECONDS} s were too few for all {cases} cases. Slowness costs no points within the limit.")
    missed = [(case, new.did) for case, _, new in played if new.did and not new.is_right][:_MISSES_SHOWN]
    for case, did in missed:
        known = clip(compact(case.answer), LINE_CHARS)
        lines.append(f"- On {legible(clip(case.text, LINE_CHARS))}: {clip(did, LINE_CHARS)}; known: {known}")
    return SolvedCasesReport(report="\n".join(lines), shown=tuple(case.case for case, _ in missed))
