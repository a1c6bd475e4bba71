"""What a project file may say."""

from pathlib import PurePosixPath
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import ConfigDict, Field, StrictBool, field_validator, model_validator

from trinity.core.data import JsonObject, Record, canonical
from trinity.core.model import Role

Cohort = Literal["train", "unseen"]
Count = Annotated[int, Field(strict=True, ge=1, le=100_000)]
Dollars = Annotated[float, Field(strict=True, ge=0)]
Seconds = Annotated[float, Field(strict=True, gt=0, le=86_400)]
Name = Annotated[str, Field(min_length=1, max_length=100, pattern=r"^[^\x00-\x1f\x7f]+$")]


class Section(Record):
    model_config = ConfigDict(hide_input_in_errors=True)


class Price(Section):
    """Dollars per million tokens. A cache rate that is left out is the input rate."""

    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None


class ModelConfig(Section):
    provider: Literal["local", "anthropic", "openai"]
    model: str = Field(min_length=1)
    base_url: str | None = None
    api_key_env: str | None = None
    auth: Literal["x-api-key", "bearer"] | None = None
    api_version: str | None = None
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    thinking: StrictBool | None = None
    temperature: float | None = Field(default=None, strict=True, ge=0, le=2)
    usd_per_mtok: Price | None = None
    timeout_seconds: Seconds = 300
    retries: int = Field(default=6, strict=True, ge=0, le=100)

    @field_validator("base_url")
    @classmethod
    def _plain_url(cls, url: str | None) -> str | None:
        if url is not None:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError('must be a URL such as "http://127.0.0.1:8080/v1"')
            if parts.username or parts.password or parts.query:
                raise ValueError("must hold no password and no query; name the key's variable in api_key_env")
        return url

    @field_validator("api_key_env")
    @classmethod
    def _variable_name(cls, name: str | None) -> str | None:
        if name is not None and not (name.isascii() and name.isidentifier()):
            raise ValueError("must be the name of an environment variable, never the key itself")
        return name

    @model_validator(mode="after")
    def _fits_provider(self) -> Self:
        foreign = {
            "local": ("base_url", "api_key_env", "auth", "api_version", "effort", "thinking", "temperature"),
            "anthropic": ("temperature",),
            "openai": ("api_version", "thinking"),
        }
        for name in foreign[self.provider]:
            if getattr(self, name) is not None:
                raise ValueError(f"the {self.provider} provider has no {name}; remove it")
        return self

    def identity(self) -> JsonObject:
        """What decides the replies. The address, key, price and patience may change on resume."""
        return self.model_dump(include={"provider", "model", "effort", "thinking", "temperature"}, exclude_none=True)


class Roles(Section):
    actor: str | None = None
    author: str | None = None
    reviewer: str | None = None


class AgentConfig(Section):
    """The user's own agent. A task's settings override the project's one by one."""

    system_prompt: str | None = None
    #: Read when the project is loaded; its text becomes `system_prompt`.
    system_prompt_file: str | None = None
    max_tokens: Count | None = None


class Limits(Section):
    max_usd: Dollars | None = None
    max_calls: int | None = Field(default=None, strict=True, ge=0)
    concurrency: int = Field(default=16, strict=True, ge=1, le=1024)
    driver_seconds: Seconds = 60
    module_seconds: Seconds = 10


class Exploration(Section):
    episodes: Count = 5


class Authoring(Section):
    """How much the author reads and writes in one call."""

    max_tokens: Count = 8192
    evidence_chars: int = Field(default=12_000, strict=True, ge=200, le=1_000_000)
    text_chars: int = Field(default=300, strict=True, ge=20, le=10_000)
    behaviours: int = Field(default=3, strict=True, ge=1, le=20)
    capabilities: int = Field(default=6, strict=True, ge=1, le=20)


class Training(Section):
    iterations: int = Field(default=4, strict=True, ge=0, le=100)
    protocol: Literal["sequential"] = "sequential"
    episodes: Count = 5
    world_attempts: int = Field(default=5, strict=True, ge=0, le=20)
    gate_pairs: int = Field(default=40, strict=True, ge=1, le=10_000)
    gate_wealth: float = Field(default=10, strict=True, gt=1)

    @model_validator(mode="after")
    def _gate_can_open(self) -> Self:
        if 1.5 ** min(self.gate_pairs, 1000) < self.gate_wealth:
            raise ValueError("no change could ever be kept; raise gate_pairs or lower gate_wealth")
        return self


class Evaluation(Section):
    instances: Count = 40


class Task(Section):
    id: Name
    driver: str = Field(min_length=1)
    options: JsonObject = Field(default_factory=dict)
    cohort: Cohort = "train"
    action_budget: Count = 20
    description: str = ""
    domain: str | None = None
    replayable: StrictBool = True
    concurrency: Count | None = None
    agent: AgentConfig = AgentConfig()

    @field_validator("options")
    @classmethod
    def _finite(cls, options: JsonObject) -> JsonObject:
        canonical(options)
        return options

    @property
    def driver_is_file(self) -> bool:
        return self.driver.endswith(".py")

    @property
    def domain_name(self) -> str:
        return self.domain or PurePosixPath(self.driver).stem


class Project(Section):
    version: Literal[1] = 1
    seed: int = Field(default=0, strict=True)
    models: dict[Name, ModelConfig] = Field(min_length=1)
    roles: Roles = Roles()
    agent: AgentConfig = AgentConfig()
    limits: Limits = Limits()
    exploration: Exploration = Exploration()
    authoring: Authoring = Authoring()
    training: Training = Training()
    evaluation: Evaluation = Evaluation()
    tasks: tuple[Task, ...] = Field(max_length=1000)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = ", ".join(self.models)
        if self.roles.actor is None and len(self.models) > 1:
            raise ValueError(f"roles.actor: is needed when there are several models; set it to one of {names}")
        for role, name in self.roles:
            if name is not None and name not in self.models:
                raise ValueError(f"roles.{role}: there is no [models.{name}]; use one of {names}")
        ids = [task.id for task in self.tasks]
        if twice := sorted({name for name in ids if ids.count(name) > 1}):
            raise ValueError(f"tasks: the id {twice[0]!r} is used twice; give each task its own")
        if not self.cohort("train"):
            raise ValueError('tasks: nothing to train on; add a [[tasks]] table with cohort = "train"')
        return self

    def cohort(self, cohort: Cohort) -> tuple[Task, ...]:
        return tuple(task for task in self.tasks if task.cohort == cohort)

    def task(self, task_id: str) -> Task:
        return next(task for task in self.tasks if task.id == task_id)

    def model_name(self, role: Role) -> str:
        actor = self.roles.actor or next(iter(self.models))
        author = self.roles.author or actor
        return {"actor": actor, "author": author, "reviewer": self.roles.reviewer or author}[role]

    def model_for(self, role: Role) -> ModelConfig:
        return self.models[self.model_name(role)]

    def models_in_use(self) -> dict[str, ModelConfig]:
        roles: tuple[Role, ...] = ("actor", "author", "reviewer")
        return {self.model_name(role): self.model_for(role) for role in roles}

    def agent_for(self, task: Task) -> AgentConfig:
        return self.agent.model_copy(update=task.agent.model_dump(exclude_none=True))
