"""What a user can do to a run between its stages: steer the search for tasks, or read what training would get."""

import contextlib
from pathlib import Path
from typing import Literal

from trinity.config.tables import TrainingConfig
from trinity.config.task import Task
from trinity.core.data import JsonObject, Record, readable
from trinity.core.errors import BadInput
from trinity.core.files import write_new
from trinity.core.model import Address
from trinity.core.notices import NEW_FOLDER, PROJECT, Command
from trinity.ledger import run as runs
from trinity.ledger.journal import Artifacts, Journal
from trinity.ledger.records.discovery import BUDGET, Handoff, SearchStatus, require_search_status
from trinity.ledger.records.episodes import Analysis
from trinity.ledger.writer import Writer
from trinity.runtime.host import Host
from trinity.stages.pipeline import preflight
from trinity.stages.pipeline.run import mark_head
from trinity.stages.pipeline.settings import fingerprints, require_unchanged, settings_of, take_discovered
from trinity.stages.pipeline.stages import before


async def raise_budget(run: Path, amounts: dict[str, int]) -> None:
    """Raise the search's budget. A sealed search is reopened, so that it can continue."""
    runs.require_run(run)
    with runs.locked(run):
        standing = require_search_status(runs.verified(run), run)
        for name in BUDGET:
            if amounts.get(name, now := getattr(standing.terms, name)) < now:
                raise BadInput(f"--{name} is the new total, and cannot be less than the {now} in force.")
        await _order(standing, run, {**amounts})


async def order_split(host: Host, run: Path, source: Path | None, orders: JsonObject) -> None:
    runs.require_run(source or run)
    settings = settings_of("discover", host.project, await fingerprints(host))
    with runs.locked(run):
        standing = require_search_status(runs.verified(source or run), source or run)
        require_unchanged(standing.stage, settings)
        if source is not None:
            runs.adopt(standing.stage, run)
            standing = require_search_status(runs.verified(run), run)
        await _order(standing, run, orders)


async def _order(standing: SearchStatus, run: Path, orders: JsonObject) -> None:
    if later := [name for name in runs.stages_in(run) if name != "discover"]:
        raise BadInput(
            f"The {later[0]} stage of {run} rests on its tasks as they are. To change them without paying for the "
            "search again: ",
            Command("discover split", PROJECT, source=run, out=NEW_FOLDER),
        )
    runs.unseal(standing.stage)
    async with contextlib.aclosing(Writer.open(standing.stage.folder)) as ledger:
        journal, address = Journal(ledger.events("orders"), Artifacts(), ledger), Address("discover")
        await journal.record("orders", address, (journal.find("orders", address) or {}) | orders)
        await journal.record("terms", address, standing.terms.as_json() | orders)
        mark_head(standing.stage.folder, ledger, sealed=False)


def start_anew(run: Path) -> Path | None:
    """Move the run's stages aside, and return their new folder. None if there were none."""
    if not runs.stages_in(run):
        return None
    with runs.locked(run):
        return runs.set_aside(run)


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
        require_unchanged(found[name], settings_of(name, project, drivers))
    handoff = Handoff.model_validate_json(runs.output_of(found["discover"]))
    await take_discovered(host, handoff, found["discover"])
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
