"""Calling one function of a stage, with a project's drivers and models but with no run and no ledger."""

import contextlib
import functools
import json

from tests.support.projects import LOOP, Heard
from trinity.config.loading import load_project
from trinity.harness.module import Harness
from trinity.ledger.budget import Budget
from trinity.ledger.journal import Artifacts, Journal
from trinity.ledger.spending import SpendHistory
from trinity.runtime.context import Context
from trinity.runtime.evaluate import evaluate
from trinity.runtime.host import open_host
from trinity.runtime.player import EpisodeSpec
from trinity.sandbox.cells import SandboxFault
from trinity.stages.train.worlds.creator import WorldRequest


class Unsandboxed:
    """Runs a test's own code in this process. Audits make hundreds of calls, which the real sandbox makes slow."""

    @contextlib.asynccontextmanager
    async def cell(self):
        yield self

    async def run(self, source, inputs, carry):
        try:
            return json.loads(json.dumps(_loaded(source)(*json.loads(json.dumps([inputs, carry])))))
        except Exception as error:
            raise SandboxFault(f"raised {error!r}") from None


@functools.cache
def _loaded(source):
    exec(source, names := {})
    return names["run"]


def in_stage(project, work):
    """Return `await work(context)`. `context.progress` keeps what the user would be told."""

    async def go():
        async with open_host(*load_project(project), Heard()) as host:
            budget = Budget(host.project.limits, SpendHistory(), host.progress, priced=False)
            context = Context("stage", host, Journal((), Artifacts()), budget)
            context.sandbox = Unsandboxed()
            return await work(context)

    return LOOP.run(go())


async def practice(context, task, count=1):
    """Episodes of the bare agent."""
    driver = context.environments.of(task)
    cases = [await driver.case(task.options, each) for each in await driver.manifest(task.options, count, 0)]
    return await evaluate(context, context.address, Harness(), [EpisodeSpec(task, "practice", each) for each in cases])


async def world_request(context, checks, number=1):
    """For the project's first task."""
    task, address = context.project.tasks[0], context.address.at(built=number)
    return WorldRequest(
        context, address, checks, "root", None, task, Harness(), await practice(context, task), "", set()
    )
