"""A file of questions and answers, perhaps with images: one question, one reply."""

import inspect
import io
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from PIL import Image

from trinity.adapters.builtin.code_tests import SOLUTIONS
from trinity.adapters.builtin.free_replies import final_choice, final_code, final_number, final_text, marked, readings
from trinity.adapters.builtin.items import DataSetOptions, Item, Items
from trinity.adapters.builtin.options import read_options
from trinity.adapters.builtin.pictures import png
from trinity.adapters.builtin.sandboxed_scorers import CodeScorer, MathScorer
from trinity.adapters.builtin.scorers import TEXT_SCORERS
from trinity.adapters.loading import load_own, parts_of
from trinity.adapters.scorer_trial import MADE_UP, ReplyKind, ScorerTrial, TriedReply, is_constant
from trinity.core.data import digest, parse_json
from trinity.core.driver import (
    FREE_TEXT,
    MAX_TEXT_CHARS,
    STRATUM,
    Driver,
    Observation,
    Receipt,
    Session,
    data_url,
    image_in,
)
from trinity.core.errors import BadInput
from trinity.core.prompts import render
from trinity.core.schemas import object_of, violation
from trinity.core.text import clip, column_name

_NAMED = (*TEXT_SCORERS, "number", "math", "tests", "judge", "rubric")
#: These read the whole reply.
_WHOLE = ("tests", "judge", "rubric")
_BEST_GRADE = 4
_GRADE = object_of(reason={"type": "string"}, grade={"type": "integer", "enum": [*range(_BEST_GRADE + 1)]})


