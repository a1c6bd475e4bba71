"""A whole project file, and which model has which role in it."""

from pathlib import PurePosixPath
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from trinity.config import Name, Section
from trinity.config.model import UNNAMED, ModelConfig, table_named
from trinity.config.plan import GivenPlan
from trinity.config.tables import (
    DRAFTS,
    Authoring,
    Dask,
    Discover,
    Evaluation,
    ExplorationConfig,
    Limits,
    RolesConfig,
    TrainingConfig,
)
from trinity.config.task import AgentConfig, Cohort, Task
from trinity.config.team import Conductor, Coordinator, Member, SavedTeam, TeamConfig
from trinity.config.variables import key_variables
from trinity.core.data import JsonObject, Record
from trinity.core.model import Role


class Version(Record):
    """One of the agents that a comparison plays. Its export, if it has one, is its project's `given.export`."""

    name: Name
    project: "Project"
    #: Where the project's paths start from.
    folder: str


class Given(Record):
    """Inputs that a command read from outside the project file. They are sealed with it, so that a replay has them."""

    plan: GivenPlan | None = None
    #: An export, to evaluate or to start from.
    export: JsonObject | None = None
    #: By task, the harness that `training.start_from` serves it. The test compares with that one.
    baselines: dict[str, JsonObject] | None = Field(default=None, exclude_if=lambda harnesses: harnesses is None)
    #: By the names of their tables under [models].
    teams: dict[str, SavedTeam] = Field(default_factory=dict)
    #: By the names of the members that use them.
    member_exports: dict[str, JsonObject] = Field(default_factory=dict)
    #: The run trains nothing, so every case can be tested.
    only_tests: bool = Field(default=False, exclude_if=lambda only: not only)
    #: The versions to compare. The first is this project.
    versions: tuple[Version, ...] = Field(default=(), exclude_if=lambda versions: not versions)


