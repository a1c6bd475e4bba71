"""The tables of a project file that tune a run."""

import math
import os
import re
from typing import Annotated, Literal, Self

from pydantic import Field, StrictBool, field_validator, model_validator

from trinity.config import Count, PathText, Seconds, Section, plain_url
from trinity.config.task import Task
from trinity.core.data import JsonObject

_GATE_SETTINGS = ("iterations", "gate_pairs", "gate_wealth", "module_attempts")
_SEARCH_SETTINGS = ("max_episodes", "max_proposals", "token_price", "budget_price", "drafts", "proposer")
DRAFTS = 3
DEFAULT_MAX_USD, DEFAULT_MARGIN = 10.0, 0.02
Goal = Literal["score", "cost"]
ArmName = Literal["random", "oracle", "skills-only", "modules-only", "ablations", "equal-tokens"]


class RolesConfig(Section):
    actor: str | None = None
    """The frozen model. It must be named if there are several."""
    author: str | None = None
    """Reads failures and proposes changes. By default, the actor."""
    reviewer: str | None = None
    """Checks the author's work. By default, the author."""
    searcher: str | None = None
    """Runs Anthropic's web search. By default, the author."""
    environment: str | None = None
    """Plays a simulated user or a judge. By default, the actor."""


class Limits(Section):
    max_usd: float | Literal["unlimited"] | None = None
    """The cap in dollars, which is 10 unless you set it. `"unlimited"` lifts it."""
    max_calls: int | None = Field(default=None, strict=True, ge=0)
    """The cap in calls."""
    concurrency: int = Field(default=16, strict=True, ge=1, le=1024)
    """How many episodes, and how many calls, run at once."""
    driver_seconds: Seconds = 60
    """The time limit for one call to a driver, or for your agent's work between two requests."""
    module_seconds: Seconds = 10
    """The time limit for one call to a module or a coded world."""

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
        """The cap in dollars, whether the user's or the default. None is unlimited."""
        return DEFAULT_MAX_USD if self.max_usd is None else None if self.max_usd == "unlimited" else self.max_usd

    @property
    def chosen_usd_cap(self) -> float | None:
        """The cap in dollars, if the user set it."""
        return None if self.max_usd is None else self.usd_cap


class Dask(Section):
    scheduler: str
    """The address of a Dask scheduler."""

    @field_validator("scheduler")
    @classmethod
    def _address(cls, address: str) -> str:
        if not re.fullmatch(r"((tcp|tls)://)?([\w.-]+|\[[0-9a-fA-F:]+\]):\d{1,5}", address):
            raise ValueError('must be an address such as "tcp://10.0.0.5:8786"')
        return address


class ExplorationConfig(Section):
    episodes: Count = 5
    """Practice cases for each task."""


class Authoring(Section):
    """How much the author reads and writes in one call."""

    max_tokens: Count = 16_384
    """The longest reply of the author or the reviewer."""
    evidence_chars: int = Field(default=12_000, strict=True, ge=200, le=1_000_000)
    """About how much of the episodes one prompt shows."""
    text_chars: int = Field(default=300, strict=True, ge=20, le=10_000)
    """The longest description of a behaviour or a capability."""
    behaviours: int = Field(default=3, strict=True, ge=1, le=20)
    """The most failing behaviours named for one task."""
    capabilities: int = Field(default=6, strict=True, ge=1, le=20)
    """The most capabilities in the tree."""
    proposers: int = Field(default=3, strict=True, ge=1, le=10)
    """How many lists of capabilities are proposed and then merged."""
    review_rounds: int = Field(default=2, strict=True, ge=0, le=10)
    """The most rounds of reviewing that list."""
    images: int = Field(default=4, strict=True, ge=0, le=20)
    """The most images in one prompt."""
    code: StrictBool | None = None
    """Whether the author writes code. By default it does, unless its provider is `local`."""
    code_chars: int = Field(default=20_000, strict=True, ge=200, le=200_000)
    """The longest source of a world or a module."""
    reading_tokens: int = Field(default=40_000, strict=True, ge=1000, le=1_000_000, exclude_if=lambda n: n == 40_000)
    """How much the author may read for one proposal."""


