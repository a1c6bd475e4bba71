"""What training would start from, written out for a person to read before paying for it."""

from pathlib import Path
from typing import Literal

from trinity.config.tables import TrainingConfig
from trinity.config.task import Task
from trinity.core.data import JsonObject, Record, readable
from trinity.core.files import write_new
from trinity.ledger import run as runs
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.episodes import Analysis
from trinity.runtime.host import Host
from trinity.stages.pipeline import preflight
from trinity.stages.pipeline.settings import fingerprints, settings_of, take_discovered
from trinity.stages.pipeline.stages import before


class TrainingConfiguration(Record):
    version: Literal[1] = 1
    #: The head hash of each stage that training reads.
    inputs: dict[str, str]
    seed: int
    actor: JsonObject
    author: JsonObject
    training: TrainingConfig
    tasks: tuple[Task, ...]
    #: For each training task, the number of cases in each pool.
    pools: dict[str, dict[str, int]]
    analysis: Analysis


async def prepare(host: Host, source: Path, file: Path) -> None:
    found = preflight.sealed_inputs("train", source)
    project = host.project
    drivers = await fingerprints(host)
    for name in before("train"):
        preflight.require_unchanged(found[name], settings_of(name, project, drivers))
    handoff = Handoff.model_validate_json(runs.output_of(found["discover"]))
    await take_discovered(host, handoff)
    tasks = host.project.cohort("train")
    configuration = TrainingConfiguration(
        inputs={name: stage.head for name, stage in found.items()},
        seed=project.seed,
        actor=project.model_for("actor").identity(),
        author=project.model_for("author").identity(),
        training=project.training,
        tasks=tasks,
        pools={task.id: {pool: len(cases) for pool, cases in handoff.pools[task.id]} for task in tasks},
        analysis=Analysis.model_validate_json(runs.output_of(found["analyse"])),
    )
    write_new(file, readable(configuration), "--out")
