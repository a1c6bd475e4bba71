"""The driver for a file of questions and answers. An episode is one question, perhaps with images, and one reply."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from string import ascii_uppercase
from typing import Any

from trinity.adapters.builtin.code_tests import SOLUTIONS, CodeScorer
from trinity.adapters.builtin.items import (
    BUILT_IN_SCORERS,
    WHOLE_REPLY_SCORERS,
    DataSetOptions,
    Item,
    Items,
    open_image,
)
from trinity.adapters.builtin.scorers import (
    TEXT_SCORERS,
    final_choice,
    final_code,
    final_number,
    final_text,
    marked_answer,
    possible_answers,
)
from trinity.adapters.builtin.written import WrittenScorer, source_fingerprint
from trinity.adapters.loading import load_user_function, read_options
from trinity.adapters.scorer_trial import MADE_UP, ReplyKind, ScorerTrial, TriedReply, is_constant, rewordings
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
    png,
)
from trinity.core.errors import BadInput, require_extra
from trinity.core.prompts import render
from trinity.core.schemas import object_of, violation
from trinity.core.text import clip, column_name
from trinity.sandbox.cells import LocalSandbox, SandboxedFunction, SandboxFault

#: How the feedback on a loss introduces the row's answer, where "The answer is" does not fit.
_FEEDBACK_LEADS = {"tests": "The tests were:", "rubric": "The reference is:"}
_BEST_GRADE = 4
_GRADE = object_of(reason={"type": "string"}, grade={"type": "integer", "enum": [*range(_BEST_GRADE + 1)]})
_SANDBOX_SECONDS = 10
#: This runs in the sandbox, since math-verify evaluates the text that it parses.
_MATH_SCORER = r"""
import re
from math_verify import parse, verify

def run(inputs, carry):
    return verify(*map(read, inputs["texts"])), None

def read(text):
    is_a_formula = not re.search(r"\$|\\boxed|\\[(\[]|(?<![\\\w{])[A-Za-z]{2,} ", text)
    return parse(f"${text.rstrip('.')}$" if is_a_formula else text)
