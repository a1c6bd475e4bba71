"""Turning a data set's rows into items: a question, its accepted answers, its choices and its images."""

import contextlib
import io
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import ascii_uppercase
from typing import Any, Literal

from pydantic import Field, StrictBool, field_validator

from trinity.adapters.builtin.code_tests import complete_tests, runs_in, starter_of, unnamed_call
from trinity.adapters.builtin.scorers import TEXT_SCORERS, bare, folded, read_number
from trinity.adapters.builtin.tables import Row, json_value, read_rows, require_no_summary
from trinity.core.data import JsonObject, Record, digest, legible, parse_json, sha256
from trinity.core.driver import STRATUM, image_in, is_data_url
from trinity.core.errors import BadInput
from trinity.core.text import clip, column_name

#: These scorers read the whole reply and the whole answer, and extract no short answer from either.
WHOLE_REPLY_SCORERS = ("tests", "judge", "rubric", "written")
BUILT_IN_SCORERS = (*TEXT_SCORERS, "number", "math", *WHOLE_REPLY_SCORERS)
_MAX_LABEL_CHARS, _MAX_LABELS = 100, 1000
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_CHOICE_COLUMN = re.compile(r"(?:choice|option|ending)s?[ _]?(?:\d|[a-j])|[a-d]")
_WORKED_SOLUTION = re.compile(r"(?s).*\n#### *(\S[^\n]*)")


