"""Giving a run its traffic: the cases that it first read, or else new ones, and the export that is deployed."""

import re
from pathlib import Path

from trinity.adapters.loading import load_user_code, read_options
from trinity.config.task import Task
from trinity.core.data import Record, digest
from trinity.core.errors import BadInput
from trinity.core.secrets import record_without_keys
from trinity.harness.export import Export, baseline_of, starting_from
from trinity.harness.module import BARE
from trinity.ledger import run as runs
from trinity.ledger.chain import read_head
from trinity.ledger.reader import reading
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.verify import Inspection, inspect
from trinity.runtime.host import Host
from trinity.stages.pipeline.edits import has_more_budget
from trinity.stages.pipeline.exports import export_of
from trinity.stages.traffic.driver import TrafficDriver
from trinity.stages.traffic.judges import require_labels
from trinity.stages.traffic.reading import Traffic
from trinity.stages.traffic.sample import SampleTerms, TrafficSample, case_id, sample_of

_ROUND = re.compile(r"round-(\d+)")


class TrafficOptions(Record):
    """Recorded calls, each of which is replayed as a case."""

    path: str
    """A recording, or a file or folder of logs or traces."""
    score: str | None = None
    """A scorer such as `"./score.py:score"`, in place of the recorded feedback."""


def next_round_in(folder: Path) -> Path:
    """The folder of the last round if that is unfinished, and otherwise that of a new one."""
    number, last = max(_rounds_in(folder).items(), default=(0, None))
    return last if last and not _is_sealed(last / "route") else folder / f"round-{number + 1}"


def take_traffic(host: Host, run: Path | None = None, *, may_renew: bool = True) -> None:
    """Give the project's task of traffic its driver, if it has such a task. Raises BadInput.

    A recording grows, so a `run` keeps the cases that it first read. With `may_renew`, one that is over or was edited
    reads them anew.
    """
    if (task := host.project.traffic_task) is None:
        return
    options, project = _options_of(host, task), host.project
    terms = SampleTerms(
        source=digest([options.path, task.log_fields, project.given.export]),
        seed=project.seed,
        sites=task.sites or (),
        scoring="your function" if host.score else "today's replies" if project.training.goal == "cost" else None,
        test_cases=project.evaluation.instances,
    )
    number = int(named[1]) if run and (named := _ROUND.fullmatch(run.name)) else 0
    earlier = [each for place, each in _rounds_in(run.parent).items() if place < number] if run and number else []
    found = runs.verified(run) if run else {}
    is_tested = any(stage.sealed for name, stage in found.items() if name in (*runs.TESTS, *runs.COMPARISONS))
    is_over = is_tested and not has_more_budget(project, found.get("train"))
    sample = _sample_in(found.get("discover"))
    if sample is None or (may_renew and (is_over or sample.terms != terms)):
        sample = sample_of(
            Traffic(host.environments.folder / options.path, task.log_fields), terms, _seen(host, earlier)
        )
        if sample.scoring == "a judge":
            require_labels(sample.cases)
    driver = TrafficDriver(record_without_keys(sample), host.score)
    for environments in {each.environments for each in (host, *host.versions.values())}:
        environments.adopt(task, driver)
    if "discover" in found and found["discover"].sealed:
        driver.judges = Handoff.model_validate_json(runs.output_of(found["discover"])).judges
    if not project.given.only_tests:
        _start_from_deployed(host, task, sample.deployed or BARE, earlier)
    if "instances" not in project.evaluation.model_fields_set:
        instances = sum(case["split"] == "test" for case in sample.cases)
        evaluation = project.evaluation.model_copy(update={"instances": instances})
        host.project = host.project.model_copy(update={"evaluation": evaluation})


def _options_of(host: Host, task: Task) -> TrafficOptions:
    options = TrafficOptions(path=host.traffic) if host.traffic else read_options(TrafficOptions, task.options)
    if options.score:
        if not callable(score := load_user_code(options.score, host.environments.folder)):
            raise BadInput('options.score must name a function, such as "./score.py:score".')
        host.score = score
    return options


def _start_from_deployed(host: Host, task: Task, deployed: str, earlier: list[Path]) -> None:
    """If an earlier round made the harness that is deployed, start from that. Otherwise the user has to name it."""
    if deployed in (BARE, baseline_of(host.project, task.id).id):
        return
    for export in (export_of(each) for each in reversed(earlier) if _is_sealed(each / "route")):
        if any(export.served(name).id == deployed for name in export.tasks):
            host.project = starting_from(host.project.with_given(export=None), export)
            return
    if host.project.given.export is None:
        raise BadInput(
            f"tasks[{task.id}]: its latest call was served by the harness {deployed}, which a new one has to beat. "
            "Name that export as start_from."
        )


def _seen(host: Host, earlier: list[Path]) -> set[str]:
    """The names of the cases that the earlier rounds had, and of those that the project's export has seen."""
    samples = (_sample_in(inspect(each / "discover")) for each in earlier if _is_sealed(each / "discover"))
    seen = {case_id(case) for sample in samples if sample for case in sample.cases}
    export = host.project.given.export and Export.model_validate(host.project.given.export)
    return seen.union(export.trained_on, export.tested_on) if export else seen


def _sample_in(discover: Inspection | None) -> TrafficSample | None:
    if discover is None or not discover.sealed:
        return None
    with reading(discover.folder) as ledger:
        names = [each["sample"] for each in ledger.payloads("traffic", discover.begun_at)]
        return TrafficSample.model_validate_json(ledger.artifact(names[-1])) if names else None


def _rounds_in(folder: Path) -> dict[int, Path]:
    return dict(
        sorted((int(named[1]), each) for each in folder.glob("round-*") if (named := _ROUND.fullmatch(each.name)))
    )


def _is_sealed(stage: Path) -> bool:
    return bool((head := read_head(stage)) and head.sealed)
