"""The messages between the host and a cluster's workers. All are JSON, and the worker starts each exchange."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal, Protocol

from trinity.core.data import JsonObject, Record
from trinity.runtime.setup import EpisodeSetup

MOST_LOSSES = 6
TOO_MANY_LOSSES = (
    f"One piece of work lost its Dask worker {MOST_LOSSES} times. Look at the workers' logs and memory, "
    "then run the same command to go on."
)

#: Takes a worker's question to the host, and gives the answer.
AskHost = Callable[[dict[str, Any]], Awaitable[Any]]


class WorkerLost(Exception):
    """The worker died with the job unfinished. Every question of the job has been answered by now."""


class DriverRef(Record):
    name: str
    options: JsonObject
    #: The host's fingerprint. A worker with other code or data would measure something else.
    fingerprint: str


class Job(Record):
    release: str
    driver_seconds: float
    module_seconds: float
    #: The names of the variables that hold API keys. A worker redacts their values, if it has any.
    key_variables: tuple[str, ...]
    setup: EpisodeSetup | None = None
    #: An episode's environment: a driver, or the source of a coded world.
    environment: DriverRef | str | None = None

    @property
    def kind(self) -> Literal["episode", "cell"]:
        """A "cell" job holds a sandbox, and asks what to run next until the answer is None."""
        return "cell" if self.setup is None else "episode"


class Cluster(Protocol):
    async def run(self, job: Job, answer: AskHost) -> Any:
        """The job's result. Raises WorkerLost, TechnicalFailure, TrinityError, and whatever `answer` raises."""
