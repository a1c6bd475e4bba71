"""The tables that describe a team to train."""

from typing import Literal, Self

from pydantic import Field, StrictBool, field_validator, model_validator

from trinity.config.section import Count, Name, PathText, Section

#: The name by which a conductor hands work back to itself.
CONDUCTOR = "conductor"
SMALLEST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Baseline = Literal["random-search", "imitation", "reinforce", "unpriced"]


class Member(Section):
    model: Name
    export: PathText | None = None
    #: One of the export's harnesses or tasks, by name.
    harness: str | None = None

    @model_validator(mode="after")
    def _harness_has_a_source(self) -> Self:
        if self.harness is not None and self.export is None:
            raise ValueError("names a harness, but no export to take it from; add export")
        return self


class Team(Section):
    #: None is one member for each table under [models].
    members: dict[Name, Member] | None = Field(default=None, max_length=32)
    instances: int = Field(default=32, strict=True, ge=2, le=100_000)
    price_weight: float = Field(default=0, strict=True, ge=0, le=10)
    self_verify: StrictBool = False
    aside_chars: int = Field(default=1000, strict=True, ge=10, le=100_000)
    max_tokens: Count = 4096

    @field_validator("members")
    @classmethod
    def _form_a_team(cls, members: dict[str, Member] | None) -> dict[str, Member] | None:
        if members is not None and len(members) < 2:
            raise ValueError("a team needs two members or more")
        if members and CONDUCTOR in members:
            raise ValueError(f"no member may be called {CONDUCTOR}; choose another name")
        return members


class Coordinator(Section):
    reader: str = Field(default=SMALLEST_MODEL, min_length=1)
    turns: int = Field(default=5, strict=True, ge=1, le=10)
    directions: int = Field(default=16, strict=True, ge=0, le=1024)
    offsets: int = Field(default=0, strict=True, ge=0, le=4096)
    generations: int = Field(default=60, strict=True, ge=1, le=10_000)
    population: int = Field(default=32, strict=True, ge=4, le=1024)
    episodes: Count = 32
    baselines: tuple[Baseline, ...] = ()


class Grpo(Section):
    base: str = Field(default=SMALLEST_MODEL, min_length=1)
    warm_up: int = Field(default=60, strict=True, ge=0, le=10_000)
    steps: Count = 100
    group: int = Field(default=8, strict=True, ge=2, le=256)
    prompts: int = Field(default=4, strict=True, ge=1, le=256)
    learning_rate: float = Field(default=5e-4, strict=True, gt=0, le=1)
    #: How many of the last layers get an adapter. None is all.
    layers: Count | None = None
    max_tokens: Count = 128


class Conductor(Section):
    #: None is the author.
    model: Name | None = None
    recursion: int = Field(default=1, strict=True, ge=0, le=3)
    notes: int = Field(default=8, strict=True, ge=1, le=100)
    rounds: int = Field(default=2, strict=True, ge=0, le=100)
    grpo: Grpo | None = None
