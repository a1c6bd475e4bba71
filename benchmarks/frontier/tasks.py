"""The plan, and its tasks: their cases, their scorers, and the ordinary agent that answers them."""

import json
import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from statistics import fmean
from typing import Literal

import httpx2
from pydantic import Field

from benchmarks.plan_file import PlanFile
from trinity.core.data import Record, digest
from trinity.core.errors import BadInput

PLAN = Path(__file__).with_name("plan.toml")
_NUMBER, _TOLERANCE, _CATEGORIES = re.compile(r"-?(?:\d+(?:\.\d+)?|\.\d+)"), Decimal("0.005"), 10
# A request waits for as long as its batch does.
_CLIENT = httpx2.Client(timeout=None, trust_env=False, limits=httpx2.Limits(max_connections=None))


class TaskPlan(Record):
    description: str
    sealed_cases: int = Field(ge=1)


class Plan(PlanFile):
    seed: int
    training_calls: int = Field(ge=1)
    concurrency: int = Field(ge=1)
    one_shot_rows: int = Field(ge=1)
    target_gain: float
    tasks: dict[Literal["formula", "finer", "facility"], TaskPlan]


def formula(case, reply: str) -> bool:
    said, right = (_NUMBER.findall(re.sub("[,$]", "", text)) for text in (reply, str(case["answer"])))
    return bool(said and right) and abs(Decimal(said[-1]) - Decimal(right[-1])) <= _TOLERANCE


def finer(case, reply: str) -> bool:
    return reply.strip().casefold() == case["answer"].casefold()


def facility(case, reply: str) -> float:
    said, right = ([part.strip() for part in text.casefold().split("|")] for text in (reply, case["answer"]))
    if len(said) != len(right):
        return 0.0
    named, wanted = ({name.strip() for name in parts[2].split(",")} - {""} for parts in (said, right))
    return fmean([said[0] == right[0], said[1] == right[1], max(1 - len(named ^ wanted) / _CATEGORIES, 0)])


SCORERS = {"formula": formula, "finer": finer, "facility": facility}


@dataclass(frozen=True)
class Task:
    name: str
    description: str
    system: str
    #: Each row has a "question" and an "answer".
    training: list[dict]
    sealed: list[dict]

    def agent(self, case, llm) -> str:
        messages = [{"role": "system", "content": self.system}, {"role": "user", "content": case["question"]}]
        response = _CLIENT.post(
            f"{llm.base_url}/chat/completions",
            headers={"Authorization": f"Bearer {llm.api_key}"},
            json={"model": llm.model, "messages": messages},
        )
        return response.raise_for_status().json()["choices"][0]["message"]["content"] or ""


def name_of(row: dict) -> str:
    return digest(row["question"])[:16]


def load_task(name: str, plan: Plan, data: Path) -> Task:
    """The sealed cases are drawn from the test file by the seed. No training row has the question of one."""

    def read(file):
        try:
            return (data / name / file).read_text("utf-8")
        except OSError as error:
            raise BadInput(f"{error.filename} cannot be read. See benchmarks/frontier/README.md.") from None

    def shuffled(file):
        rows = {name_of(row): row for row in map(json.loads, read(file).strip().split("\n"))}
        return [rows[key] for key in sorted(rows, key=lambda key: digest([plan.seed, key]))]

    own = plan.tasks[name]
    if len(sealed := shuffled("test.jsonl")[: own.sealed_cases]) < own.sealed_cases:
        raise BadInput(f"The plan asks {name} for {own.sealed_cases} sealed cases, and it has {len(sealed)}.")
    taken = {*map(name_of, sealed)}
    training = [row for row in shuffled("train.jsonl") if name_of(row) not in taken]
    return Task(name, own.description, read("system.txt").strip(), training, sealed)
