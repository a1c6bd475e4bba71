"""Running stages in a run's folder: open the ledger, bind its inputs, do the work, seal it."""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from trinity import __version__
from trinity.core.data import JsonObject
from trinity.ledger import run as runs
from trinity.ledger.seals import Begin, Head, Link, Seal, export, write_head
from trinity.ledger.verify import Inspection, inspect
from trinity.ledger.writer import Writer
from trinity.models.providers import require_usable
from trinity.runtime.budget import Budget, history_of
from trinity.runtime.context import Context, Host
from trinity.runtime.journal import Journal
from trinity.stages import preflight
from trinity.stages.output import Output, readable
from trinity.stages.plan import STAGES, before, fingerprints, settings_of


async def run_stages(
    host: Host, names: Sequence[str], out: Path, *, source: Path | None = None, finish: bool = False
) -> None:
    """Run the named stages in order, skipping the sealed ones. `source` holds what the first one reads."""
    with runs.locked(out):
        if source is not None and source.resolve() != out.resolve():
            for stage in preflight.sealed_inputs(names[0], source).values():
                runs.adopt(stage, out)
        found = runs.verified(out)
        if any(name not in found or not found[name].sealed for name in names):
            await _require_ready(host, names)
        drivers = await fingerprints(host)
        settings = {name: settings_of(name, host.project, drivers) for name in [*before(names[0]), *names]}
        for name, stage in preflight.sealed_inputs(names[0], out).items():
            preflight.require_unchanged(stage, settings[name])
        found = preflight.without_stale(found, settings)
        for name in names:
            if name in found and found[name].sealed:
                host.progress.say(f"{name}: already sealed")
                continue
            await host.tracker.stage(name, partial(_run_stage, host, out / name, found, settings[name], finish))
            found[name] = inspect(out / name)


def output_of(name: str, stage: Inspection) -> Output:
    return STAGES[name].output.model_validate_json(runs.output_of(stage))


async def _require_ready(host: Host, names: Sequence[str]) -> None:
    if set(names) != {"discover"}:
        for config in host.project.models_in_use().values():
            require_usable(config)
        if warning := preflight.cap_warning(host.project):
            host.progress.warn(warning)
    if {"train", "route"} & set(names):
        async with host.sandbox.cell():
            pass


async def _run_stage(
    host: Host, folder: Path, found: dict[str, Inspection], settings: JsonObject, finish: bool
) -> None:
    name, project = folder.name, host.project
    inputs = [output_of(need, found[need]) for need in STAGES[name].needs]
    history = history_of(stage.folder for stage in found.values())
    budget = Budget(project.limits, history, host.progress, priced=not preflight.unpriced(project))
    seal = found[name].seal if name in found else None
    with Writer.open(folder) as ledger:
        if name not in found:
            links = tuple(Link(stage=need, head=found[need].head) for need in STAGES[name].needs)
            now = datetime.now(UTC).isoformat()
            ledger.append(
                "begin", Begin(release=__version__, at=now, stage=name, inputs=links, settings=settings).as_json()
            )
            await ledger.commit()
        if seal is None:
            context = Context(name, host, Journal(ledger.events(), ledger), budget, finish=finish)
            try:
                output = await STAGES[name].run(context, *inputs)
            finally:
                _mark_head(folder, ledger, sealed=False)
            seal = await _seal(ledger, output, project.as_json())
        export(folder, ledger, seal)
        _mark_head(folder, ledger, sealed=True)


async def _seal(ledger: Writer, output: Output, project: JsonObject) -> Seal:
    files = {path: ledger.put(data) for path, data in output.files().items()}
    seal = Seal(output=ledger.put(readable(output)), files=files, project=project)
    ledger.append("seal", seal.as_json())
    await ledger.commit()
    return seal


def _mark_head(folder: Path, ledger: Writer, *, sealed: bool) -> None:
    events, last = ledger.head
    write_head(folder, Head(events=events, hash=last, sealed=sealed))