class DataSetOptions(Record):
    """A data file in which each row is a question. A field is a column, or a path such as `answers.text`."""

    path: str
    """The file."""
    records: str | None = None
    """Which list or sheet of the file holds the rows."""
    columns: tuple[str, ...] | None = Field(default=None, min_length=1)
    """The columns' names, if it has no header."""
    scorer: str = "exact"
    """A built-in scorer, or your own, such as `"./score.py:score"`."""
    scorer_source: str | None = None
    """In place of `scorer`: model-written Python that defines `score(reply, answer, row)`, and runs in the sandbox."""
    question: str = "question"
    """A field, or a template such as `"Into {language}: {phrase}"`."""
    answer: str = "answer"
    """A field. A list there holds several accepted answers."""
    answer_pattern: str | None = None
    """A regular expression whose last match is the answer."""
    answer_list: StrictBool | None = None
    """True if a cell's text lists accepted answers. False if a list is itself the answer."""
    answer_as: Literal["text", "letter", "index", "number"] | None = None
    """How the answer names its choice. An index counts from 0, and a number from 1."""
    images: str | None = None
    """A field of paths, data URLs or bytes."""
    choices: str | tuple[str, ...] | Literal[True] | None = None
    """A field that lists them, a list of fields, or true to offer every answer in the file."""
    stratify: str | None = None
    """A field whose values each pool gets in proportion."""
    instructions: str = ""
    """Shown before each question."""
    rubric: str | None = None
    """For the scorer `rubric`: what a good reply does."""
    reply: Literal["json", "free"] = "json"
    """A free reply may reason before its answer, which suits a capable model."""
    tolerance: float = Field(default=0, ge=0)
    """For the scorer `number`: the largest error that wins."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, which is needed for answers such as `1,200`."""

    @field_validator("answer_pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            return pattern and re.compile(pattern).pattern
        except re.error as error:
            raise ValueError(f"is not a regular expression ({error})") from None

    @property
    def question_fields(self) -> list[str]:
        """The fields that the question is made of."""
        return [*filter(None, _PLACEHOLDER.findall(self.question))] or [self.question]

    @property
    def choice_fields(self) -> list[str]:
        """The fields that hold choices."""
        if isinstance(self.choices, str):
            return [self.choices]
        return [*self.choices] if isinstance(self.choices, tuple) else []


class Item(Record):
    question: str
    #: Any of these is right.
    answers: tuple[str, ...]
    choices: tuple[str, ...]
    #: The hashes of its images.
    images: tuple[str, ...]
    #: The row's other short cells, for `split` and for logs.
    labels: dict[str, str]
    #: For tests: the code that a reply continues, unless that is the question itself.
    starter: str = Field(default="", exclude_if=lambda code: not code)
    #: For a written scorer: the `answer` as the file has it, and the row's `fields`.
    scored_by: JsonObject = Field(default_factory=dict, exclude_if=lambda parts: not parts)

    @property
    def case(self) -> str:
        """What makes two items the same case. Stored case ids are made from it."""
        return digest([self.question, self.choices, self.images])


class Items:
    """A file's items. A row that could be misread raises BadInput, which names the option to set."""

    def __init__(self, options: DataSetOptions) -> None:
        self._options = options
        named = [*options.question_fields, options.answer, *filter(None, [options.images]), *options.choice_fields]
        self._used = [column_name(name) for name in named]
        in_a_header = [name for name in self._used if "." not in name] or self._used
        self.rows = read_rows(Path(options.path), in_a_header, records=options.records, columns=options.columns)
        self._require_choices_named()
        #: With `choices = true`, every answer in the file.
        self._classes = self._all_answers() if options.choices is True else ()
        self._answer_as = options.answer_as or ("letter" if options.choice_fields and self._has_letters() else "text")
        self.items = [*map(self._item, self.rows)]
        if options.scorer != "tests":  # Two sets of tests for one task do not contradict each other.
            self._require_one_answer_each()
        #: The choices that all items have, or none if they differ.
        self.shared_choices = self.items[0].choices if len({item.choices for item in self.items}) == 1 else ()

    def from_case(self, case: Mapping[str, Any]) -> Item:
        """The item of a generated case. Its images must be data URLs, so that it cannot name a file."""
        answers = [*map(_text, case["answer"] if isinstance(case["answer"], list) else [case["answer"]])]
        choices = tuple(map(_text, case.get("choices", self.shared_choices)))
        if self._options.scorer == "number" and not choices:
            answers = [f"{read_number(each, '.').normalize():f}" for each in answers]
        if self._options.scorer == "tests" and not choices and not runs_in(answers[0]):
            answers = [*complete_tests(answers, _text(case["question"]), {})]
        images = tuple(sha256(image_in(each)) for each in case.get("images", ()))
        item = Item(question=_text(case["question"]), answers=tuple(answers), choices=choices, images=images, labels={})
        return _scored_by(item, case["answer"], case["fields"]) if self._options.scorer_source else item

    def images(self, row: Row) -> list[bytes]:
        """The bytes of the row's images, which it may hold as paths, data URLs or Parquet's bytes."""
        found = []
        for cell in _as_list(_find(row, self._options.images) or []) if self._options.images else ():
            image = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell
            try:
                if not isinstance(image, bytes):
                    file = Path(self._options.path).parent / str(image).replace("\\", "/")
                    image = image_in(str(image)) if is_data_url(image) else file.read_bytes()
                open_image(image)
            except (OSError, ValueError):
                name = clip(cell, 80) if isinstance(cell, str) else "in it"
                raise BadInput(
                    f"{row.place}: the image {name} cannot be read. Paths start from the data set's folder."
                ) from None
            found.append(image)
        return found

    def _item(self, row: Row) -> Item:
        question = self._question(row)
        require_no_summary(row, question)
        offered, starter = self._classes or self._choices(row), ""
        if self._options.scorer == "tests" and not offered:
            question, answers, starter = self._coding_task(row, question)
        else:
            answers = () if self._options.scorer_source else self._answers(row, offered)
        others = {name: _text(cell) for name, cell in row.cells.items() if isinstance(cell, str | int | float)}
        short = {name: text for name, text in others.items() if len(text) <= _MAX_LABEL_CHARS}
        labels = {name: text for name, text in short.items() if name not in self._used}
        if self._options.stratify:
            labels[STRATUM] = digest(_text(_field(row, self._options.stratify)))[:8]
        images = tuple(map(sha256, self.images(row)))
        choices = offered if self._classes else tuple(dict.fromkeys(offered))
        item = Item(question=question, answers=answers, choices=choices, images=images, labels=labels, starter=starter)
        if not self._options.scorer_source:
            return item
        shown = column_name(self._options.images or "")
        fields = {name: cell for name, cell in row.written.items() if column_name(name) != shown}
        return _scored_by(item, *parse_json(_as_json(row, [_find(row, self._options.answer), fields])))

    def _answers(self, row: Row, offered: Sequence[str]) -> tuple[str, ...]:
        answers = []
        for each in self._answer_cells(row):
            try:
                answers.append(self._answer(each, offered))
            except (ValueError, re.error) as error:
                raise _bad_answer(row, each, error) from None
        return tuple(answers)

    def _coding_task(self, row: Row, question: str) -> tuple[str, tuple[str, ...], str]:
        """The question, its tests, and the starter code from another column."""
        cell = _field(row, self._options.answer)
        try:
            if runs := runs_in(cell):
                return question, (legible(runs),), ""
            tests = complete_tests(self._answers(row, ()), question, row.cells)
        except ValueError as error:
            raise _bad_answer(row, cell, error) from None
        starter, task = starter_of(question, row.cells), f"{self._options.instructions} {question}"
        if not starter and (call := unnamed_call("\n".join(tests), task, row.cells)):
            question += f"\n\nThe tests call your code like this: {call}"
        return question, tests, "" if starter == question else starter

    def _question(self, row: Row) -> str:
        def filled(found: re.Match[str]) -> str:
            if found[1] is None:
                return found[0][0]
            is_blank = _find(row, found[1]) is None and column_name(found[1]) in map(column_name, row.written)
            return "" if is_blank else _field_as_text(row, found[1])

        if self._options.question_fields == [self._options.question]:
            return _field_as_text(row, self._options.question)
        return _PLACEHOLDER.sub(filled, self._options.question).strip()

    def _choices(self, row: Row) -> tuple[str, ...]:
        names = self._options.choice_fields
        if isinstance(self._options.choices, str):
            cells = _as_list(_field(row, names[0]))
        else:
            cells = [_find(row, name) for name in names]
            while len(cells) > 2 and cells[-1] is None:  # Some rows have fewer.
                cells.pop()
            cells = [_field(row, name) for name in names[: len(cells)]]
        for cell in cells:
            _require_flat(row, cell, "choices", names[0])
        return tuple(map(_text, cells))

    def _answer_cells(self, row: Row) -> list[Any]:
        """The row's accepted answers as the file has them, with a list split into its items."""
        cell, listed = _field(row, self._options.answer), self._options.answer_list
        if listed is not False and isinstance(cell, dict) and cell.get("text"):  # As in SQuAD.
            cell = cell["text"]
        if listed is None and isinstance(cell, str) and cell.startswith("[") and _is_list_of_texts(cell):
            raise BadInput(
                f"{row.place}: the answer {clip(cell, 60)!r} can be read in two ways. Set options.answer_list = true "
                "if any of these is right, or false if the list itself is the answer."
            )
        cells = _as_list(cell) if listed or (listed is None and isinstance(cell, list)) else [cell]
        for each in cells:
            _require_flat(row, each if listed is not False else "", "answer", self._options.answer)
        return [_as_json(row, each) if isinstance(each, list | dict) else each for each in cells]

    def _answer(self, cell: object, choices: Sequence[str]) -> str:
        if self._options.answer_pattern:
            if not (found := [*re.finditer(self._options.answer_pattern, _text(cell))]):
                raise ValueError("does not match options.answer_pattern")
            cell = found[-1][found[-1].lastindex or 0].strip()
        elif self._options.scorer not in WHOLE_REPLY_SCORERS and (worked := _WORKED_SOLUTION.fullmatch(_text(cell))):
            cell = worked[1]
        if choices:
            return self._chosen(_text(cell), choices)
        if self._options.scorer == "number":
            return f"{read_number(cell, self._options.decimal).normalize():f}"
        if self._options.scorer == "regex":
            re.compile(_text(cell))
        return _text(cell)

    def _chosen(self, text: str, choices: Sequence[str]) -> str:
        """The choice that an answer names, by its text, letter or position. Raises ValueError."""
        if self._answer_as == "text":
            if text not in choices and not (same := [each for each in choices if folded(each) == folded(text)]):
                raise ValueError(
                    'is not one of its choices; write it out in full, or set options.answer_as = "letter", "index" '
                    '(from 0) or "number" (from 1)'
                )
            return text if text in choices else same[0]
        first = {"index": 0, "number": 1}.get(self._answer_as)
        names = ascii_uppercase if first is None else map(str, range(first, first + len(choices)))
        if (choice := dict(zip(names, choices, strict=False)).get(bare(text).upper())) is None:
            raise ValueError(f"is not the {self._answer_as} of one of its {len(choices)} choices")
        return choice

    def _has_letters(self) -> bool:
        """Whether every answer is a letter, and some are not a choice themselves."""
        answers = [(row, _text(each)) for row in self.rows for each in self._answer_cells(row)]
        return all(re.fullmatch("[A-Za-z]", bare(text)) for _, text in answers) and not all(
            folded(text) in map(folded, self._choices(row)) for row, text in answers
        )

    def _all_answers(self) -> tuple[str, ...]:
        labels = sorted({self._answer(each, ()) for row in self.rows for each in self._answer_cells(row)})
        if not 1 < len(labels) <= _MAX_LABELS:
            raise BadInput(f"options.choices = true needs 2 to {_MAX_LABELS:,} labels, not {len(labels):,}.")
        return tuple(labels)

    def _require_choices_named(self) -> None:
        """Raise BadInput if the answers are letters or indexes into columns that the actor would never see."""
        spare = [name for name in self.rows[0].cells if name not in self._used]
        columns = [name for name in spare if _CHOICE_COLUMN.fullmatch(name)]
        one = [name for name in spare if name in ("choices", "options")]
        answers = (_text(_find(row, self._options.answer)) for row in self.rows)
        answers_are_positions = all(re.fullmatch(r"\(?\w\)?", answer) for answer in answers)
        if self._options.choices is None and answers_are_positions and (len(columns) > 2 or one):
            named = legible(one[0] if one else columns)
            raise BadInput(
                f"{self.rows[0].place}: seems to hold choices, which the actor would not see. Set options.choices = "
                f'{named}, and options.answer_as = "letter", "index" (from 0), "number" (from 1) or "text". If they '
                "are not choices, set options.choices = []."
            )

    def _require_one_answer_each(self) -> None:
        first: dict[str, tuple[Row, Item]] = {}
        for row, item in zip(self.rows, self.items, strict=True):
            earlier, same = first.setdefault(item.case, (row, item))
            if {*map(folded, same.answers)} != {*map(folded, item.answers)}:
                apart = [
                    name for name, text in item.labels.items() if same.labels.get(name) != text and name != STRATUM
                ]
                question = self._options.question
                asked = question if _PLACEHOLDER.search(question) else f"{{{question}}}"
                fix = "Remove one."
                if apart:
                    fix += f' Or, if {apart[0]} belongs to it, set options.question = "{{{apart[0]}}}: {asked}".'
                raise BadInput(f"{row.place}: asks the same as {earlier.place}, with another answer. {fix}")


def _scored_by(item: Item, answer: Any, fields: JsonObject) -> Item:
    """The item with what a written scorer reads. Its answer may have any form, and even be missing."""
    text = legible(answer) if isinstance(answer, list | dict) else _text(answer)
    answers = () if answer is None else (text,)
    return item.model_copy(update={"answers": answers, "scored_by": {"answer": answer, "fields": fields}})


def open_image(data: bytes) -> Any:
    """Raises OSError or ValueError if Pillow cannot read it."""
    from PIL import Image  # It is slow to import, and most data sets have no images.

    try:
        return Image.open(io.BytesIO(data))
    except Image.DecompressionBombError as error:
        raise ValueError(str(error)) from None


def _find(row: Row, name: str) -> Any:
    """A row's field, or None. Dots lead into objects, to a place in a list, or into each of a list's objects."""
    if column_name(name) in row.cells:
        cell = row.cells[column_name(name)]
        return None if isinstance(cell, float) and math.isnan(cell) else cell
    first, *steps = name.split(".")
    value = row.cells.get(column_name(first))
    for step in steps:
        with contextlib.suppress(ValueError):
            value = parse_json(value) if isinstance(value, str) else value
        if isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", step):
            value = value[int(step)] if -len(value) <= int(step) < len(value) else None
        elif isinstance(value, list):
            value = [each[step] for each in value if isinstance(each, dict) and step in each]
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value


def _field(row: Row, name: str) -> Any:
    """Like `_find`, but raises BadInput if the field is missing or empty."""
    if (value := _find(row, name)) in (None, "", []):
        require_no_summary(row)
        raise BadInput(f"{row.place}: has no {column_name(name)}; it has {', '.join(row.cells) or 'nothing'}.")
    return value


def _bad_answer(row: Row, cell: object, error: Exception) -> BadInput:
    return BadInput(f"{row.place}: the answer {clip(_text(cell), 60)!r} {error}.")


def _as_json(row: Row, cell: object) -> str:
    try:
        return legible(json_value(cell))
    except ValueError:
        raise BadInput(f"{row.place}: its question or answer holds bytes. Name a field that is text.") from None


def _require_flat(row: Row, cell: object, option: str, name: str) -> None:
    if isinstance(cell, dict):
        key = "text" if "text" in cell else next(iter(cell), "KEY")
        raise BadInput(f'{row.place}: {name} holds an object. Name a field, as in options.{option} = "{name}.{key}".')


def _field_as_text(row: Row, name: str) -> str:
    """A field as the actor is to read it. Chat messages become their text, and other structures JSON."""
    cell = _field(row, name)
    if not isinstance(cell, list) or not all(
        isinstance(each, dict) and each.keys() >= {"role", "content"} for each in cell
    ):
        return _as_json(row, cell) if isinstance(cell, list | dict) else _text(cell)
    if cell[-1]["role"] == "assistant":
        raise BadInput(f'{row.place}: {name} ends with the reply. Name the question alone, as in "{name}.-2.content".')
    turns, is_a_dialogue = [], any(each["role"] == "assistant" for each in cell)
    for message in cell:
        parts = message["content"] if isinstance(message["content"], list) else [{"text": message["content"]}]
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            raise BadInput(f"{row.place}: {name} holds a message that is not text. Name images in options.images.")
        turns.append(f"{message['role']}: " * is_a_dialogue + "\n".join(part["text"] for part in parts))
    return _text("\n\n".join(turns))


def _is_list_of_texts(cell: str) -> bool:
    try:
        return bool(items := parse_json(cell)) and all(isinstance(each, str) for each in items)
    except ValueError:
        return False


def _as_list(cell: Any) -> list[Any]:
    """Read a cell as a list. Text may hold a JSON list, or items separated by `|`."""
    if isinstance(cell, str) and cell.startswith("["):
        with contextlib.suppress(ValueError):
            cell = parse_json(cell)
    return cell if isinstance(cell, list) else [*map(str.strip, cell.split("|"))] if isinstance(cell, str) else [cell]


def _text(cell: object) -> str:
    text = str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell).strip()
    return unicodedata.normalize("NFC", text)