class TrainingConfig(Section):
    iterations: int = Field(default=4, strict=True, ge=0, le=100)
    """For `sequential` and `paper`: the turns of each node."""
    protocol: Literal["search", "sequential", "paper"] = "search"
    """The way of training."""
    # These are left out at their defaults, so that the settings of runs that began without them still compare equal.
    goal: Goal = Field(default="score", exclude_if=lambda goal: goal == "score")
    """Raise the score, or cut the cost and keep the score."""
    margin: float = Field(default=DEFAULT_MARGIN, strict=True, exclude_if=lambda margin: margin == DEFAULT_MARGIN)
    """For the goal `cost`: the share of the score that may be lost."""
    coordinator: bool = Field(default=False, strict=True, exclude_if=lambda evolves: not evolves)
    """For the goal `cost`: also evolve a coordinator. On recorded replies it saved no more than cascades."""
    max_episodes: Count | None = Field(default=None, exclude_if=lambda count: count is None)
    """The budget of exploration and training. By default it follows a cap that you set, or else is 500 a task."""
    max_proposals: int | None = Field(default=None, strict=True, ge=1, le=1000, exclude_if=lambda count: count is None)
    """By default there is one proposal for every 18 episodes."""
    token_price: float = Field(default=1, strict=True, ge=0, le=100, exclude_if=lambda points: points == 1)
    """The points that a candidate must gain for each doubling of the tokens."""
    budget_price: float = Field(default=5, strict=True, ge=0, le=100, exclude_if=lambda points: points == 5)
    """The points that the whole budget must gain. The search stops once it gains more slowly."""
    drafts: int | None = Field(default=None, strict=True, ge=0, le=16, exclude_if=lambda count: count is None)
    """How many whole harnesses the search begins with. By default 3, if the author writes code."""
    proposer: PathText | None = Field(default=None, exclude_if=lambda name: name is None)
    """Your own function in the author's place, such as `"./mine.py:propose"`."""
    starters: StrictBool = True
    """Whether the ready-made modules are on offer."""
    start_from: str | None = None
    """The export that you run today. Training starts from it, and the test is against it."""
    worlds: Literal["any", "cases", "tuned", "coded"] = "any"
    """The kind of world that may be built. `"cases"` lets model-written cases reach your own agent or driver."""
    worlds_first: StrictBool = False
    """Build a world before the first proposal."""
    episodes: Count = 5
    """Training episodes in each tuned or coded world."""
    world_attempts: int = Field(default=5, strict=True, ge=0, le=20)
    """The most versions tried for one world. With 0, none is built."""
    module_attempts: int = Field(default=3, strict=True, ge=1, le=20)
    """For `sequential` and `paper`: the most proposals in one turn."""
    gate_pairs: int = Field(default=40, strict=True, ge=1, le=10_000)
    """For `sequential`: the most pairs of episodes that judge one change."""
    gate_wealth: float = Field(default=10, strict=True, gt=1)
    """For `sequential`: a useless change is kept at most once in this many times."""

    @property
    def allowed_loss(self) -> float | None:
        """The margin, where the goal is cost."""
        return self.margin if self.goal == "cost" else None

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
    def _fits_goal(self) -> Self:
        if not 0.005 <= self.margin <= 0.5:
            raise ValueError("margin must be a share of the score from 0.005 to 0.5; for two points, give 0.02")
        if self.goal == "score" and self.margin != DEFAULT_MARGIN:
            raise ValueError('margin needs goal = "cost"')
        if self.goal == "cost" and (self.protocol != "search" or self.proposer):
            raise ValueError('goal = "cost" has a method of its own, and takes neither a protocol nor a proposer')
        return self

    @model_validator(mode="after")
    def _gate_can_open(self) -> Self:
        if 1.5 ** min(self.gate_pairs, 1000) < self.gate_wealth:
            raise ValueError("no change could ever be kept; raise gate_pairs or lower gate_wealth")
        return self


class Evaluation(Section):
    instances: Count = 40
    """Test cases for each task. With the goal `cost`, the default is as many as the margin needs."""
    skills: StrictBool | None = None
    """Whether the author adds a note on using each task's harness. The search adds none by default."""
    arms: tuple[ArmName, ...] = ()
    """Further agents to test on the same cases."""


Quota = Annotated[int, Field(strict=True, ge=0, le=1_000_000)]
_SEARCH_VARIABLE = "TRINITY_WEB_SEARCH"


