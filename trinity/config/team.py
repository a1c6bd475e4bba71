"""How a team is described: by a project's tables before training, and by a folder of JSON and weights afterwards."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, StrictBool, model_validator

from trinity.config import Count, Name, PathText, Section
from trinity.config.model import ModelConfig
from trinity.core.data import JsonObject, Record, differences, digest, sha256
from trinity.core.errors import BadInput
from trinity.core.files import read_versioned

#: The name by which a conductor hands work back to itself.
CONDUCTOR = "conductor"
SMALLEST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEAM_FILE, WEIGHTS_FILE = "team.json", "weights.safetensors"
MAX_WEIGHT_BYTES = 1 << 30


class Member(Section):
    model: Name
    """A table under `[models]`."""
    export: PathText | None = None
    """An export whose harness the model works with."""
    harness: str | None = None
    """Which harness, if the export has several."""

    @model_validator(mode="after")
    def _harness_has_a_source(self) -> Self:
        if self.harness is not None and self.export is None:
            raise ValueError("names a harness, but no export to take it from; add export")
        return self


class TeamConfig(Section):
    members: dict[Name, Member] | None = Field(default=None, max_length=32)
    """The members. By default, every model is one."""
    instances: int = Field(default=32, strict=True, ge=2, le=100_000)
    """The most practice cases, and gate cases, of each task."""
    price_weight: float = Field(default=0, strict=True, ge=0, le=10)
    """What the most expensive member's price counts for, if a win counts 1."""
    self_verify: StrictBool = False
    """Whether a model may check its own work."""
    aside_chars: int = Field(default=1000, strict=True, ge=10, le=100_000)
    """The longest plan or subtask."""
    max_tokens: Count = 4096
    """The longest reply that holds one."""

    def lineup_of(self, seats: Iterable["Seat"]) -> "Lineup":
        return Lineup(seats=tuple(seats), **self.model_dump(include={"self_verify", "aside_chars", "max_tokens"}))


class Coordinator(Section):
    reader: str | None = Field(default=None, min_length=1)
    """A small local model that reads the request for the head. By default the head reads its words."""
    turns: int = Field(default=5, strict=True, ge=1, le=10)
    """The most turns for one answer."""
    directions: int = Field(default=16, strict=True, ge=0, le=1024)
    """How many principal directions of the reader's state the head sees. With 0, it sees all."""
    offsets: int = Field(default=0, strict=True, ge=0, le=4096)
    """How many singular values of the reader are evolved too."""
    generations: int = Field(default=60, strict=True, ge=1, le=10_000)
    """Generations of evolution."""
    population: int = Field(default=32, strict=True, ge=4, le=1024)
    """Heads in each generation."""
    episodes: Count | None = None
    """Cases for each generation. By default, all."""
    baselines: tuple[Literal["random-search", "imitation", "reinforce", "unpriced"], ...] = ()
    """Ignored. Older project files may name it."""

    @model_validator(mode="before")
    @classmethod
    def _offsets_need_a_reader(cls, table: object) -> object:
        return {"reader": SMALLEST_MODEL} | table if isinstance(table, dict) and table.get("offsets") else table


class Grpo(Section):
    base: str = Field(default=SMALLEST_MODEL, min_length=1)
    """The model that gets a LoRA adapter."""
    warm_up: int = Field(default=60, strict=True, ge=0, le=10_000)
    """Supervised steps that teach only the format."""
    steps: Count = 100
    """Steps of GRPO."""
    group: int = Field(default=8, strict=True, ge=2, le=256)
    """Workflows sampled for each case."""
    prompts: int = Field(default=4, strict=True, ge=1, le=256)
    """Cases in each step."""
    learning_rate: float = Field(default=5e-4, strict=True, gt=0, le=1)
    """It falls to 0 over the steps."""
    layers: Count | None = None
    """How many of the last layers are adapted. By default, all."""
    max_tokens: Count = 128
    """The longest workflow."""


class Conductor(Section):
    model: Name | None = None
    """The model that writes workflows. By default, the author."""
    recursion: int = Field(default=1, strict=True, ge=0, le=3)
    """How deep it may hand work to itself."""
    notes: int = Field(default=8, strict=True, ge=1, le=100)
    """How many tasks' notes its prompt shows."""
    rounds: int = Field(default=2, strict=True, ge=0, le=100)
    """Rounds of improving those notes."""
    grpo: Grpo | None = None
    """Trains a local conductor by GRPO. It needs the `grpo` extra."""


class Seat(Record):
    """One member of a team: a model, perhaps with a harness."""

    name: str
    model: str
    harness: JsonObject | None = None

    @property
    def pool_name(self) -> str:
        """What a leader asks the pool for. A model with a harness around it is a further model of the pool."""
        return self.model if self.harness is None else f"{self.name} with its harness"


