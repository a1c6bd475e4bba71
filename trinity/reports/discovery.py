"""The figures of a run's search for tasks."""

from trinity.core.data import CamelCaseRecord
from trinity.ledger.records.discovery import SearchStatus


class Discovery(CamelCaseRecord):
    topic: str
    rounds: int
    turns: int
    searches: int
    sources_captured: int
    sources_skipped: int
    tasks_found: int
    tasks_rejected: int
    tasks_runnable: int
    #: Among the runnable.
    tasks_unseen: int
    #: In the library.
    quotes_verified: int
    quotes_refused: int
    gaps: list[str]
    coverage_gaps: list[str]

    @property
    def sentence(self) -> str:
        return (
            f"{self.tasks_found} tasks found ({self.tasks_rejected} more rejected), {self.quotes_verified} quotes "
            f"verified ({self.quotes_refused} refused), {self.tasks_runnable} tasks runnable ({self.tasks_unseen} of "
            f"them unseen); from {self.sources_captured} sources ({self.sources_skipped} skipped)."
        )


def discovery_of(status: SearchStatus | None) -> Discovery | None:
    if status is None or (library := status.library) is None:
        return None
    return Discovery(
        topic=library.topic,
        rounds=library.rounds,
        turns=status.turns,
        searches=status.searches,
        sources_captured=len(library.captures),
        sources_skipped=len(library.skipped.keys() - library.captures.keys()),
        tasks_found=len(library.tasks),
        tasks_rejected=len(library.rejected),
        tasks_runnable=len(library.runnable),
        tasks_unseen=sum(task.cohort == "unseen" for task in library.runnable),
        quotes_verified=library.quotes_verified,
        quotes_refused=library.quotes_refused,
        gaps=library.shortfalls(),
        coverage_gaps=[*library.coverage_gaps],
    )
