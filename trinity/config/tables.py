"""The tables of a project file that tune a run."""

import math
import re
from typing import Literal, Self

from pydantic import Field, StrictBool, field_validator, model_validator

from trinity.config.section import Count, PathText, Seconds, Section
from trinity.config.task import Task

_GATE_SETTINGS = ("iterations", "gate_pairs", "gate_wealth", "module_attempts")
_SEARCH_SETTINGS = ("max_episodes", "max_proposals", "token_price", "proposer")
DEFAULT_MAX_USD = 10.0
ArmName = Literal["random", "oracle", "skills-only", "modules-only", "ablations", "equal-tokens"]


class RolesConfig(Section):
    actor: str | None = None
    author: str | None = None
    reviewer: str | None = None
    searcher: str | None = None
    environment: str | None = None


class Limits(Section):
    #: None: DEFAULT_MAX_USD.
    max_usd: float | Literal["unlimited"] | None = None
    max_calls: int | None = Field(default=None, strict=True, ge=0)
    concurrency: int = Field(default=16, strict=True, ge=1, le=1024)
    driver_seconds: Seconds = 60
    module_seconds: Seconds = 10

    @field_validator("max_usd", mode="before")
    @classmethod
    def _dollars_or_unlimited(cls, usd: object) -> object:
        if usd in ("unlimited", math.inf):
            return "unlimited"
        if usd is not None and (isinstance(usd, bool) or not isinstance(usd, int | float) or not usd >= 0):
            raise ValueError('should be a finite number from 0 up, without quotes, or "unlimited"')
        return usd

    @property
    def usd_cap(self) -> float | None:
        """The cap in dollars that is in force, if any."""
        return DEFAULT_MAX_USD if self.max_usd is None else None if self.max_usd == "unlimited" else self.max_usd

    @property
    def chosen_usd_cap(self) -> float | None:
        """The cap in dollars, if the user set it."""
        return None if self.max_usd is None else self.usd_cap


class Dask(Section):
    scheduler: str

    @field_validator("scheduler")
    @classmethod
    def _address(cls, address: str) -> str:
        if not re.fullmatch(r"((tcp|tls)://)?([\w.-]+|\[[0-9a-fA-F:]+\]):\d{1,5}", address):
            raise ValueError('must be an address such as "tcp://10.0.0.5:8786"')
        return address


class ExplorationConfig(Section):
    episodes: Count = 5


class Authoring(Section):
    """How much the author reads and writes in one call."""

    max_tokens: Count = 16_384
    evidence_chars: int = Field(default=12_000, strict=True, ge=200, le=1_000_000)
    text_chars: int = Field(default=300, strict=True, ge=20, le=10_000)
    behaviours: int = Field(default=3, strict=True, ge=1, le=20)
    capabilities: int = Field(default=6, strict=True, ge=1, le=20)
    proposers: int = Field(default=3, strict=True, ge=1, le=10)
    review_rounds: int = Field(default=2, strict=True, ge=0, le=10)
    images: int = Field(default=4, strict=True, ge=0, le=20)
    #: None: true, unless the author is the embedded model.
    code: StrictBool | None = None
    code_chars: int = Field(default=20_000, strict=True, ge=200, le=200_000)
    reading_tokens: int = Field(default=40_000, strict=True, ge=1000, le=1_000_000, exclude_if=lambda n: n == 40_000)


class TrainingConfig(Section):
    iterations: int = Field(default=4, strict=True, ge=0, le=100)
    protocol: Literal["search", "sequential", "paper"] = "search"
    # These are left out at their defaults, so that the settings of runs that began without them still compare equal.
    max_episodes: Count | None = Field(default=None, exclude_if=lambda count: count is None)
    max_proposals: int | None = Field(default=None, strict=True, ge=1, le=1000, exclude_if=lambda count: count is None)
    token_price: float = Field(default=1, strict=True, ge=0, le=100, exclude_if=lambda points: points == 1)
    proposer: PathText | None = Field(default=None, exclude_if=lambda name: name is None)
    starters: StrictBool = True
    start_from: str | None = None
    worlds: Literal["any", "cases", "tuned", "coded"] = "any"
    worlds_first: StrictBool = False
    episodes: Count = 5
    world_attempts: int = Field(default=5, strict=True, ge=0, le=20)
    module_attempts: int = Field(default=3, strict=True, ge=1, le=20)
    gate_pairs: int = Field(default=40, strict=True, ge=1, le=10_000)
    gate_wealth: float = Field(default=10, strict=True, gt=1)

    @property
    def chooses_protocol(self) -> bool:
        return not self.model_fields_set.isdisjoint({"protocol", *_SEARCH_SETTINGS})

    def generates_cases(self, task: Task) -> bool:
        """Whether a task may get cases that a model invented. The user's own code could act on them, so it must ask."""
        if not task.replayable or self.worlds not in ("any", "cases"):
            return False
        return task.driver == "dataset" or self.worlds == "cases" or self.worlds_first

    @model_validator(mode="before")
    @classmethod
    def _protocol_of_settings(cls, table: object) -> object:
        """A table that sets up the gate and names no protocol was written for `sequential`."""
        for_gate = isinstance(table, dict) and not table.keys().isdisjoint(_GATE_SETTINGS)
        return {"protocol": "sequential"} | table if isinstance(table, dict) and for_gate else table

    @model_validator(mode="after")
    def _fits_protocol(self) -> Self:
        fields, searching = type(self).model_fields, self.protocol == "search"
        for name in _GATE_SETTINGS if searching else _SEARCH_SETTINGS:
            if getattr(self, name) != fields[name].default:
                raise ValueError(
                    f'{name} has no effect under protocol = "search"; remove it, and set max_episodes'
                    if searching
                    else f'{name} needs protocol = "search", which takes none of {", ".join(_GATE_SETTINGS)}'
                )
        if self.worlds == "cases" and not searching:
            raise ValueError('worlds = "cases" needs protocol = "search"')
        return self

    @model_validator(mode="after")
    def _gate_can_open(self) -> Self:
        if 1.5 ** min(self.gate_pairs, 1000) < self.gate_wealth:
            raise ValueError("no change could ever be kept; raise gate_pairs or lower gate_wealth")
        return self


class Evaluation(Section):
    instances: Count = 40
    #: None: true for an author that codes, and in the published protocol.
    skills: StrictBool | None = None
    arms: tuple[ArmName, ...] = ()
