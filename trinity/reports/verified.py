"""The verified runs that every report is made from, and typed access to what their stages stored."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from duckdb import DuckDBPyConnection

from trinity.config.project import Project
from trinity.core.data import Record
from trinity.harness.export import Export
from trinity.harness.module import BARE, Site
from trinity.harness.router import Routing
from trinity.ledger import run as runs
from trinity.ledger.query import snapshot, with_memory_limit
from trinity.ledger.reader import reading
from trinity.ledger.records import Stop
from trinity.ledger.records.discovery import Handoff, Judge
from trinity.ledger.records.episodes import Analysis, Exploration
from trinity.ledger.records.results import Results, SealedTestUse, setup_of, training_of
from trinity.ledger.records.training import Training
from trinity.ledger.verify import Inspection

R = TypeVar("R", bound=Record)


@dataclass
class VerifiedRun:
    #: Its folder, as the user named it.
    name: str
    stages: dict[str, Inspection]

    def output(self, stage: str, shape: type[R]) -> R | None:
        """The result of a stage, or None unless the stage is sealed."""
        found = self.stages.get(stage)
        return shape.model_validate_json(runs.output_of(found)) if found and found.sealed else None

    def folders(self, *stages: str) -> list[Path]:
        """The folders of those of these stages that the run has, or of all its stages."""
        return [stage.folder for name, stage in self.stages.items() if name in stages or not stages]

    def training_events(self, kind: str, shape: type[R]) -> Iterator[tuple[str, R]]:
        """The train stage's events of one kind, each with its address."""
        if stage := self.stages.get("train"):
            with reading(stage.folder) as ledger:
                for payload in ledger.payloads(kind, stage.begun_at):
                    yield payload.pop("address"), shape.model_validate(payload)

    @cached_property
    def test(self) -> Inspection | None:
        """The stage that took the sealed test, once it is sealed."""
        return next((stage for name, stage in self.stages.items() if name in runs.TESTS and stage.sealed), None)

    @cached_property
    def stop(self) -> Stop | None:
        """Why its unfinished stage ended. None if it has none, or that is still running or was killed."""
        for stage in (stage for stage in self.stages.values() if not stage.sealed):
            with reading(stage.folder) as ledger:
                for last in (each for kind in ("stop", "halt") for each in ledger.payloads(kind, stage.events - 1)):
                    return Stop(cause=last.get("cause", "error"), text=last["text"])
        return None

    @cached_property
    def results(self) -> Results:
        return Results.model_validate_json(runs.output_of(self.test)) if self.test else Results(tasks=())

    @cached_property
    def training(self) -> Training | None:
        return self.output("train", Training)

    @cached_property
    def sites(self) -> dict[str, tuple[Site, ...]]:
        """By task, the call sites of the user's own agent."""
        has_own_agent = self.project and any(task.has_own_agent for task in self.project.tasks)
        exploration = self.output("explore", Exploration) if has_own_agent else None
        return exploration.sites if exploration else {}

    @cached_property
    def judge(self) -> Judge | None:
        """The judge that grades its test, if one does."""
        handoff = self.output("discover", Handoff) if self.project and self.project.traffic_task else None
        return handoff.judges.test if handoff and handoff.judges else None

    @cached_property
    def analysis(self) -> Analysis | None:
        return self.output("analyse", Analysis)

    @cached_property
    def routing(self) -> Routing | None:
        """The harnesses that it trained, or those of the export that it evaluated."""
        if self.training:
            return self.training.routing
        export = self.project and "evaluate" in self.stages and self.project.given.export
        return Export.model_validate(export).routing if export else None

    @cached_property
    def project(self) -> Project | None:
        """The project as the last sealed stage had it."""
        seals = [stage.seal for stage in [*self.stages.values(), self.test] if stage and stage.seal]
        return Project.model_validate(seals[-1].project) if seals else None

    @property
    def test_use(self) -> SealedTestUse | None:
        """The training, set-up and cases that its sealed test used."""
        if self.test is None or self.project is None or self.routing is None:
            return None
        played = {task.task: task.played for task in self.results.tasks}
        setup = setup_of(self.project, self.results.plans, played, self.training.own_agent if self.training else None)
        cases = tuple(pair.case for task in self.results.tasks for pair in task.pairs)
        return SealedTestUse(training=training_of(self.routing), setup=setup, cases=cases)

    def trained_arms(self, played: Iterable[tuple[str, str]]) -> dict[str, str]:
        """The hash of each task's trained harness, given the task and the harness of each test episode.

        The earliest results do not hold that hash. There it is the only harness that played besides the bare one.
        """
        other = {task: harness for task, harness in played if harness != BARE}
        return {task.task: task.played or other.get(task.task, BARE) for task in self.results.tasks}


@contextlib.contextmanager
def verified_runs(folders: Sequence[Path]) -> Iterator[list[VerifiedRun]]:
    """Open and verify the runs. One that is still being written is read from a snapshot."""
    distinct = {folder.resolve(): folder for folder in folders}.values()
    with contextlib.ExitStack() as stack:
        snapshots = {str(folder): stack.enter_context(snapshot(folder)) for folder in distinct}
        yield [VerifiedRun(name, each.verified()) for name, each in snapshots.items()]


def made_by_optimize(project: Project) -> bool:
    """Only `trinity.optimize` makes a project in which the `agent` driver has no options."""
    return any(task.has_own_agent and not task.options for task in project.tasks)


def select(connection: DuckDBPyConnection, shape: type[R], rows: str) -> list[R]:
    """Select a record's fields from the columns of the same names. `rows` is the query from its FROM on."""
    found = with_memory_limit(connection, f"SELECT {', '.join(shape.model_fields)} {rows}")
    return [shape.model_validate(dict(zip(shape.model_fields, row, strict=True))) for row in found]
