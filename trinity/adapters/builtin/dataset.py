"""A file of questions and answers, perhaps with images: one question, one reply."""

import base64
import contextlib
import inspect
import io
import re
import unicodedata
from collections.abc import Callable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from PIL import Image
from pydantic import Field

from trinity.adapters.builtin.options import read_options
from trinity.adapters.builtin.pictures import png
from trinity.adapters.builtin.scorers import TEXT_SCORERS, folded, read_number
from trinity.adapters.builtin.tables import Row, read_rows
from trinity.adapters.loading import load_own, parts_of
from trinity.core.data import Record, digest, parse_json, sha256
from trinity.core.driver import Driver, Observation, Receipt, Session
from trinity.core.errors import BadInput
from trinity.core.prompts import render
from trinity.core.text import clip, column_name

_SUMMARIES = ("total", "totals", "grand total", "subtotal")
_LABEL_CHARS = 100


class DataSetOptions(Record):
    path: str
    scorer: str = "exact"
    #: The names of columns.
    question: str = "question"
    answer: str = "answer"
    images: str | None = None
    choices: str | None = None
    instructions: str = ""
    tolerance: float = Field(default=0, ge=0)
    decimal: Literal[".", ","] | None = None


class Item(Record):
    question: str
    #: Any of these is right.
    answers: tuple[str, ...]
    choices: tuple[str, ...]
    #: Their hashes.
    images: tuple[str, ...]
    #: The row's other short cells, for `split` and for logs.
    labels: dict[str, str]

    @property
    def case(self) -> str:
        return digest([self.question, self.choices, self.images])


