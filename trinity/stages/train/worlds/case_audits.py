"""The audits of generated cases. Each case is kept or refused by itself, and the rest are then judged as a set."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from pydantic import Field, JsonValue

from trinity.adapters.playable import Case
from trinity.core.concurrency import together
from trinity.core.data import JsonObject, Record, canonical
from trinity.core.errors import TechnicalFailure
from trinity.core.model import Address
from trinity.core.text import clip
from trinity.ledger.records.training import AuditedCase, CaseAudit
from trinity.stages.train.worlds.creator import WorldRequest
from trinity.stages.train.worlds.real_cases import Likeness, RealCases, near_copies, repeats
from trinity.stages.train.worlds.solving import BlindSolver, advance

LEAST_CASES, LEAST_ASPECTS = 8, 3


class WrittenCase(Record):
    #: What the case is meant to try, in the Creator's words. Many cases share one.
    aspect: str = Field(min_length=1, max_length=100)
    case: JsonObject
    #: The actions that the Creator says will win, if it gave any.
    solution: tuple[JsonValue, ...] = ()


#: The Creator is never told which cases these refused, or it could work out what the sealed ones say.
UNTOLD: tuple[CaseAudit, ...] = ("no near copy", "no repeat")


@dataclass(frozen=True)
class CaseAuditor:
    request: WorldRequest
    address: Address
    real: RealCases

    async def audit(
        self, written: Sequence[WrittenCase], earlier: Sequence[AuditedCase], solver: BlindSolver
    ) -> list[AuditedCase]:
        """Audit new cases, given the `earlier` ones that were kept. The audits that cost nothing come first."""
        new, practice = [Likeness.of(each.case) for each in written], [*map(Likeness.of, self.real.samples)]
        copied = near_copies(new, await self.real.held_out(), practice)
        repeated = repeats(new, [*practice, *(Likeness.of(each.instance) for each in earlier)])
        known = {case.id for case in [*self.real.pools.practice, *(each.case for each in earlier)]}
        audited: dict[int, AuditedCase] = {}
        cases: dict[int, Case] = {}
        for place, each in enumerate(written):
            found = await self._identified(each, is_copy=copied[place])
            if not isinstance(found, Case):
                audited[place] = found
            elif repeated[place] or found.id in known:
                audited[place] = self._refused(each, "no repeat", "it is nearly the same as an earlier case")
            else:
                cases[place] = found
                known.add(found.id)
        tried = await together(self._unwinnable(written[place], case) for place, case in cases.items())
        audited |= {place: refusal for place, refusal in zip(cases, tried, strict=True) if refusal}
        # In the Creator's order, neighbouring cases would give each other's answers away.
        left = sorted(cases.keys() - audited.keys(), key=lambda place: cases[place].id)
        for place, play in zip(left, await solver.solve([cases[place] for place in left]), strict=True):
            audited[place] = (
                AuditedCase(aspect=written[place].aspect, instance=play.case.instance, example=play.as_example())
                if play.won
                else self._refused(written[place], "answer confirmed", f"a reviewer did not win it: {play.problem}")
            )
        return [audited[place] for place in range(len(written))]

    async def _identified(self, written: WrittenCase, *, is_copy: bool) -> Case | AuditedCase:
        """Return the case with its id, or its refusal. A near copy is never played, and no reviewer sees it."""
        if misfit := self.real.misfit(written.case):
            return self._refused(written, "same form", misfit)
        if not is_copy:
            try:
                case = await self.request.driver.case(self.request.task.options, written.case | self.real.bookkeeping)
            except TechnicalFailure as failure:
                return self._refused(written, "runs", str(failure))
            if case.id not in self.request.sealed:
                return case
        return self._refused(written, "no near copy", "it is too close to a case that is held out")

    async def _unwinnable(self, written: WrittenCase, case: Case) -> AuditedCase | None:
        """Play the Creator's solution, or else the driver's answer. With neither, the reviewer's win is the proof."""
        task, play = self.request.task, partial(advance, self.request, self.address.at(route="solution"), case)
        if (opened := await play(())).problem:
            return self._refused(written, "runs", opened.problem)
        try:
            answer = await self.request.driver.reference_answer(case.instance)
        except TechnicalFailure as failure:
            return self._refused(written, "runs", str(failure))
        if task.has_own_agent or (answer is None and not written.solution):
            return None
        result = await play(written.solution or [answer])
        # A driver's answer may be only the last of several actions, which then proves nothing.
        if result.won or (not written.solution and task.action_budget > 1 and len(result.observations) > 1):
            return None
        return self._refused(written, "can be won", result.problem or "its solution does not end the episode")

    def _refused(self, written: WrittenCase, audit: CaseAudit, problem: str) -> AuditedCase:
        instance = written.case | self.real.bookkeeping
        return AuditedCase(aspect=written.aspect, instance=instance, refused_by=audit, problem=clip(problem, 500))


def coverage_problem(cases: Sequence[AuditedCase]) -> str | None:
    """Say why the cases do not cover what the Creator set out to try.

    A near copy counts as sound here, or the answer would tell the Creator something about the sealed cases.
    """
    sound = [each for each in cases if each.refused_by in (None, "no near copy")]
    aspects = Counter(each.aspect for each in sound)
    missing = sorted({each.aspect for each in cases} - {*aspects})
    if len(sound) < LEAST_CASES:
        return f"fewer than {LEAST_CASES} cases are sound, and differ from each other and from the practice cases"
    if len(missing) > len(aspects) / 2:
        return f"no sound case is left for {clip(', '.join(missing), 400)}"
    if len(aspects) < LEAST_ASPECTS or max(aspects.values()) > len(sound) / 2:
        return f"there must be {LEAST_ASPECTS} aspects or more, and none may hold over half of the sound cases"
    solutions = {canonical([*each.example.before, each.example.answer]) for each in cases if each.example}
    return "all cases are won by the same actions" if len(solutions) == 1 else None
