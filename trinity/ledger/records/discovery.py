"""What the discover stage stores: the library of tasks, and the pools of cases."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

from trinity.adapters.environment import CatalogueTask
from trinity.adapters.playable import Case
from trinity.config.tables import Discover
from trinity.config.task import Cohort, Task
from trinity.core.data import JsonObject, Record, readable
from trinity.core.errors import BadInput, LimitReached
from trinity.core.notices import AGAIN, PROJECT, THIS_RUN, Command
from trinity.core.prompts import render
from trinity.core.text import one_line, printable
from trinity.harness.export import LoggedCase
from trinity.ledger.reader import reading
from trinity.ledger.records.episodes import Episode, Pool, StageOutput
from trinity.ledger.verify import Inspection

ASPECTS = ("inputs", "outputs", "actions", "success")
DATA_FOLDER = "discovered-data"


class SourceQuote(Record):
    """A passage of a source, in the source's own words and never the model's copy of them."""

    text: str
    place: str
    #: The hashes of the file as it was fetched, and of its text, in which the quote runs from `start` to `end`.
    capture: str
    source: str
    start: int
    end: int
    #: The page number, if the source is a PDF.
    page: int | None


class Claim(Record):
    """A statement about a task, with the passage that supports it."""

    text: str
    quote: SourceQuote


class WrittenCode(Record):
    """What the author wrote to make a task runnable, and what the host found when it tried that."""

    #: The source of each part that it wrote. All of them run only in the sandbox.
    code: dict[Literal["converter", "scorer", "driver"], str]
    #: The `dataset` options that it chose.
    options: JsonObject = Field(default_factory=dict)
    #: What it passes to a converter that several tasks share.
    part: str = ""
    #: The most steps of an episode.
    steps: int = 1
    #: Its driver imports a package that is not installed, so it could not be tried.
    lacks_package: bool = False
    #: The hash of each data file that the converter read, by its path or URL.
    files: dict[str, str] = Field(default_factory=dict)
    #: The hash of the converted cases, how many there are, and how many were left out as unusable.
    data: str | None = Field(default=None, pattern="^[0-9a-f]{64}$")
    cases: int = 0
    left_out: int = 0
    #: One converted case, as the reviewer saw it. It is in no pool.
    example: str | None = None
    #: What the check showed, or else why the task cannot be run.
    proof: str | None = None
    problem: str | None = None

    @property
    def path(self) -> str:
        """Where the converted cases are written, from the project's folder."""
        return f"{DATA_FOLDER}/{str(self.data)[:16]}.jsonl"

    @property
    def evidence(self) -> str:
        data = f"{self.cases:,} cases from {', '.join(self.files)}; {self.left_out:,} unusable. " if self.files else ""
        return f"{data}{self.proof or 'It has not passed the check.'}"

    @property
    def label(self) -> str:
        """Such as "model-written options and converter"."""
        *first, last = ["options"] * bool(self.options) + [*self.code]
        return f"model-written {', '.join(first)}{' and ' * bool(first)}{last}"


class Specification(Record):
    """A task as its sources describe it."""

    id: str
    name: str
    benchmark: str
    #: One for each of ASPECTS.
    claims: dict[str, Claim]
    #: The reviewer found that its sources present it as part of a public benchmark or environment.
    published: bool = False
    written: WrittenCode | None = Field(default=None, exclude_if=lambda written: written is None)


class RejectedTask(Record):
    name: str
    place: str
    reason: str


class TaskDirection(Record):
    """A kind of task within the topic. Each is split into training and unseen tasks by itself."""

    name: str
    definition: str


class LibraryTask(Specification):
    """A discovered task, with its place in the split and the driver that was matched to it."""

    direction: str
    #: Its source group, named after the first task id in sort order.
    group: str
    #: The reviewer has checked its source group.
    audited: bool
    cohort: Cohort
    #: "listed" is a task that the project, or an earlier task of the library, already has under another id.
    status: Literal["runnable", "needs-driver", "fails-check", "listed"]
    offer: CatalogueTask | None = None
    problem: str | None = None