class DataSet(Driver):
    shares_process = True

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        own = self._own = read_options(DataSetOptions, options)
        if own.rubric and own.scorer != "rubric":
            raise BadInput('options.rubric needs scorer = "rubric"')
        self._own_scorer, self._scorer_source = _own_scorer(own.scorer)
        self._math = MathScorer() if own.scorer == "math" else None
        self._code = CodeScorer() if own.scorer == "tests" else None
        self._file = Items(own)
        self._items, self._free = self._file.items, own.reply == "free"

    def fingerprint(self) -> str:
        """Hash the content, so that saving the file in another format changes nothing."""
        return digest([[item.as_json() for item in self._items], self._scorer_source, "driver 1"])

    def load_benchmark(self, world: dict[str, Any]) -> list[dict[str, Any]]:
        return [item.labels | {"row": number} for number, item in enumerate(self._items, 1)]

    def instance_manifest(self, world: dict[str, Any], count: int, seed: int) -> Sequence[dict[str, Any]]:
        """With strata, every first part of the list holds them in proportion."""
        if not self._own.stratify:
            return super().instance_manifest(world, count, seed)
        cases = super().instance_manifest(world, len(self._items), seed)
        sizes, seen, places = Counter(case[STRATUM] for case in cases), Counter[str](), {}
        for case in cases:
            seen[stratum := case[STRATUM]] += 1
            places[case["row"]] = (seen[stratum] - 0.5) / sizes[stratum]
        return sorted(cases, key=lambda case: places[case["row"]])[:count]

    def initial_state(self, world: dict[str, Any], instance: dict[str, Any]) -> str:
        return self._item(instance).case

    def _contents(self, cases: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        return [
            {"question": item.question, "choices": [*item.choices], "images": [*item.images], "answer": [*item.answers]}
            for item in map(self._item, cases)
        ]

    def full_instance(self, world: dict[str, Any], instance: dict[str, Any]) -> dict[str, Any]:
        item = self._item(instance)
        full = {"question": item.question, "answer": item.answers[0] if len(item.answers) == 1 else [*item.answers]}
        full |= {"choices": [*item.choices]} if item.choices != self._file.shared_choices else {}
        return full | ({"images": [*map(data_url, self._images(instance))]} if item.images else {})

    def reference_answer(self, world: dict[str, Any], instance: dict[str, Any]) -> Any:
        item, scorer = self._item(instance), self._own.scorer
        if not item.choices and scorer in ("regex", "tests", "rubric"):
            return None
        answer = item.answers[0]
        if scorer == "number" and not item.choices:
            if not self._free:
                return parse_json(answer)
            answer = answer.replace(".", self._own.decimal or ".")
        return f"Answer: {answer}" if self._free and (item.choices or scorer != "judge") else answer

    def reset(self, world: dict[str, Any], instance: dict[str, Any] | None = None) -> Session:
        item, own = self._item(instance := instance or {"row": 1}), self._own
        text = f"{own.instructions}\n\n{item.question}".strip()
        schema: dict[str, Any] = {"type": "number" if own.scorer == "number" else "string"}
        schema = {"type": "string", "enum": [*item.choices]} if item.choices else schema
        if self._free:
            letters = ascii_uppercase if self._is_lettered(item) else ""
            ends = bool(item.choices) or own.scorer not in _WHOLE
            text = render(__package__, "free", text=text, choices=item.choices, letters=letters, ends=ends)
        return Session(
            observation=Observation(text=text, images=self._images(instance)),
            action_schema={**FREE_TEXT} if self._free else schema,
            state=item,
        )

    def step(self, session: Session, action: Any) -> Receipt:
        score, why = self._score(session.state, str(action))
        shown = {"tests": "The tests were: ", "rubric": "The reference is: "}.get(self._own.scorer, "The answer is ")
        feedback = f"{why or ''} {shown}{' or '.join(session.state.answers)}.".strip()
        return Receipt(
            observation=Observation(text="Correct." if score >= 1 else "Wrong."),
            done=True,
            success=score >= 1,
            score=score,
            feedback=None if score >= 1 else clip(feedback, MAX_TEXT_CHARS // 2),
        )

    def try_scorer(self, instance: dict[str, Any], other: dict[str, Any]) -> ScorerTrial:
        """Score a row's own answer, that of the row `other`, and wrong ones."""
        item, own, schema = self._item(instance), self._own, self.reset({}, instance).action_schema or {}
        if own.scorer in ("judge", "rubric") and not item.choices:
            return ScorerTrial(obstacle="it needs a model")
        right, others = (self.reference_answer({}, each) for each in (instance, other))
        replies: list[tuple[ReplyKind, Any]] = [("right", right), ("another's", others if others != right else None)]
        if item.choices:
            wrong = next((each for each in item.choices if each not in item.answers), None)
            replies += [("made up", wrong and (f"Answer: {wrong}" if self._free else wrong))]
        elif own.scorer == "number":
            beyond = int(max(map(Fraction, item.answers)) + Fraction(own.tolerance)) + 2
            replies += [("made up", f"Answer: {beyond}" if self._free else beyond)]
        elif self._code:
            replies += [("made up", "x = 1"), ("right", self._solution(instance))]
        else:
            replies += [("made up", MADE_UP), ("empty", "")]
        legal = [(kind, reply) for kind, reply in replies if reply is not None and not violation(reply, schema)]
        return ScorerTrial(
            replies=tuple(TriedReply.of(kind, reply, self._score(item, str(reply))[0] >= 1) for kind, reply in legal),
            obstacle="no wrong reply is possible",
            answer_must_win=is_constant(self._own_scorer) if self._own_scorer else not self._code,
            wrong_must_lose=True,
        )

    def _solution(self, instance: dict[str, Any]) -> str | None:
        """The code that the row gives as its solution, with its indentation."""
        written = self._file.rows[int(instance["row"]) - 1].written
        found = (cell for name, cell in written.items() if column_name(name) in SOLUTIONS and isinstance(cell, str))
        return next(found, None)

    def _item(self, instance: dict[str, Any]) -> Item:
        return self._items[int(instance["row"]) - 1] if "row" in instance else self._file.written(instance)

    def _images(self, instance: dict[str, Any]) -> list[bytes]:
        if "row" not in instance:
            return [_as_shown(image_in(each)) for each in instance.get("images", ())]
        return [*map(_as_shown, self._file.images(self._file.rows[int(instance["row"]) - 1]))]

    def _is_lettered(self, item: Item) -> bool:
        """Labels, and choices that are letters themselves, are listed without letters."""
        has_letters = any(each in [*ascii_uppercase] for each in item.choices)
        return self._own.choices is not True and len(item.choices) <= len(ascii_uppercase) and not has_letters

    def _score(self, item: Item, reply: str) -> tuple[float, str | None]:
        """The score, and the scorer's reason if it has one."""
        own = self._own
        if item.choices:
            chosen = final_choice(reply, item.choices, lettered=self._is_lettered(item)) if self._free else reply
            return float(chosen in item.answers), None
        if own.scorer == "number":
            number, room = (
                final_number(reply, own.decimal) if self._free else Fraction(reply),
                Fraction(str(own.tolerance)),
            )
            return float(
                number is not None and any(abs(number - Fraction(each)) <= room for each in item.answers)
            ), None
        if own.scorer == "judge":
            prompt = render(__package__, "judge", question=item.question, answers=item.answers, reply=reply)
            return float(self.ask(prompt, schema={"type": "boolean"})), None
        if own.scorer == "rubric":
            prompt = render(__package__, "rubric", item=item, rubric=own.rubric, reply=reply, best=_BEST_GRADE)
            verdict = self.ask(prompt, schema=_GRADE)
            return verdict["grade"] / _BEST_GRADE, verdict["reason"]
        if self._code:
            why = self._code.failure(final_code(reply), "\n".join(item.answers), item.starter or item.question)
            return float(why is None), why
        if self._math:
            said = final_text(reply) if self._free else reply
            return float(any(self._math.is_equal(said, answer) for answer in item.answers)), None
        return max(self._compare(said, answer) for said in self._readings(reply) for answer in item.answers), None

    def _readings(self, reply: str) -> list[str]:
        if not self._free:
            return [reply]
        return readings(reply) if self._own.scorer in ("exact", "regex") else [marked(reply) or reply]

    def _compare(self, reply: str, answer: str) -> float:
        if self._own_scorer:
            return float(self._own_scorer(reply, answer))
        return float(TEXT_SCORERS[self._own.scorer](reply, answer, self._own.decimal))


def _own_scorer(name: str) -> tuple[Callable[[str, str], Any] | None, str]:
    """Return the user's scorer and its source, if `name` is not one of ours."""
    if name in _NAMED:
        return None, ""
    if not parts_of(name)[1] or not callable(function := load_own(name, Path())):
        raise BadInput(f'options.scorer must be {", ".join(_NAMED)}, or like "./score.py:score"')
    return function, inspect.getsource(inspect.getmodule(function) or function)


def _as_shown(image: bytes) -> bytes:
    picture = Image.open(io.BytesIO(image))
    return image if picture.format in ("PNG", "JPEG") else png(picture.convert("RGB"))


def create_driver(options: Mapping[str, Any]) -> Driver:
    return DataSet(options)
