"""The public tasks: their cases, split once for all arms, and the one function that scores each."""

import csv
import json
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from benchmarks.public import bfcl
from benchmarks.public.plan import Plan
from trinity.adapters.builtin.scorers import final_number
from trinity.core.data import digest
from trinity.core.driver import FREE_TEXT
from trinity.core.errors import BadInput


@dataclass(frozen=True)
class Row:
    #: All that an agent is shown of it.
    text: str
    #: An answer that wins, or None if none is known.
    answer: Any
    #: What the scorer compares an answer with.
    truth: Any

    @property
    def id(self) -> str:
        return digest(self.text)[:16]


@dataclass(frozen=True)
class Source:
    train: list[Row]
    #: None if the sealed cases have to be set aside from `train`.
    test: list[Row] | None
    schema: dict
    #: Takes a row's truth and a legal answer. Returns None if that is right, and else the feedback.
    mistake: Callable[[Any, Any], str | None]


@dataclass(frozen=True)
class PublicTask:
    name: str
    training: list[Row]
    validation: list[Row]
    sealed: list[Row]
    schema: dict
    mistake: Callable[[Any, Any], str | None]

    @property
    def pools(self) -> dict[str, list[Row]]:
        return {"train": self.training, "validation": self.validation, "test": self.sealed}

    @property
    def fingerprint(self) -> str:
        return digest([self.schema, [[[row.text, row.truth] for row in rows] for rows in self.pools.values()]])


def _lines(file: Path) -> list[str]:
    if not file.is_file():
        raise BadInput(f"There is no file {file}. See benchmarks/public/README.md for where to get it.")
    with file.open(encoding="utf-8", newline="") as lines:
        return list(lines)


def _banking77(data: Path) -> Source:
    def read(name):
        records = csv.DictReader(_lines(data / "banking77" / name))
        return [Row(each["text"].strip(), each["category"], each["category"]) for each in records]

    train = read("train.csv")
    schema = {"type": "string", "enum": sorted({row.truth for row in train})}
    return Source(train, read("test.csv"), schema, lambda truth, said: None if said == truth else f"It is {truth}.")


def _gsm8k(data: Path) -> Source:
    def read(name):
        for each in map(json.loads, _lines(data / "gsm8k" / name)):
            worked, _, number = (part.strip() for part in each["answer"].rpartition("####"))
            yield Row(each["question"].strip(), f"{worked}\nAnswer: {number}", [number.replace(",", ""), worked])

    def mistake(truth, said):
        number, worked = truth
        return None if final_number(said, ".") == Fraction(number) else f"It is {number}. A solution:\n{worked}"

    return Source([*read("train-first-1000.jsonl")], [*read("test.jsonl")], FREE_TEXT, mistake)


def _bfcl(_: Path) -> Source:
    return Source([Row(*case) for case in bfcl.cases()], None, bfcl.SCHEMA, bfcl.mistake)


SOURCES = {"banking77": _banking77, "gsm8k": _gsm8k, "bfcl": _bfcl}


def load_task(name: str, plan: Plan, data: Path) -> PublicTask:
    """Draw the sealed cases first, and then the others from the rows with any other text."""
    source, sizes, taken = SOURCES[name](data), plan.tasks[name], set()

    def draw(rows, count):
        left = {" ".join(row.text.casefold().split()): row for row in rows}
        drawn = sorted(left.keys() - taken, key=lambda text: digest([plan.seed, text]))[:count]
        if len(drawn) < count:
            raise BadInput(f"The plan asks {name} for {count} cases, and only {len(drawn)} are left.")
        taken.update(drawn)
        return [left[text] for text in drawn]

    sealed = draw(source.test or source.train, sizes.sealed_cases)
    validation = draw(source.train, sizes.validation_cases)
    training = draw([row for row in source.train if row.answer is not None], sizes.training_rows)
    return PublicTask(name, training, validation, sealed, source.schema, source.mistake)
