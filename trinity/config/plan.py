"""The routing plan: what the sealed test will cover, and among which harnesses the router chooses."""

import os
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import quote

from pydantic import Field, ValidationError, model_validator

from trinity.config import Name, PathText
from trinity.core.data import CamelCaseRecord, JsonObject, Record, parse_json
from trinity.core.errors import BadInput
from trinity.core.files import read_text_file
from trinity.core.text import explain

PREPARATION_WORLDS, SKILL_CHARS = 5, 2000
Positive = Annotated[int, Field(strict=True, ge=1, le=1_000_000)]


class PreparationWorld(CamelCaseRecord):
    #: None stands for the world of the planned task.
    world: JsonObject | None = None
    instance: JsonObject


class PlannedTask(CamelCaseRecord):
    task_id: Name
    #: The project's task whose driver and agent it uses.
    benchmark_id: Name
    world: JsonObject
    public_task: str = Field(max_length=10_000)
    budget: Positive
    model_call_budget: Positive
    #: If they are left out, practice instances are used.
    preparation_worlds: tuple[PreparationWorld, ...] | None = Field(
        default=None, min_length=PREPARATION_WORLDS, max_length=PREPARATION_WORLDS
    )


class Plan(CamelCaseRecord):
    format: Literal["trinity-routing-plan-v1"] = "trinity-routing-plan-v1"
    protocol_id: Name
    split: Literal["train", "unseen"]
    #: Harnesses, by hash or by name.
    candidates: tuple[str, ...] = Field(min_length=1)
    tasks: tuple[PlannedTask, ...] = Field(min_length=1, max_length=1000)
    skill_directory: PathText | None = None

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if len({task.task_id for task in self.tasks}) < len(self.tasks):
            raise ValueError("tasks: a taskId is used twice; give each task its own")
        return self


class GivenPlan(Record):
    """A user's plan, with the text of each file in its skill directory."""

    plan: Plan
    skills: dict[str, str]


def skill_file(benchmark: str, harness: str) -> str:
    return f"{quote(benchmark, safe='').replace('.', '%2E')[:200]}.{harness}.md"


def load_plan(file: Path) -> GivenPlan:
    try:
        plan = Plan.model_validate(parse_json(read_text_file(file)))
    except ValidationError as error:
        raise BadInput(f"{file}: {explain(error).removeprefix('Plan: ')}.") from None
    except ValueError as error:
        raise BadInput(f"{file}: is not valid JSON: {error}.") from None
    if plan.skill_directory is None:
        return GivenPlan(plan=plan, skills={})
    if not os.path.isdir(folder := file.parent / plan.skill_directory):  # noqa: PTH112 (must not raise)
        raise BadInput(f"{file}: skillDirectory: there is no folder {folder}. Its path starts from the plan's folder.")
    skills = {each.name: read_text_file(each).strip() for each in sorted(folder.glob("*.md"))}
    if long := [name for name, text in skills.items() if len(text) > SKILL_CHARS]:
        raise BadInput(f"{folder / long[0]}: a skill may take {SKILL_CHARS} characters. Shorten it.")
    return GivenPlan(plan=plan, skills=skills)