class Discover(Section):
    """Where discovery searches for tasks, and how much it may search, fetch and read."""

    topic: str = Field(max_length=1000, pattern=r"\S")
    """What the tasks should be about."""
    search: Literal["folder", "searxng", "anthropic"]
    """Where to search, unless `url`, `folder` or the variable `TRINITY_WEB_SEARCH` says so."""
    folder: str = Field(default="documents", pattern=r"^[^\x00]+$")
    """A folder of PDF, HTML, Markdown and text files."""
    url: str | None = None
    """A SearXNG instance that answers in JSON."""
    drivers: tuple[str, ...] | None = None
    """The drivers whose catalogues are matched. By default, all that are installed."""
    unseen_fraction: float = Field(default=18 / 46, strict=True, gt=0, lt=1)
    """The share of tasks that is kept out of training."""
    accept_gaps: StrictBool = False
    """Go on even if too few tasks can be kept out."""
    action_budget: Count | None = None
    """The most steps for a discovered task, in place of its own."""

    turns: Quota = 500
    """The most calls to models."""
    searches: Quota = 60
    """The most searches."""
    rounds: int = Field(default=3, strict=True, ge=1, le=100)
    """The most rounds of searching."""

    areas: int = Field(default=6, strict=True, ge=1, le=30)
    """The most areas that the topic is divided into."""
    queries: int = Field(default=2, strict=True, ge=1, le=10)
    """Queries for each area."""
    results: int = Field(default=5, strict=True, ge=1, le=20)
    """Pages captured for each query."""
    passages: int = Field(default=6, strict=True, ge=1, le=30)
    """Passages in one prompt."""
    passage_chars: int = Field(default=2500, strict=True, ge=200, le=50_000)
    """The length of a passage."""
    tasks_per_round: int = Field(default=40, strict=True, ge=1, le=200)
    """The most tasks specified in one round."""
    revisions: int = Field(default=1, strict=True, ge=0, le=5)
    """How often a returned specification is tried again."""

    allow_private: tuple[str, ...] = ()
    """Hosts that may be fetched although their address is private."""
    fetch_seconds: Seconds = 30
    """The time limit for fetching one page."""
    fetch_delay: float = Field(default=1, strict=True, ge=0, le=600)
    """Seconds between requests to one host."""
    redirects: int = Field(default=5, strict=True, ge=0, le=20)
    """The most redirects for one page."""
    source_mb: float = Field(default=30, strict=True, gt=0, le=200)
    """The size of the largest file."""
    pdf_pages: Count = 1000
    """The most pages read of one PDF."""

    @model_validator(mode="before")
    @classmethod
    def _choose_search(cls, table: object) -> object:
        if not isinstance(table, dict) or "search" in table:
            return table
        if "url" in table or "folder" in table:
            return table | {"search": "searxng" if "url" in table else "folder"}
        chosen = os.environ.get(_SEARCH_VARIABLE, "").strip()
        if chosen.lower().startswith(("http://", "https://")):
            return table | {"search": "searxng", "url": chosen}
        if chosen.lower() in ("anthropic", "1", "true", "on"):
            return table | {"search": "anthropic"}
        if chosen.lower() in ("", "folder", "0", "false", "off"):
            return table | {"search": "folder"}
        raise ValueError(
            f'the variable {_SEARCH_VARIABLE} must be "anthropic", "folder" or the URL of a SearXNG instance'
        )

    _plain_url = field_validator("url")(plain_url)

    @field_validator("allow_private")
    @classmethod
    def _hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        if any("/" in host or "*" in host or not host.strip() for host in hosts):
            raise ValueError('must list hosts as they stand in a URL, such as ["wiki.example", "127.0.0.1:8000"]')
        return tuple(host.strip().lower() for host in hosts)

    @model_validator(mode="after")
    def _has_its_address(self) -> Self:
        if (self.url is None) == (self.search == "searxng"):
            raise ValueError('url and search = "searxng" go together, as in url = "http://127.0.0.1:8888"')
        return self

    @property
    def source_bytes(self) -> int:
        return int(self.source_mb * 1_000_000)

    def identity(self) -> JsonObject:
        """The settings that a resumed run must keep. The budget, the drivers and the rules of fetching may change."""
        deciding = {"topic", "search", "unseen_fraction", "action_budget", "areas", "queries", "results", "passages"}
        return self.model_dump(mode="json", include=deciding | {"passage_chars", "tasks_per_round", "revisions"})