"""


class DataSet(Driver):
    shares_process = True

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        implied = {"scorer": "written"} if options.get("scorer_source") else {}
        given = self._options = read_options(DataSetOptions, {**implied, **options})
        if (given.scorer == "written") != bool(given.scorer_source) or (given.scorer_source and given.choices):
            raise BadInput("options.scorer_source holds a written scorer's code; give no `scorer` or `choices` with it")
        if given.rubric and given.scorer != "rubric":
            raise BadInput('options.rubric needs scorer = "rubric"')
        if given.scorer == "math":
            require_extra('scorer = "math"', "math")
        self._user_scorer, self._scorer_source = _load_user_scorer(given.scorer)
        self._written = WrittenScorer(given.scorer_source) if given.scorer_source else None
        self._math = SandboxedFunction(_MATH_SCORER, LocalSandbox(_SANDBOX_SECONDS, preload=["math_verify"]))
        self._code = CodeScorer(_SANDBOX_SECONDS) if given.scorer == "tests" else None
        self._file = Items(given)
        self._items, self._free = self._file.items, given.reply == "free"

    def fingerprint(self) -> str:
        """Hash the content, so that saving the file in another format changes nothing."""
        scorer = source_fingerprint(source) if (source := self._options.scorer_source) else self._scorer_source
        return digest([[item.as_json() for item in self._items], scorer, "driver 1"])

    def load_benchmark(self, world: dict[str, Any]) -> list[dict[str, Any]]:
        return [item.labels | {"row": number} for number, item in enumerate(self._items, 1)]

    def instance_manifest(self, world: dict[str, Any], count: int, seed: int) -> Sequence[dict[str, Any]]:
        """With `stratify`, order the cases so that every prefix of the list holds the strata in proportion."""
        if not self._options.stratify:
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
        """Other wrong choices do not make a question a new case, unless its answer changes with them."""
        items = [*map(self._item, cases)]
        answers = Counter(asked for asked, _ in {((item.question, item.images), item.answers) for item in items})
        return [
            {"question": item.question, "images": [*item.images], "answer": [*item.answers]}
            | ({"choices": sorted(item.choices)} if answers[item.question, item.images] > 1 else {})
            for item in items
        ]

    def full_instance(self, world: dict[str, Any], instance: dict[str, Any]) -> dict[str, Any]:
        item = self._item(instance)
        full = {"question": item.question, "answer": item.answers[0] if len(item.answers) == 1 else [*item.answers]}
        full |= {"choices": [*item.choices]} if item.choices != self._file.shared_choices else {}
        return full | item.scored_by | ({"images": [*map(data_url, self._images(instance))]} if item.images else {})

    def reference_answer(self, world: dict[str, Any], instance: dict[str, Any]) -> Any:
        item, scorer = self._item(instance), self._options.scorer
        if self._written:
            return self._written.reference(item.scored_by)
        if not item.choices and scorer in ("regex", "tests", "rubric"):
            return None
        answer = item.answers[0]
        if scorer == "number" and not item.choices:
            if not self._free:
                return parse_json(answer)
            answer = answer.replace(".", self._options.decimal or ".")
        return f"Answer: {answer}" if self._free and (item.choices or scorer != "judge") else answer

    def reset(self, world: dict[str, Any], instance: dict[str, Any] | None = None) -> Session:
        item, options = self._item(instance := instance or {"row": 1}), self._options
        text = f"{options.instructions}\n\n{item.question}".strip()
        schema: dict[str, Any] = {"type": "number" if options.scorer == "number" else "string"}
        schema = {"type": "string", "enum": [*item.choices]} if item.choices else schema
        if self._free:
            letters = ascii_uppercase if self._is_lettered(item) else ""
            ends = bool(item.choices) or options.scorer not in WHOLE_REPLY_SCORERS
            text = render(__package__, "free", text=text, choices=item.choices, letters=letters, ends=ends)
        return Session(
            observation=Observation(text=text, images=self._images(instance)),
            action_schema={**FREE_TEXT} if self._free else schema,
            state=item,
        )

    def step(self, session: Session, action: Any) -> Receipt:
        score, why = self._score(session.state, str(action))
        lead = _FEEDBACK_LEADS.get(self._options.scorer, "The answer is")
        answers = " or ".join(session.state.answers)
        feedback = f"{why or ''} {answers and f'{lead} {answers}.'}".strip()
        return Receipt(
            observation=Observation(text="Correct." if score >= 1 else "Wrong."),
            done=True,
            success=score >= 1,
            score=score,
            feedback=None if score >= 1 else clip(feedback, MAX_TEXT_CHARS // 2),
        )

    def try_scorer(self, instance: dict[str, Any], other: dict[str, Any]) -> ScorerTrial:
        """Score a row's own answer, that of the row `other`, and wrong ones."""
        item, options, schema = self._item(instance), self._options, self.reset({}, instance).action_schema or {}
        if options.scorer in ("judge", "rubric") and not item.choices:
            return ScorerTrial(obstacle="it needs a model")
        right, others = (self.reference_answer({}, each) for each in (instance, other))
        replies: list[tuple[ReplyKind, Any]] = [("right", right), ("another's", others if others != right else None)]
        if item.choices:
            wrong = next((each for each in item.choices if each not in item.answers), None)
            replies += [("made up", wrong and (f"Answer: {wrong}" if self._free else wrong))]
        elif options.scorer == "number":
            beyond = int(max(map(Fraction, item.answers)) + Fraction(options.tolerance)) + 2
            replies += [("made up", f"Answer: {beyond}" if self._free else beyond)]
        elif self._code:
            replies += [("made up", "x = 1"), ("right", self._solution(instance))]
        else:
            replies += [("made up", MADE_UP), ("empty", "")]
        if right is not None and not item.choices and (self._written or self._user_scorer):
            replies += [("reworded", each) for each in rewordings(right)]
        legal = [(kind, reply) for kind, reply in replies if reply is not None and not violation(reply, schema)]
        return ScorerTrial(
            replies=tuple(TriedReply.of(kind, reply, self._score(item, str(reply))[0] >= 1) for kind, reply in legal),
            obstacle="no wrong reply is possible",
            answer_must_win=is_constant(self._user_scorer) if self._user_scorer else not self._code,
            wrong_must_lose=True,
        )

    def _solution(self, instance: dict[str, Any]) -> str | None:
        """The code that the row gives as its solution, with its indentation."""
        written = self._file.rows[int(instance["row"]) - 1].written
        found = (cell for name, cell in written.items() if column_name(name) in SOLUTIONS and isinstance(cell, str))
        return next(found, None)

    def _item(self, instance: dict[str, Any]) -> Item:
        return self._items[int(instance["row"]) - 1] if "row" in instance else self._file.from_case(instance)

    def _images(self, instance: dict[str, Any]) -> list[bytes]:
        if "row" not in instance:
            return [_png_or_jpeg(image_in(each)) for each in instance.get("images", ())]
        return [*map(_png_or_jpeg, self._file.images(self._file.rows[int(instance["row"]) - 1]))]

    def _is_lettered(self, item: Item) -> bool:
        """Whether the choices are listed as A, B, C. Labels are not, and nor are choices that are letters."""
        has_letters = any(each in [*ascii_uppercase] for each in item.choices)
        return self._options.choices is not True and len(item.choices) <= len(ascii_uppercase) and not has_letters

    def _score(self, item: Item, reply: str) -> tuple[float, str | None]:
        """The score, and the scorer's reason if it has one."""
        options = self._options
        if item.choices:
            chosen = final_choice(reply, item.choices, lettered=self._is_lettered(item)) if self._free else reply
            return float(chosen in item.answers), None
        if self._written:
            return self._written.score(item.scored_by, reply)
        if options.scorer == "number":
            number = final_number(reply, options.decimal) if self._free else Fraction(reply)
            errors = [] if number is None else [abs(number - Fraction(answer)) for answer in item.answers]
            return float(any(error <= Fraction(str(options.tolerance)) for error in errors)), None
        if options.scorer == "judge":
            prompt = render(__package__, "judge", question=item.question, answers=item.answers, reply=reply)
            return float(self.ask(prompt, schema={"type": "boolean"})), None
        if options.scorer == "rubric":
            prompt = render(__package__, "rubric", item=item, rubric=options.rubric, reply=reply, best=_BEST_GRADE)
            verdict = self.ask(prompt, schema=_GRADE)
            return verdict["grade"] / _BEST_GRADE, verdict["reason"]
        if self._code:
            why = self._code.failure(final_code(reply), "\n".join(item.answers), item.starter or item.question)
            return float(why is None), why
        return max(self._compare(said, answer) for said in self._answers_in(reply) for answer in item.answers), None

    def _answers_in(self, reply: str) -> list[str]:
        """The parts of a reply to compare with the accepted answers."""
        if not self._free:
            return [reply]
        if self._options.scorer in ("exact", "regex"):
            return possible_answers(reply)
        return [final_text(reply) if self._options.scorer == "math" else marked_answer(reply) or reply]

    def _compare(self, reply: str, answer: str) -> float:
        if self._user_scorer:
            return float(self._user_scorer(reply, answer))
        if self._options.scorer != "math":
            return float(TEXT_SCORERS[self._options.scorer](reply, answer, self._options.decimal))
        try:
            return float(self._math({"texts": [answer, reply]}) is True)
        except SandboxFault:
            return 0.0


def _load_user_scorer(name: str) -> tuple[Callable[[str, str], Any] | None, str]:
    """Return the user's scorer and the source of its file, or None and "" for a built-in scorer."""
    if name in BUILT_IN_SCORERS:
        return None, ""
    hint = f'options.scorer must be {", ".join(BUILT_IN_SCORERS)}, or like "./score.py:score"'
    function = load_user_function(name, hint)
    return function, inspect.getsource(inspect.getmodule(function) or function)


def _png_or_jpeg(image: bytes) -> bytes:
    picture = open_image(image)
    return image if picture.format in ("PNG", "JPEG") else png(picture.convert("RGB"))