class Gap(Record):
    """A direction that has fewer unseen tasks than the split calls for."""

    direction: str
    tasks: int
    wanted: int
    found: int

    def __str__(self) -> str:
        return (
            f"{self.direction}: {self.found} of the {self.wanted} unseen tasks that its {self.tasks} tasks call for. "
            "The others share a source group, are not audited as published, or are needed to train on."
        )


class Library(Record):
    """All that a search for tasks has found."""

    version: Literal[1] = 1
    topic: str
    rounds: int
    unseen_fraction: float
    directions: tuple[TaskDirection, ...]
    tasks: tuple[LibraryTask, ...]
    rejected: tuple[RejectedTask, ...]
    #: How many tasks a sweep named beyond `tasks_per_round`. They wait for the next round.
    waiting: int
    #: Quotes that a model gave and the host did not find.
    quotes_refused: int
    #: The hash of each captured place, and what could not be used or searched, with the reason.
    captures: dict[str, str]
    skipped: dict[str, str]
    gaps: tuple[Gap, ...]
    coverage_gaps: tuple[str, ...]

    @property
    def runnable(self) -> list[LibraryTask]:
        return [task for task in self.tasks if task.status == "runnable"]

    @property
    def quotes_verified(self) -> int:
        return sum(len(task.claims) for task in self.tasks)

    def shortfalls(self) -> list[str]:
        """Return a message for each gap in the split, or one that says that no task was found."""
        return [*map(str, self.gaps)] if self.tasks else ["No task was found and accepted."]


BUDGET = ("turns", "searches", "rounds")


class SearchTerms(Record):
    """The budget of a search for tasks, and how its tasks are to be split."""

    turns: int
    searches: int
    rounds: int
    unseen_fraction: float
    accept_gaps: bool

    @classmethod
    def of(cls, config: Discover, orders: dict[str, Any] | None) -> Self:
        """Merge the project's settings with `orders` from the command line. The larger of two budgets applies."""
        own, given = config.model_dump(include={*cls.model_fields}), orders or {}
        raised = {name: max(own[name], given.get(name, own[name])) for name in (*BUDGET, "accept_gaps")}
        return cls(**raised, unseen_fraction=given.get("unseen_fraction", config.unseen_fraction))

    def spent(self, name: str) -> LimitReached:
        return LimitReached(
            f"The search has spent its {getattr(self, name)} {name}. Raise them with ",
            Command("discover budget", THIS_RUN, **{name: "N"}),
            f", or as discover.{name}, and ",
            AGAIN,
            "; nothing is paid twice. Or go on with the rounds that are complete: ",
            Command("discover split", PROJECT, out=THIS_RUN),
            ".",
        )


@dataclass(frozen=True)
class SearchStatus:
    """How far a search for tasks has come, as its ledger tells."""

    stage: Inspection
    terms: SearchTerms
    turns: int
    searches: int
    #: Rounds begun, whether complete or not.
    rounds: int
    #: The library after the latest complete round.
    library: Library | None


def search_status_of(stage: Inspection | None) -> SearchStatus | None:
    """Return the status of a discover stage's search, or None if there is no stage or it has no search."""
    if stage is None:
        return None
    with reading(stage.folder) as ledger:
        terms = [*ledger.payloads("terms")]
        if not terms:
            return None
        turns = sum(1 for _ in ledger.events("call"))
        searches, rounds = (len([*ledger.payloads(kind, stage.begun_at)]) for kind in ("searching", "round"))
        by_round = {each["address"]: each["library"] for each in ledger.payloads("library", stage.begun_at)}
        library = Library.model_validate_json(ledger.artifact([*by_round.values()][-1])) if by_round else None
    latest = SearchTerms.model_validate({name: terms[-1][name] for name in SearchTerms.model_fields})
    return SearchStatus(stage, latest, turns, searches, rounds, library)