class DataSet(Driver):
    shares_process = True

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        own = self._own = read_options(DataSetOptions, options)
        self._columns = [column_name(name or "") for name in (own.question, own.answer, own.images, own.choices)]
        self._scorer, self._scorer_source = _own_scorer(own.scorer)
        self._rows = read_rows(Path(own.path), [*filter(None, self._columns)])
        self._items = [*map(self._item, self._rows)]
        first: dict[str, tuple[Row, Item]] = {}
        for row, item in zip(self._rows, self._items, strict=True):
            earlier, same = first.setdefault(item.case, (row, item))
            if {*map(folded, same.answers)} != {*map(folded, item.answers)}:
                raise BadInput(f"{row.place}: asks the same as {earlier.place}, with another answer. Remove one.")

    def fingerprint(self) -> str:
        """Hash the content, so that saving the file in another format changes nothing."""
        return digest([[item.as_json() for item in self._items], self._scorer_source, "driver 1"])

    def load_benchmark(self, world: dict[str, Any]) -> list[dict[str, Any]]:
        return [item.labels | {"row": number} for number, item in enumerate(self._items, 1)]

    def initial_state(self, world: dict[str, Any], instance: dict[str, Any]) -> str:
        return self._items[int(instance["row"]) - 1].case

    def reference_answer(self, world: dict[str, Any], instance: dict[str, Any]) -> Any:
        item = self._items[int(instance["row"]) - 1]
        if self._own.scorer in ("number", "regex") and not item.choices:
            return parse_json(item.answers[0]) if self._own.scorer == "number" else None
        return item.answers[0]

    def reset(self, world: dict[str, Any], instance: dict[str, Any] | None = None) -> Session:
        item = self._items[place := (instance or {"row": 1})["row"] - 1]
        text = f"{self._own.instructions}\n\n{item.question}".strip()
        schema: dict[str, Any] = {"type": "number" if self._own.scorer == "number" else "string"}
        return Session(
            observation=Observation(text=text, images=[*map(_as_shown, self._images(self._rows[place]))]),
            action_schema={"type": "string", "enum": [*item.choices]} if item.choices else schema,
            state=item,
        )

    def step(self, session: Session, action: Any) -> Receipt:
        score = self._score(session.state, str(action))
        return Receipt(
            observation=Observation(text="Correct." if score >= 1 else "Wrong."),
            done=True,
            success=score >= 1,
            score=score,
            feedback=None if score >= 1 else f"The answer is {' or '.join(session.state.answers)}.",
        )

    def _score(self, item: Item, reply: str) -> float:
        if item.choices:
            return float(reply in item.answers)
        if self._own.scorer == "number":
            return float(
                any(abs(Decimal(reply) - Decimal(each)) <= Decimal(str(self._own.tolerance)) for each in item.answers)
            )
        if self._own.scorer == "judge":
            prompt = render(__package__, "judge", question=item.question, answers=item.answers, reply=reply)
            return float(self.ask(prompt, schema={"type": "boolean"}))
        return max(float(self._scorer(reply, answer)) for answer in item.answers)

    def _item(self, row: Row) -> Item:
        question, answer, _, choices = self._columns
        if missing := [name for name in (question, answer, choices) if name and row.cells.get(name, []) == []]:
            raise BadInput(f"{row.place}: has no {missing[0]}; it has {', '.join(row.cells) or 'nothing'}.")
        if column_name(_text(row.cells[question])).rstrip(":") in _SUMMARIES:
            raise BadInput(f"{row.place}: looks like a spreadsheet's summary, and not a question. Remove that row.")
        offered = tuple(dict.fromkeys(map(_text, _as_list(row.cells[choices])))) if choices else ()
        cell, answers = row.cells[answer], []
        for each in cell if isinstance(cell, list) else [cell]:
            try:
                answers.append(self._answer(each, offered))
            except (ValueError, re.error) as error:
                raise BadInput(f"{row.place}: the answer {clip(_text(each), 60)!r} {error}.") from None
        others = {name: _text(cell) for name, cell in row.cells.items() if isinstance(cell, str | int | float)}
        return Item(
            question=_text(row.cells[question]),
            answers=tuple(answers),
            choices=offered,
            images=tuple(map(sha256, self._images(row))),
            labels={
                name: text for name, text in others.items() if name not in self._columns and len(text) <= _LABEL_CHARS
            },
        )

    def _answer(self, cell: object, choices: tuple[str, ...]) -> str:
        if choices:
            if not (same := [each for each in choices if folded(each) == folded(_text(cell))]):
                raise ValueError("is not one of its choices; write it out in full")
            return _text(cell) if _text(cell) in same else same[0]
        if self._own.scorer == "number":
            return f"{read_number(cell, self._own.decimal).normalize():f}"
        if self._own.scorer == "regex":
            re.compile(_text(cell))
        return _text(cell)

    def _images(self, row: Row) -> list[bytes]:
        found = []
        for cell in _as_list(row.cells.get(self._columns[2], [])):
            held = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell
            try:
                if not isinstance(held, bytes):
                    inline = re.fullmatch(r"data:image/\w+;base64,(.*)", str(held), re.DOTALL)
                    file = Path(self._own.path).parent / str(held).replace("\\", "/")
                    held = base64.b64decode(inline[1]) if inline else file.read_bytes()
                Image.open(io.BytesIO(held))
            except (OSError, ValueError, Image.DecompressionBombError):
                name = clip(cell, 80) if isinstance(cell, str) else "in it"
                raise BadInput(
                    f"{row.place}: the image {name} cannot be read. Paths start from the data set's folder."
                ) from None
            found.append(held)
        return found


def _own_scorer(name: str) -> tuple[Callable[[str, str], Any], str]:
    """Return the scorer, and its source if the user wrote it."""
    if name in (*TEXT_SCORERS, "number", "judge"):
        return TEXT_SCORERS.get(name, TEXT_SCORERS["exact"]), ""
    if not parts_of(name)[1] or not callable(function := load_own(name, Path())):
        raise BadInput(f'options.scorer must be {", ".join(TEXT_SCORERS)}, number, judge, or like "./score.py:score"')
    return function, inspect.getsource(inspect.getmodule(function) or function)


def _as_list(cell: Any) -> list[Any]:
    """Read a cell as a list. Text may hold a JSON list, or items separated by `|`."""
    if isinstance(cell, str) and cell.startswith("["):
        with contextlib.suppress(ValueError):
            cell = parse_json(cell)
    return cell if isinstance(cell, list) else [*map(str.strip, cell.split("|"))] if isinstance(cell, str) else [cell]


def _text(cell: object) -> str:
    text = str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell).strip()
    return unicodedata.normalize("NFC", text)


def _as_shown(image: bytes) -> bytes:
    picture = Image.open(io.BytesIO(image))
    return image if picture.format in ("PNG", "JPEG") else png(picture.convert("RGB"))


def create_driver(options: Mapping[str, Any]) -> Driver:
    return DataSet(options)
