"""The verified runs that a report is made from."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from trinity.config.project import Project
from trinity.harness.export import Export
from trinity.harness.module import BARE
from trinity.harness.router import Routing
from trinity.ledger import run as runs
from trinity.ledger.records.episodes import Analysis
from trinity.ledger.records.results import Results, SealedTestUse, setup_of, training_of
from trinity.ledger.records.training import Training
from trinity.ledger.snapshot import snapshot
from trinity.ledger.verify import Inspection


@dataclass
class VerifiedRun:
    #: As the user named it.
    name: str
    stages: dict[str, Inspection]

    @cached_property
    def test(self) -> Inspection | None:
        """The stage that took the sealed test, once it is sealed."""
        return next(
            (self.stages[name] for name in runs.TESTS if name in self.stages and self.stages[name].sealed), None
        )

    @cached_property
    def results(self) -> Results:
        return Results.model_validate_json(runs.output_of(self.test)) if self.test else Results(tasks=())

    @cached_property
    def training(self) -> Training | None:
        return Training.model_validate_json(output) if (output := self.output("train")) else None

    @cached_property
    def analysis(self) -> Analysis | None:
        return Analysis.model_validate_json(output) if (output := self.output("analyse")) else None

    @cached_property
    def routing(self) -> Routing | None:
        """The harnesses that it trained, or those of the export that it evaluated."""
        if self.training:
            return self.training.routing
        export = self.project and "evaluate" in self.stages and self.project.given.export
        return Export.model_validate(export).routing if export else None

    @cached_property
    def project(self) -> Project | None:
        """As the last sealed stage had it."""
        seals = [stage.seal for stage in [*self.stages.values(), self.test] if stage and stage.seal]
        return Project.model_validate(seals[-1].project) if seals else None

    @property
    def is_optimized(self) -> bool:
        """Whether `trinity.optimize` made it. Only there does the `agent` driver have no options."""
        return self.project is not None and any(task.has_own_agent and not task.options for task in self.project.tasks)

    def trained_arms(self, played: Iterable[tuple[str, str]]) -> dict[str, str]:
        """Return each task's trained harness hash. If the results lack it, it is the only one `played` besides bare."""
        other = {task: harness for task, harness in played if harness != BARE}
        return {task.task: task.played or other.get(task.task, BARE) for task in self.results.tasks}

    @property
    def test_use(self) -> SealedTestUse | None:
        """The training, setup and cases that its sealed test used."""
        if self.test is None or self.test.seal is None or self.routing is None:
            return None
        project, tasks = Project.model_validate(self.test.seal.project), self.results.tasks
        setup = setup_of(
            project,
            self.results.plans,
            {task.task: task.played for task in tasks},
            self.training.own_agent if self.training else None,
        )
        cases = tuple(pair.case for task in tasks for pair in task.pairs)
        return SealedTestUse(training=training_of(self.routing), setup=setup, cases=cases)

    def output(self, stage: str) -> bytes | None:
        return runs.output_of(self.stages[stage]) if stage in self.stages and self.stages[stage].sealed else None

    def folders(self, *stages: str) -> list[Path]:
        return [stage.folder for name, stage in self.stages.items() if name in stages or not stages]


@contextlib.contextmanager
def verified_runs(folders: Sequence[Path]) -> Iterator[list[VerifiedRun]]:
    """Open and verify the runs. One that is still being written is read from a snapshot."""
    distinct = {folder.resolve(): folder for folder in folders}.values()
    with contextlib.ExitStack() as stack:
        snapshots = {str(folder): stack.enter_context(snapshot(folder)) for folder in distinct}
        yield [VerifiedRun(name, each.verified()) for name, each in snapshots.items()]
