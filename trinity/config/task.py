"""A [[tasks]] table, and the agent that plays it."""

import contextlib
import math
from pathlib import PurePosixPath
from typing import Literal, Self

from pydantic import (
    Field,
    JsonValue,
    StrictBool,
    StrictFloat,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from trinity.config import Count, Name, Section
from trinity.core.data import JsonObject, canonical
from trinity.core.driver import STRATUM

Cohort = Literal["train", "unseen"]
LogField = Literal["messages", "success", "feedback", "answer", "conversation", "instance"]


class AgentConfig(Section):
    """The settings of the built-in agent. Each one that a task sets overrides the project's."""

    system_prompt: str | None = None
    """The default is "Solve the task"."""
    system_prompt_file: str | None = None
    """A file that holds the system prompt."""
    max_tokens: Count | None = None
    """The longest answer, not counting thinking. By default 4,096."""
    max_images: Count | None = None
    """Beyond this many, by default 16, the oldest images leave the context."""
    context_chars: int | None = Field(default=None, strict=True, ge=1000, exclude_if=lambda chars: chars is None)
    """Beyond this length, the oldest observations leave the context."""


class PoolSizes(Section):
    practice: Count
    """The number of practice cases."""
    gate: int = Field(strict=True, ge=0, le=100_000)
    """The number of gate cases."""
    test: Count
    """The number of test cases."""


class Task(Section):
    id: Name
    """The task's name."""
    driver: str = Field(min_length=1)
    """A built-in driver, a file such as `"./driver.py"`, or a module."""
    options: JsonObject = Field(default_factory=dict)
    """The driver's options. They are stored in the ledger, so keep secrets out."""
    cohort: Cohort = "train"
    """An unseen task is tested, but never trained on."""
    action_budget: Count = 20
    """The most steps in an episode. Running out is a loss."""
    description: str = ""
    """For the author and the router. The actor never sees it."""
    domain: str | None = None
    """Groups tasks in the capability tree. By default, the driver's name."""
    replayable: StrictBool = True
    """False if the same case can play differently each time, as in a live system."""
    concurrency: Count | None = None
    """The most episodes of this task at once."""
    agent: AgentConfig = AgentConfig()
    """Overrides `[agent]` for this task."""
    split: Name | PoolSizes | None = None
    """The pools' sizes, or a field in which each case says `train`, `validation` or `test`."""
    logs: str | None = Field(default=None, pattern=r"^[^\x00]+$")
    """A file of past conversations with their outcomes, for the author to read."""
    # These are left out at their defaults, so that the settings of runs that began without them still compare equal.
    log_fields: dict[LogField, str] = Field(default_factory=dict, exclude_if=lambda names: not names)
    """The logs' own names for fields, as in `{ success = "resolved" }`."""
    objective: Literal["success", "score"] | None = Field(default=None, exclude_if=lambda name: name is None)
    """By default only wins count. `"score"` trains and tests on a graded score."""
    score_range: tuple[StrictFloat, StrictFloat] = Field(default=(0, 1), exclude_if=lambda ends: ends == (0, 1))
    """The lowest and the highest score."""
    trials: int = Field(default=1, strict=True, ge=1, le=100, exclude_if=lambda count: count == 1)
    """How often each test case is played. A case counts once, with its mean."""
    group: str | None = Field(default=None, min_length=1, exclude_if=lambda name: name is None)
    """A field of the cases. Those that share its value stay in one pool, and count once in the test."""
    examples: StrictBool | None = Field(default=None, exclude_if=lambda allowed: allowed is None)
    """Whether a harness and its export may hold cases. By default they may, but not those of your own agent."""
    sites: tuple[str, ...] | None = Field(default=None, exclude_if=lambda texts: texts is None)
    """For your own agent: texts, each found in the prompt of a kind of call to train."""

    @model_validator(mode="before")
    @classmethod
    def _as_traffic_needs(cls, table: object) -> object:
        if not isinstance(table, dict) or table.get("driver") != "traffic":
            return table
        fixed = {"group": "conversation", "split": "split"}
        if changed := [key for key, name in fixed.items() if table.get(key) not in (None, name)]:
            raise ValueError(f"traffic is split by its conversations; remove {changed[0]}")
        return {"objective": "score"} | table | fixed

    @field_validator("split", mode="before")
    @classmethod
    def _key_or_sizes(cls, split: object) -> object:
        try:
            return split if split is None or (split and isinstance(split, str)) else PoolSizes.model_validate(split)
        except ValueError:
            raise ValueError(
                "must name a key of the instances, or be like { practice = 10, gate = 20, test = 30 }"
            ) from None

    @field_validator("sites", mode="before")
    @classmethod
    def _list_of_texts(cls, texts: object) -> object:
        is_list = isinstance(texts, list | tuple) and texts
        if texts is None or (is_list and all(isinstance(text, str) and text.strip() for text in is_list)):
            return texts
        raise ValueError('must be a list of texts, each from one prompt, such as ["You are a support agent"]')

    @field_validator("options")
    @classmethod
    def _finite(cls, options: JsonObject) -> JsonObject:
        canonical(options)
        return options

    @field_validator("score_range", mode="wrap")
    @classmethod
    def _low_to_high(cls, given: object, read: ValidatorFunctionWrapHandler) -> object:
        with contextlib.suppress(ValueError):
            low, high = read(given)
            if 0 < high - low < math.inf:
                return low, high
        raise ValueError("must be the lowest score and then the highest, such as [0, 10]")

    @model_validator(mode="after")
    def _range_has_a_use(self) -> Self:
        if self.score_range != (0, 1) and self.objective is None:
            raise ValueError('has a score_range, and no objective; add objective = "score"')
        return self

    @model_validator(mode="after")
    def _sites_have_a_use(self) -> Self:
        if self.sites and not self.has_own_agent:
            raise ValueError('has sites, which only your own agent has (driver = "agent")')
        return self

    @property
    def has_own_agent(self) -> bool:
        """Whether the user's own agent, or its recorded requests, play it in place of the built-in loop."""
        return self.driver in ("agent", "traffic")

    @property
    def written_source(self) -> JsonValue:
        """The source of its model-written driver or scorer, or None."""
        option = {"written": "source", "dataset": "scorer_source"}.get(self.driver)
        return (option and self.options.get(option)) or None

    @property
    def is_model_written(self) -> bool:
        return self.written_source is not None

    @property
    def is_private(self) -> bool:
        """Whether its cases have to stay out of harnesses and exports."""
        return self.has_own_agent if self.examples is None else not self.examples

    @property
    def split_keys(self) -> list[str]:
        """The keys of an instance that only say which pool it is for."""
        return ["split", STRATUM, *([self.split] if isinstance(self.split, str) else [])]

    @property
    def graded_range(self) -> tuple[float, float] | None:
        """The score range, or None if only wins count."""
        return self.score_range if self.objective == "score" else None

    @property
    def benchmark(self) -> str:
        """The id of the task in the project file. A variant of a task returns the id of the original."""
        return self.id

    @property
    def domain_name(self) -> str:
        return self.domain or PurePosixPath(self.driver).stem