class Lineup(Record):
    """A team's members, and the settings that they work under."""

    #: The strongest in training comes first. When one fails, the others take over in this order.
    seats: tuple[Seat, ...] = Field(min_length=1)
    self_verify: bool
    aside_chars: Count
    max_tokens: Count

    @property
    def names(self) -> list[str]:
        return [seat.name for seat in self.seats]

    def seat(self, name: str) -> Seat:
        return next(seat for seat in self.seats if seat.name == name)

    def may_check(self, member: str, author: str) -> bool:
        """Whether `member` may check `author`'s work. It needs a different model, unless `self_verify` is set."""
        return self.self_verify or self.seat(member).model != self.seat(author).model


class Roster(Lineup):
    """A lineup with the tables of its models."""

    models: dict[Name, ModelConfig]

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if any(seat.model not in self.models for seat in self.seats) or len({*self.names}) < len(self.seats):
            raise ValueError("each member needs a name of its own, and one of the models")
        if any(config.provider == "team" for config in self.models.values()):
            raise ValueError("a team cannot be a member of a team")
        return self

    @property
    def lineup(self) -> Lineup:
        return Lineup(**{name: getattr(self, name) for name in Lineup.model_fields})


class WorkflowRecord(Record):
    """How one sequence of workers did on a task."""

    workers: tuple[str, ...]
    wins: int = Field(ge=0)
    episodes: int = Field(ge=1)
    #: The episodes' mean reward, including the price term.
    reward: float
    #: The whole workflow, as a conductor would write it.
    example: str


class TaskNote(Record):
    """What a prompted conductor knows of one task, from practice."""

    task: str
    opening: str
    #: The workflows that were tried on it, the best first.
    showings: tuple[WorkflowRecord, ...] = Field(min_length=1)
    advice: str = ""


class SavedCoordinator(Record):
    kind: Literal["coordinator"] = "coordinator"
    reader: str | None
    turns: int = Field(ge=1, le=10)


class SavedConductor(Record):
    kind: Literal["conductor"] = "conductor"
    model: Name
    recursion: int = Field(default=0, ge=0, le=3)
    #: A conductor that was trained by GRPO has no notes.
    notes: tuple[TaskNote, ...] = ()
    notes_shown: int = Field(default=0, ge=0)
    max_tokens: Count


class SavedTeam(Record):
    version: Literal[1, 2] = 2
    roster: Roster
    leader: SavedCoordinator | SavedConductor = Field(discriminator="kind")
    #: The hash of the weights file: a coordinator's head, or the adapter of a conductor's model.
    weights: str | None = None
    #: The member that did better than the leader on the gate cases, and so answers in its place.
    alone: Name | None = Field(default=None, exclude_if=lambda name: name is None)
    #: Whether it was trained on native tool calls, and not on tools in the reply's schema.
    native_tools: bool = Field(default=False, exclude_if=lambda native: not native)
    #: The mean number of calls for one answer in the sealed test.
    calls: float = Field(default=1, ge=0, le=1000)

    @model_validator(mode="after")
    def _can_lead(self) -> Self:
        if not (self.leader.model in self.roster.models if self.leader.kind == "conductor" else self.weights):
            raise ValueError("its leader lacks its model or its weights")
        if self.alone not in (None, *self.roster.names):
            raise ValueError(f"{self.alone} is not one of its members")
        return self

    @property
    def label(self) -> str:
        """A name for the team that changes with anything that decides its replies."""
        deciding = self.model_dump(mode="json", exclude={"roster": {"models"}, "calls": True})
        models = {name: config.identity() for name, config in self.roster.models.items()}
        return f"{self.leader.kind} {digest([deciding, models])[:12]}"

    def served_by(self, models: Mapping[str, ModelConfig]) -> Self:
        """Replace saved model tables with the project's of the same name, to give another URL, key or price."""
        own = {name: config for name, config in models.items() if name in self.roster.models}
        for name, config in own.items():
            if changes := differences(self.roster.models[name].identity(), config.identity()):
                raise BadInput(
                    f"models.{name} is not the model that the team knows by that name: {changes[0]}. Rename the table."
                )
        return self.model_copy(update={"roster": self.roster.model_copy(update={"models": self.roster.models | own})})


def read_team(folder: Path) -> SavedTeam:
    if not (folder / TEAM_FILE).is_file():
        raise BadInput(
            f"{folder} is not a team: it has no {TEAM_FILE}. Training writes one to RUN/coordinator/team or "
            "RUN/conductor/team."
        )
    team = read_versioned(folder / TEAM_FILE, SavedTeam, "Copy it from its run again.")
    if team.weights is not None:
        read_weights(folder, team.weights)
    return team


def read_weights(folder: Path, wanted: str) -> bytes:
    file = folder / WEIGHTS_FILE
    if not file.is_file() or file.stat().st_size > MAX_WEIGHT_BYTES or sha256(data := file.read_bytes()) != wanted:
        raise BadInput(f"{file} is missing, or is not the one that was trained. Copy the team from its run again.")
    return data