class Project(Section):
    """A project is a `trinity.toml` with `[[tasks]]` or `[discover]`. Its paths start from its own folder."""

    version: Literal[1] = 1
    """The file's format."""
    seed: int = Field(default=0, strict=True)
    """Chooses all instances, and divides them into pools."""
    models: dict[Name, ModelConfig] = Field(min_length=1)
    """A table for each model. For a single one, `model = "provider:name"` at the top of the file is enough."""
    roles: RolesConfig = RolesConfig()
    """Each role names a table under `[models]`. A table with no role is a further model that a harness may call."""
    agent: AgentConfig = AgentConfig()
    """The built-in agent, which plays a driver's tasks. It is the baseline, so describe the agent that you run
    today."""
    limits: Limits = Limits()
    """These may change when a run resumes."""
    exploration: ExplorationConfig = ExplorationConfig()
    """The bare agent's first episodes."""
    authoring: Authoring = Authoring()
    """How much the author reads and writes."""
    training: TrainingConfig = TrainingConfig()
    """How changes are searched for. Each protocol refuses the settings of the others."""
    evaluation: Evaluation = Evaluation()
    """The sealed test."""
    discover: Discover | None = None
    """A search for tasks on a topic."""
    team: TeamConfig | None = None
    """A team of models."""
    coordinator: Coordinator = Coordinator()
    """A team's evolved leader."""
    conductor: Conductor = Conductor()
    """A team's leader that writes workflows."""
    # It is not sealed, since results do not depend on where the work is done.
    dask: Dask | None = Field(default=None, exclude=True)
    """A cluster that plays the episodes."""
    tasks: tuple[Task, ...] = Field(default=(), max_length=1000)
    """One table for each task."""
    given: Given = Field(default_factory=Given)

    @field_validator("models")
    @classmethod
    def _labelled(cls, models: dict[str, ModelConfig]) -> dict[str, ModelConfig]:
        """A program or a mailbox with no label of its own goes by its table's name."""
        return {
            name: config.model_copy(update={"model": name}) if config.model == config.provider in UNNAMED else config
            for name, config in models.items()
        }

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = ", ".join(self.models)
        if self.team is None and (problem := self.missing_actor):
            raise ValueError(problem)
        named = {f"roles.{role}": name for role, name in self.roles} | {"conductor.model": self.conductor.model}
        named |= {f"team.members.{name}.model": member.model for name, member in self.members.items()}
        for setting, name in named.items():
            if name is not None and name not in self.models:
                raise ValueError(f"{setting}: there is no [models.{name}]; use one of {names}")
        if not self.tasks and self.discover is None:
            raise ValueError("tasks: is missing; add a [[tasks]] table, or a [discover] table with a topic")
        if self.searches_by_model and self.model_for("searcher").provider != "anthropic":
            raise ValueError('discover.search: "anthropic" needs a model of that provider; name one as roles.searcher')
        ids = [task.id for task in self.tasks]
        if twice := sorted({name for name in ids if ids.count(name) > 1}):
            raise ValueError(f"tasks: the id {twice[0]!r} is used twice; give each task its own")
        if any(task.has_own_agent for task in self.tasks):
            self._require_fit_for_own_agents()
        if self.traffic_task and (self.dask or [task.driver for task in self.tasks].count("traffic") > 1):
            raise ValueError('tasks: driver = "traffic" may be used once, and needs no [dask] table')
        if not self.author_codes and (not self.training.starters or self.training.worlds == "coded"):
            setting = 'worlds = "coded"' if self.training.starters else "starters = false"
            raise ValueError(f"training: {setting} needs an author that writes code; set authoring.code = true")
        return self

    def _require_fit_for_own_agents(self) -> None:
        if self.missing_actor or self.model_for("actor").provider == "team":
            raise ValueError('roles.actor: with driver = "agent", name the one model that the agent calls today')
        if "equal-tokens" in self.evaluation.arms:
            raise ValueError('evaluation.arms: "equal-tokens" needs the built-in loop, and not driver = "agent"')
        if prompted := [each.id for each in self.tasks if each.has_own_agent and each.agent != AgentConfig()]:
            raise ValueError(f"tasks[{prompted[0]}].agent: your own agent keeps its prompt and limits; remove this")

    @property
    def missing_actor(self) -> str | None:
        """The error message if roles.actor is ambiguous, or None. A project that only trains a team needs no actor."""
        problem = f"roles.actor: is needed when there are several models; set it to one of {', '.join(self.models)}"
        return problem if self.roles.actor is None and len(self.models) > 1 else None

    @property
    def members(self) -> dict[str, Member]:
        """The members of the team to train."""
        everyone = {name: Member(model=name) for name, config in self.models.items() if config.provider != "team"}
        return {} if self.team is None else self.team.members or everyone

    @property
    def pool(self) -> dict[str, ModelConfig]:
        """The further models that a harness may call: each table that has no role."""
        taken = {self.model_name("actor"), *(name for _, name in self.roles)}
        return {name: each for name, each in self.models.items() if name not in taken and each.provider != "team"}

    @property
    def profiles_pool(self) -> bool:
        """Whether training measures the pool: to cut the cost, or for an author that can put it to use."""
        has_author = self.author_codes and self.training.proposer is None
        trains = self.team is None and not self.given.only_tests
        return bool(self.pool) and trains and (self.training.goal == "cost" or has_author)

    @property
    def traffic_task(self) -> Task | None:
        return next((task for task in self.tasks if task.driver == "traffic"), None)

    @property
    def author_codes(self) -> bool:
        strong = any(config.provider != "local" for config in self.models_behind("author").values())
        return strong if self.authoring.code is None else self.authoring.code

    @property
    def drafts(self) -> int:
        """How many whole drafts a search opens with. Only an author that writes code can draft a whole harness."""
        default = DRAFTS if self.author_codes and self.training.proposer is None else 0
        return default if self.training.drafts is None else self.training.drafts

    @property
    def searches_by_model(self) -> bool:
        return self.discover is not None and self.discover.search == "anthropic"

    @property
    def actor_label(self) -> str:
        """The actor's name for a prompt, without the folder that it may lie in."""
        return PurePosixPath(self.model_for("actor").model).name

    def images_for(self, role: Role) -> int:
        """The most images in one prompt of the author or the reviewer."""
        return self.authoring.images if all(each.reads_images for each in self.models_behind(role).values()) else 0

    def cohort(self, cohort: Cohort) -> tuple[Task, ...]:
        return tuple(task for task in self.tasks if task.cohort == cohort)

    def with_given(self, **given: object) -> Self:
        return self.model_copy(update={"given": self.given.model_copy(update=given)})

    def task(self, task_id: str) -> Task:
        return next(task for task in self.tasks if task.id == task_id)

    def model_name(self, role: Role) -> str:
        actor = self.roles.actor or next(iter(self.models))
        author = self.roles.author or actor
        # For traffic the environment's model is the judge, which should be a strong one.
        is_actors = role == "actor" or (role == "environment" and not self.traffic_task)
        return getattr(self.roles, role) or (actor if is_actors else author)

    def model_for(self, role: Role) -> ModelConfig:
        return self.models[self.model_name(role)]

    def model_named(self, name: str) -> ModelConfig:
        """The model that an agent or a harness names: its table, or else the actor's service under that name."""
        key = table_named(name, self.models)
        return self.models[key] if key else self.model_for("actor").at_same_service(name)

    def team_for(self, role: Role) -> SavedTeam | None:
        return self.given.teams.get(self.model_name(role))

    def models_behind(self, role: Role) -> dict[str, ModelConfig]:
        """The model that has this role, or the models of the team that has it."""
        if (team := self.team_for(role)) is None:
            return {self.model_name(role): self.model_for(role)}
        return {self.name_in_team(self.model_name(role), name): config for name, config in team.roster.models.items()}

    def name_in_team(self, team: str, model: str) -> str:
        return model if model in self.models else f"{team}.{model}"

    def calls_per_answer(self, role: Role) -> float:
        return team.calls if (team := self.team_for(role)) else 1

    def models_in_use(self) -> dict[str, ModelConfig]:
        roles: list[Role] = ["actor", "author", "reviewer", "environment"]
        roles = ["actor", "environment"] if self.training.goal == "cost" and self.discover is None else roles
        roles += ["searcher"] if self.searches_by_model else []
        others = [member.model for member in self.members.values()] + [*filter(None, [self.conductor.model])]
        others += self.pool if self.profiles_pool else ()
        found = {name: config for role in roles for name, config in self.models_behind(role).items()}
        return found | {name: self.models[name] for name in others if self.models[name].provider != "team"}

    def key_variables(self) -> list[str]:
        """The variables that hold keys for any of its models, in use or not."""
        tables = [self.models, *(team.roster.models for team in self.given.teams.values())]
        return sorted({name for models in tables for config in models.values() for name in key_variables(config)})

    def agent_for(self, task: Task) -> AgentConfig:
        return self.agent.model_copy(update=task.agent.model_dump(exclude_none=True))
