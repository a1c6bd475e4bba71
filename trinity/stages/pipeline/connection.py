"""Testing the models and the search back end that task discovery needs, outside any run."""

import contextlib
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from trinity.core.errors import TechnicalFailure, TrinityError
from trinity.core.model import Role
from trinity.ledger.budget import Budget
from trinity.ledger.journal import Artifacts, Journal
from trinity.ledger.records.discovery import Terms
from trinity.ledger.spending import SpendHistory
from trinity.ledger.writer import Writer
from trinity.runtime.calls import PROBE
from trinity.runtime.context import Context
from trinity.runtime.host import Host
from trinity.stages.discover.sources import open_sources
from trinity.stages.pipeline import preflight


async def test_connection(host: Host) -> AsyncIterator[str]:
    """Make one real request of each kind that a search makes, and say how each went. Raises at the first that fails."""
    project, config = host.project, host.project.discover
    assert config is not None
    with tempfile.TemporaryDirectory(prefix="trinity-connect-") as scratch:
        async with contextlib.aclosing(Writer.open(Path(scratch))) as ledger:
            budget = Budget(project.limits, SpendHistory(), host.progress, priced=not preflight.unpriced(project))
            context = Context("discover", host, Journal((), Artifacts((), ledger), ledger), budget)
            roles: tuple[Role, ...] = ("reviewer", "author")
            for name, role in {project.model_name(role): role for role in roles}.items():
                try:
                    await context.models.complete(PROBE.at(context.address.at(role=role), role))
                except TechnicalFailure as failure:
                    raise TrinityError(f"models.{name}: {failure}") from None
                yield f"models.{name} answers"
            async with open_sources(context, config, Terms.of(config, {"searches": 10})) as sources:
                await sources.gather(context.address, [config.topic])
                if not sources.captures:
                    raise TrinityError(f"The {config.search} search for the topic led to no document that can be read.")
                yield f"the {config.search} search led to {len(sources.captures)} documents that can be read"
