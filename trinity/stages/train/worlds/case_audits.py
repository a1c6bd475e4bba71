"""The audits of generated cases. Each case is kept or refused by itself, and the rest are then judged as a set."""

import contextlib
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image
from pydantic import Field, JsonValue

from trinity.adapters.environment import Environment
from trinity.adapters.playable import Case
from trinity.core.concurrency import together
from trinity.core.data import JsonObject, Record, canonical, leaves
from trinity.core.driver import STRATUM, image_in, is_data_url
from trinity.core.errors import TechnicalFailure
from trinity.core.model import Address
from trinity.core.text import clip, column_name
from trinity.harness.examples import SolvedCase, TfIdfIndex
from trinity.ledger.records.discovery import Pools
from trinity.ledger.records.training import AuditedCase, CaseAudit
from trinity.stages.train.worlds.creator import WorldRequest
from trinity.stages.train.worlds.solving import BlindSolver, advance

LEAST_CASES, LEAST_ASPECTS = 8, 3
_MOST_PRACTICE, _MOST_UNASSIGNED = 200, 5000
_KINDS = {bool: "true or false", int: "a number", float: "a number", str: "a text", list: "a list", dict: "an object"}
#: Cosine similarities. The limit is higher for practice cases than for sealed ones, since variations are wanted.
_COPIED, _REPEATED, _SAME_PICTURE = 0.8, 0.95, 0.97
_TEXT_CHARS, _LEAST_WORDS, _THUMBNAIL = 4000, 4, (32, 32)


@dataclass(frozen=True, eq=False)
class Likeness:
    """The parts of a case that are compared, to tell whether another is a near copy of it."""

    whole: str
    #: Its values that are long enough to identify it alone, such as its question.
    sentences: tuple[str, ...]
    #: Its first image, as a vector of length 1.
    picture: np.ndarray | None

    @classmethod
    def of(cls, case: JsonObject) -> "Likeness":
        values = [str(each) for each in leaves(case) if each is not None]
        texts = [clip(each, _TEXT_CHARS) for each in values if not is_data_url(each)]
        return cls(
            whole=clip(" ".join(texts), _TEXT_CHARS),
            sentences=tuple(dict.fromkeys(each for each in texts if len(each.split()) >= _LEAST_WORDS)),
            picture=next(map(_thumbnail, filter(is_data_url, values)), None),
        )


@dataclass(frozen=True)
class RealCases:
    """A task's real cases. Their form is learnt from practice cases alone, since the Creator reads it."""

    environment: Environment
    pools: Pools
    #: The practice cases that have a reference answer.
    solved: Sequence[SolvedCase]
    #: Practice cases in the form in which the Creator writes new ones.
    samples: Sequence[JsonObject]
    #: The keys by which the run splits its cases, which the Creator neither sees nor writes.
    bookkeeping: JsonObject

    @classmethod
    async def of(cls, environment: Environment, pools: Pools, solved: Sequence[SolvedCase]) -> "RealCases":
        whole = [await environment.full_instance(case.instance) for case in pools.practice[:_MOST_PRACTICE]]
        split = environment.task.split
        hidden = {column_name(STRATUM), *([column_name(split)] if isinstance(split, str) else [])}
        bookkeeping = {key: value for key, value in whole[0].items() if column_name(key) in hidden}
        return cls(environment, pools, solved, [_without(each, bookkeeping) for each in whole], bookkeeping)

    @property
    def is_writable(self) -> bool:
        """Whether the instances hold their cases. One that is only a seed, a row or an id leaves nothing to write."""
        values = [[*leaves(each)] for each in self.samples]
        return any(len(own) > 2 or any(" " in str(each) or is_data_url(each) for each in own) for own in values)

    def misfit(self, case: JsonObject) -> str | None:
        """Say how a case's keys or their types differ from those of every practice case."""
        for key in self.samples[0]:
            if key not in case and all(key in each for each in self.samples):
                return f"it has no {key!r}"
        for key, value in case.items():
            if not (kinds := {_kind(each[key]) for each in self.samples if key in each}):
                return f"no real case has the key {key!r}"
            if kinds != {"null"} and _kind(value) not in kinds:
                return f"its {key!r} is {_kind(value)}, and must be {' or '.join(sorted(kinds))}"
        return None

    async def held_out(self) -> list[Likeness]:
        """Return the gate and test cases, and those in no pool, which a larger test would draw."""
        environment, pools = self.environment, self.pools
        listed = await environment.manifest(environment.task.options, _MOST_UNASSIGNED, 0)
        instances = {canonical(each): each for each in [*listed, *(case.instance for case in pools.gate + pools.test)]}
        practised = {canonical(case.instance) for case in pools.practice}
        return [
            Likeness.of(_without(await environment.full_instance(instance), self.bookkeeping))
            for key, instance in instances.items()
            if key not in practised
        ]


def _without(case: JsonObject, keys: JsonObject) -> JsonObject:
    return {key: value for key, value in case.items() if key not in keys}


def _kind(value: JsonValue) -> str:
    return _KINDS.get(type(value), "null")


def near_copies(new: Sequence[Likeness], sealed: Sequence[Likeness], practice: Sequence[Likeness]) -> list[bool]:
    """For each new case, whether it is close to a sealed one: as a whole, or in a sentence that only that one has."""
    spread = Counter(sentence for each in [*sealed, *practice] for sentence in each.sentences)
    guarded = [
        text
        for each in sealed
        if each.picture is None
        for text in [each.whole, *(sentence for sentence in each.sentences if spread[sentence] == 1)]
    ]
    # The new texts are indexed too, or else the words that only they have would not count against a match.
    index = TfIdfIndex([*guarded, *(text for each in new for text in [each.whole, *each.sentences])])

    def is_copy(case: Likeness) -> bool:
        if case.picture is not None:
            return any(_same_picture(case, other) for other in sealed)
        texts = [case.whole, *case.sentences]
        return any(index.similarities(text)[: len(guarded)].max(initial=0) >= _COPIED for text in texts)

    return [*map(is_copy, new)]


def repeats(new: Sequence[Likeness], known: Sequence[Likeness]) -> list[bool]:
    """For each new case, whether it is nearly the same as a known one, or as a new one before it."""
    cases = [*known, *new]
    index = TfIdfIndex([each.whole for each in cases])
    return [
        any(
            case.picture is None or _same_picture(case, cases[other])
            for other in np.flatnonzero(index.similarities(case.whole)[:place] >= _REPEATED)
        )
        for place, case in enumerate(new, len(known))
    ]


def _same_picture(one: Likeness, other: Likeness) -> bool:
    if one.picture is None or other.picture is None:
        return False
    return round(float(one.picture @ other.picture), 4) >= _SAME_PICTURE


def _thumbnail(url: str) -> np.ndarray | None:
    with contextlib.suppress(OSError, ValueError, Image.DecompressionBombError):
        small = Image.open(io.BytesIO(image_in(url))).convert("RGB").resize(_THUMBNAIL, Image.Resampling.BOX)
        pixels = np.asarray(small, dtype=float)
        # The background's colour counts for little, but still tells two plain pictures apart.
        vector = np.concatenate([(pixels - (mean := pixels.mean(axis=(0, 1)))).ravel(), mean - 127.4])
        return np.asarray(vector / np.linalg.norm(vector))
    return None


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
