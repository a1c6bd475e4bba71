"""Running stages in a run's folder: open the ledger, bind its inputs, do the work, seal it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import duckdb

from trinity import __version__
from trinity.core.data import JsonObject, differences, readable
from trinity.core.errors import Interrupted, LimitReached, Outage, TrinityError
from trinity.core.text import clip, explain
from trinity.ledger import run as runs
from trinity.ledger.budget import Budget
from trinity.ledger.chain import Begin, Head, Seal, StageInput, write_head
from trinity.ledger.journal import Artifacts, Journal
from trinity.ledger.records import Stop
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.records.episodes import StageOutput
from trinity.ledger.records.training import Training
from trinity.ledger.run import WHOLE_RUN
from trinity.ledger.spending import history_of_run
from trinity.ledger.verify import Inspection, inspect
from trinity.ledger.writer import Writer, export
from trinity.runtime.context import Context
from trinity.runtime.host import Host
from trinity.runtime.watchdog import Halted
from trinity.stages.pipeline import edits, preflight
from trinity.stages.pipeline import estimate as forecast
from trinity.stages.pipeline.estimate import unpriced
from trinity.stages.pipeline.preflight import require_ready
from trinity.stages.pipeline.settings import (
    changed_author_settings,
    fingerprints,
    require_unchanged,
    settings_of,
    settings_of_versions,
    take_discovered,
)
from trinity.stages.pipeline.stages import SHARED_STAGE, STAGES, before
from trinity.stages.route.plans import plans_of
from trinity.stages.traffic.rounds import take_traffic


@dataclass(frozen=True)
class Pending:
    """The stages that are still to run, in a run that is locked and has passed every check."""

    out: Path
    stages: Sequence[str]
    #: By stage, for these and the ones before them.
    settings: dict[str, JsonObject]
    #: The stages that the run has begun.
    found: dict[str, Inspection]
    finish: bool


@contextlib.asynccontextmanager
async def open_run(
    host: Host, names: Sequence[str], out: Path, *, source: Path | None = None, finish: bool = False
) -> AsyncIterator[Pending]:
    """Check and lock a run, and yield its pending stages. `source` holds the inputs of the first of `names`."""
    if only_tests := names[-1] in runs.COMPARISONS:
        host.project = host.project.with_given(only_tests=True)
    inputs = preflight.sealed_inputs(names[0], source or out)
    preflight.require_one_purpose(names, out)
    if "train" in names and host.project.training.goal == "cost":
        preflight.require_priced_pool(host.project)
    take_traffic(host, source or out, may_renew=not inputs)
    drivers = await fingerprints(host)
    begun = inputs | runs.verified(out) if inputs else {}
    listed = host.project
    for name, stage in inputs.items():
        require_unchanged(stage, settings_of(name, listed, drivers), begun.values())
    if inputs:
        await take_handoff(host, inputs["discover"])
    if names[0] == "route":
        plans_of(host.project, Training.model_validate_json(runs.output_of(inputs["train"])).routing)
    with runs.locked(out):
        for stage in inputs.values():
            runs.adopt(stage, out)
        found = runs.verified(out)
        settings = {name: settings_of(name, listed, drivers) for name in [*inputs, *names]}
        settings |= {"compare": await settings_of_versions(host)} if host.versions else {}
        goes_on = ((*names,) == WHOLE_RUN or only_tests) and not finish
        # Only the test has to be of the agent as it is now, so a run may be finished after an edit.
        checked = runs.TESTS if finish else names
        found = await edits.without_stale(host, found, settings, checked, goes_on=goes_on)
        found = edits.without_unfinished_of_other_release(host, found, names, finish=finish)
        if "train" in names and not finish and edits.has_more_budget(listed, found.get("train")):
            await require_ready(host, names[names.index("train") :], begun=found)
            found = edits.with_search_reopened(host, found)
        sealed = [name for name in names if name in found and found[name].sealed]
        if sealed:
            host.progress.say(f"Already sealed: {', '.join(sealed)}")
        stages = [name for name in names if name not in sealed]
        await require_ready(host, stages, begun=found)
        yield Pending(out, stages, settings, found, finish)


async def run_pending(host: Host, pending: Pending, *, forecasts: bool = True) -> None:
    for name in pending.stages:
        if name != "discover":
            await take_handoff(host, pending.found["discover"])
            preflight.require_something_to_train(name, host.project, pending.out)
        if forecasts:
            forecast.announce(host, pending.out, name, is_first=name == pending.stages[0])
        await host.tracker.stage(name, partial(_run_stage_or_outage, host, pending, name))
        pending.found[name] = inspect(pending.out / name)


def output_of(name: str, stage: Inspection) -> StageOutput:
    return STAGES[name].output.model_validate_json(runs.output_of(stage))


async def take_handoff(host: Host, discover: Inspection) -> None:
    if host.project.discover is not None:
        await take_discovered(host, Handoff.model_validate_json(runs.output_of(discover)), discover)


async def _run_stage_or_outage(host: Host, pending: Pending, name: str) -> None:
    try:
        await _run_stage(host, pending, name)
    except (OSError, duckdb.IOException, duckdb.TransactionException, duckdb.FatalException) as error:
        raise Outage(f"The {name} stage of {pending.out} was stopped: {clip(str(error), 300)}") from None


async def _run_stage(host: Host, pending: Pending, name: str) -> None:
    project, folder, found = host.project, pending.out / name, pending.found
    project = edits.as_first_split(project, folder) if name == "discover" else project
    inputs = [output_of(need, found[need]) for need in STAGES[name].needs]
    history = history_of_run(pending.out)
    host.budget = Budget(project.limits, history, host.progress, priced=not unpriced(project))
    seal = found[name].seal if name in found else None
    async with contextlib.aclosing(Writer.open(folder)) as ledger:
        if seal is None and (begin := _beginning(pending, name)):
            ledger.append("begin", begin.as_json())
            await ledger.commit()
        if seal is None:
            artifacts = Artifacts([found[stage].folder for stage in before(name)], ledger)
            journal = Journal(ledger.events(), artifacts, ledger)
            if shared := SHARED_STAGE.get(name):
                journal.read_exploration(found[shared].folder)
            journal.read_replies(ledger, runs.earlier_versions(folder))
            context = Context(name, replace(host, project=project), journal, host.budget, finish=pending.finish)
            try:
                output = await STAGES[name].run(context, *inputs)
                context.watchdog.require_answers()
            except Halted as halted:
                await context.watchdog.record(context.address, halted)
                raise
            except (Exception, asyncio.CancelledError) as error:
                await journal.record("stop", context.address.at(after=ledger.head[0]), _stop_by(error).as_json())
                raise
            finally:
                mark_head(folder, ledger, sealed=False)
            seal = await _seal(ledger, output, project.as_json())
        export(folder, ledger, seal)
        mark_head(folder, ledger, sealed=True)


def _stop_by(error: Exception | asyncio.CancelledError) -> Stop:
    if isinstance(error, Interrupted | asyncio.CancelledError):
        return Stop(cause="user")
    text = error.notice.before_advice if isinstance(error, TrinityError) else explain(error)
    return Stop(cause="cap" if isinstance(error, LimitReached) else "error", text=text)


def _beginning(pending: Pending, name: str) -> Begin | None:
    """The `begin` event to write, or None to resume. A halted stage begins again, unless it is only being finished."""
    begin = _begin(pending, name)
    if (stage := pending.found.get(name)) and stage.begin:
        unchanged = not differences([stage.begin.settings, stage.begin.mended], [begin.settings, begin.mended])
        if not stage.halted or (pending.finish and name == "train" and unchanged):
            return None
    return begin


def _begin(pending: Pending, name: str) -> Begin:
    return Begin(
        release=__version__,
        at=datetime.now(UTC).isoformat(),
        stage=name,
        inputs=tuple(StageInput(stage=need, head=pending.found[need].head) for need in STAGES[name].needs),
        settings=pending.settings[name],
        mended=changed_author_settings(name, pending.found, pending.settings),
    )


async def _seal(ledger: Writer, output: StageOutput, project: JsonObject) -> Seal:
    files = {path: ledger.put(data) for path, data in output.files().items()}
    seal = Seal(output=ledger.put(readable(output)), files=files, project=project)
    ledger.append("seal", seal.as_json())
    await ledger.commit()
    return seal


def mark_head(folder: Path, ledger: Writer, *, sealed: bool) -> None:
    events, last = ledger.head
    write_head(folder, Head(events=events, hash=last, sealed=sealed))
