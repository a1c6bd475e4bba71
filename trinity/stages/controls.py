"""What a user may order of a search from outside: more budget, another split, a new start, a test of the connection."""

import contextlib
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from trinity.core.data import JsonObject
from trinity.core.errors import BadInput, TechnicalFailure, TrinityError
from trinity.core.model import Role
from trinity.ledger import run as runs
from trinity.ledger.writer import Writer
from trinity.runtime.artifacts import Artifacts
from trinity.runtime.budget import Budget, History
from trinity.runtime.calls import PROBE
from trinity.runtime.context import Context, Host
from trinity.runtime.journal import Address, Journal
from trinity.stages import preflight
from trinity.stages.discover.sources import open_sources
from trinity.stages.discover.standing import Standing, require_standing
from trinity.stages.discover.terms import BUDGET, Terms
from trinity.stages.pipeline import mark_head
from trinity.stages.plan import fingerprints, settings_of


async def raise_budget(run: Path, amounts: dict[str, int]) -> None:
    """A sealed search is opened again, to go on."""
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


async def _order(standing: Standing, run: Path, orders: JsonObject) -> None:
    if later := [name for name in runs.stages_in(run) if name != "discover"]:
        raise BadInput(
            f"The {later[0]} stage of {run} rests on its tasks as they are. To change them without paying for the "
            f"search again: trinity discover split PROJECT --from {run} --out NEW"
        )
    runs.unseal(standing.stage)
    async with contextlib.aclosing(Writer.open(standing.stage.folder)) as ledger:
        journal, address = Journal(ledger.events("orders"), Artifacts(), ledger), Address("discover")
        await journal.record("orders", address, (journal.find("orders", address) or {}) | orders)
        await journal.record("terms", address, standing.terms.as_json() | orders)
        mark_head(standing.stage.folder, ledger, sealed=False)


def start_anew(run: Path) -> Path | None:
    """Where the earlier stages now lie, if there were any."""
    if not runs.stages_in(run):
        return None
    with runs.locked(run):
        return runs.set_aside(run)


async def test_connection(host: Host) -> AsyncIterator[str]:
    """Make one real request of each kind that a search makes, and say how each went. Raises at the first that fails."""
    project, config = host.project, host.project.discover
    assert config is not None
    with tempfile.TemporaryDirectory(prefix="trinity-connect-") as scratch:
        async with contextlib.aclosing(Writer.open(Path(scratch))) as ledger:
            budget = Budget(project.limits, History(), host.progress, priced=not preflight.unpriced(project))
            context = Context("discover", host, Journal((), Artifacts((), ledger), ledger), budget)
            roles: tuple[Role, ...] = ("reviewer", "author")
            for name, role in {project.model_name(role): role for role in roles}.items():
                try:
                    await context.roles.call(context.address.at(role=role), role, PROBE)
                except TechnicalFailure as failure:
                    raise TrinityError(f"models.{name}: {failure}") from None
                yield f"models.{name} answers"
            async with open_sources(context, config, Terms.of(config, {"searches": 10})) as sources:
                await sources.gather(context.address, [config.topic])
                if not sources.captures:
                    raise TrinityError(f"The {config.search} search for the topic led to no document that can be read.")
                yield f"the {config.search} search led to {len(sources.captures)} documents that can be read"