def require_search_status(stages: dict[str, Inspection], run: Path) -> SearchStatus:
    if (status := search_status_of(stages.get("discover"))) is None:
        raise BadInput(
            f"{run} holds no search for tasks. Give its project a [discover] table, and use ", Command("discover"), "."
        )
    return status


class Pools(Record):
    """A task's cases, split by what they may be used for."""

    practice: tuple[Case, ...]
    gate: tuple[Case, ...]
    test: tuple[Case, ...]

    @property
    def disjoint(self) -> bool:
        return not {case.id for case in self.test} & {case.id for case in self.practice + self.gate}

    @property
    def sizes(self) -> str:
        shared = " (the practice cases again)" * bool(self.gate and self.gate == self.practice)
        return f"{len(self.practice)} practice, {len(self.gate)} gate{shared}, {len(self.test)} test"

    def filled(self) -> Self:
        """Fill empty pools from the others, for a task with too few cases. The test pool is the last resort."""
        spare = self.practice or self.gate or self.test
        return self.model_copy(update={"practice": spare, "gate": self.gate or spare, "test": self.test or spare})


class Logs(Record):
    """The episodes that a task's logs recorded before the run."""

    episodes: tuple[Episode, ...]
    #: How many logs were left out because their case is in a gate or test pool.
    withheld: int

    def cases(self) -> list[LoggedCase]:
        return [
            LoggedCase(task=each.task, text=first.text, images=first.images, instance=each.case.instance)
            for each in self.episodes
            if (first := each.steps[0].observation)
        ]


class Judge(Record):
    """How a model is told to grade replies, and how well it then agrees with feedback that it never saw."""

    rubric: str
    labels: int = 0
    #: The shares of those labels that it got right, and that always guessing the commonest one would.
    agreement: float = 0
    guessing: float = 0

    @property
    def record(self) -> str:
        if not self.labels:
            return "compares replies with references, and its agreement with people is not measured"
        return f"agrees with {self.agreement:.0%} of {self.labels} held-out labels (guessing: {self.guessing:.0%})"


class Judges(Record):
    search: Judge
    #: It grades test cases and no others.
    test: Judge


class Handoff(StageOutput):
    """The tasks and their pools of cases, which every later stage reads."""

    #: By task.
    pools: dict[str, Pools]
    #: The discovered tasks that can be run, with the fingerprint of each one's driver.
    tasks: tuple[Task, ...] = ()
    fingerprints: dict[str, str] = Field(default_factory=dict)
    library: Library | None = None
    #: By task.
    logs: dict[str, Logs] = Field(default_factory=dict)

    #: How many test cases of each task were asked for at the split.
    instances: int | None = Field(default=None, exclude_if=lambda count: count is None)

    #: For traffic whose replies a model has to grade.
    judges: Judges | None = Field(default=None, exclude_if=lambda judges: judges is None)

    def files(self) -> dict[str, bytes]:
        tree = {"task-tree.md": tree_text(self.library).encode()} if self.library else {}
        return {"handoff.json": readable(self)} | tree

    def owners(self) -> dict[str, Pool]:
        """Map each case to its pool. For a case in several, practice wins over gate, and gate over test."""
        names: tuple[Pool, ...] = ("test", "gate", "practice")
        return {case.id: name for name in names for pools in self.pools.values() for case in getattr(pools, name)}


def tree_text(library: Library) -> str:
    """The library as an outline in Markdown."""
    return render(__package__, "tree", library=library, plain=_plain, printable=printable) + "\n"


def _plain(text: object) -> str:
    """Put untrusted text on one line, escaped so that Markdown cannot make a link, an image or a tag of it."""
    return re.sub(r"[\\`*_\[\]<>&|#~]", r"\\\g<0>", one_line(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(text))))
