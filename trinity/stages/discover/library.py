"""What a search for tasks has found."""

from typing import Literal

from trinity.adapters.catalogue import CatalogueTask
from trinity.config.task import Cohort
from trinity.core.data import Record

ASPECTS = ("inputs", "outputs", "actions", "success")


class SourceQuote(Record):
    """The capture's own words, never the model's copy of them."""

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
    text: str
    quote: SourceQuote


class Specification(Record):
    id: str
    name: str
    benchmark: str
    #: One for each of ASPECTS.
    claims: dict[str, Claim]
    #: The reviewer found that its sources present it as part of a public benchmark or environment.
    published: bool = False


class RejectedTask(Record):
    name: str
    place: str
    reason: str


class TaskDirection(Record):
    name: str
    definition: str


class LibraryTask(Specification):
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
