"""A user's changes to a search for tasks: more budget, another split, or a new start."""

import contextlib
from pathlib import Path

from trinity.core.data import JsonObject
from trinity.core.errors import BadInput
from trinity.core.model import Address
from trinity.core.notices import NEW_FOLDER, PROJECT, Command
from trinity.ledger import run as runs
from trinity.ledger.journal import Artifacts, Journal
from trinity.ledger.records.discovery import BUDGET, SearchStatus, require_standing
from trinity.ledger.writer import Writer
from trinity.runtime.host import Host
from trinity.stages.pipeline import preflight
from trinity.stages.pipeline.run import mark_head
from trinity.stages.pipeline.settings import fingerprints, settings_of


async def raise_budget(run: Path, amounts: dict[str, int]) -> None:
    """Raise the search's budget. A sealed search is reopened, so that it can continue."""
    runs.require_run(run)
    with runs.locked(run):
        standing = require_standing(runs.verified(run), run)
        for name in BUDGET:
            if amounts.get(name, now := getattr(standing.terms, name)) < now:
                raise BadInput(f"--{name} is the new total, and cannot be less than the {now} in force.")
        await _order(standing, run, {**amounts})


async def order_split(host: Host, run: Path, source: Path | None, orders: JsonObject) -> None:
    runs.require_run(source or run)
    settings = settings_of("discover", host.project, await fingerprints(host))
    with runs.locked(run):
        standing = require_standing(runs.verified(source or run), source or run)
        preflight.require_unchanged(standing.stage, settings)
        if source is not None:
            runs.adopt(standing.stage, run)
            standing = require_standing(runs.verified(run), run)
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
