"""Giving a sealed search more budget.

The stages after it are parked while it goes on. Each then begins again in its own ledger, so that no episode is paid
for twice and the cap still counts them. A kill between any two steps leaves a run that the same command completes.
"""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from trinity.config.project import Project
from trinity.ledger import run as runs
from trinity.ledger.chain import Begin, Head, write_head
from trinity.ledger.folders import is_stage
from trinity.ledger.records.training import Training
from trinity.ledger.verify import Inspection, inspect
from trinity.ledger.writer import Writer
from trinity.stages.pipeline.stages import before
from trinity.stages.train.legs import is_raised


def has_more_budget(project: Project, train: Inspection | None) -> bool:
    if train is None or train.seal is None or project.training.max_episodes is None:
        return False
    search = Training.model_validate_json(runs.output_of(train)).search
    earlier = Project.model_validate(train.seal.project).training.max_episodes
    return search is not None and is_raised(project.training.max_episodes, earlier, search.episodes)


def reopen(run: Path, found: Mapping[str, Inspection]) -> Path:
    """Unseal the train stage. Returns the folder that keeps a copy of the run as it was."""
    copy = runs.keep_copy(run, found.values())
    for name in (name for name in reversed([*found]) if "train" in before(name)):
        runs.move(run / name, runs.parking_of(run / name))
    runs.unseal(found["train"])
    return copy


async def bring_back(folder: Path, begin: Begin) -> Inspection:
    """Begin a parked stage again, on its new inputs, and move it back into its run."""
    # The user's files may have kept the folder, after the ledger that was parked there had left it.
    if is_stage(parked := runs.parking_of(folder)):
        runs.unseal(runs.intact(parked))
    async with contextlib.aclosing(Writer.open(parked)) as ledger:
        ledger.append("begin", begin.as_json())
        await ledger.commit()
    runs.move(parked, folder)
    write_head(folder, Head(events=ledger.head[0], hash=ledger.head[1], sealed=False))
    return inspect(folder)
