"""Going on after the project was edited. The run as it was is kept whole, and the stages that changed begin again."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from trinity.config.project import Project
from trinity.core.data import JsonObject
from trinity.core.errors import BadInput
from trinity.core.notices import Command, OptionName
from trinity.ledger import run as runs
from trinity.ledger.spending import history_of
from trinity.ledger.verify import Inspection, inspect
from trinity.runtime.host import Host
from trinity.stages.pipeline.behaviour import changed_stage
from trinity.stages.pipeline.preflight import changes_to, require_unchanged
from trinity.stages.pipeline.stages import before


async def without_stale(
    host: Host,
    found: Mapping[str, Inspection],
    settings: Mapping[str, JsonObject],
    checked: Sequence[str],
    *,
    goes_on: bool,
) -> dict[str, Inspection]:
    """Remove the stages whose settings changed, and those of `checked` whose episodes now play differently.

    If they had paid calls, that takes `goes_on`, or else raises BadInput.
    """
    kept = dict(found)
    for name in (name for name in found if name in settings):
        if changes := changes_to(found[name], settings[name], found.values()):
            if not goes_on and _was_paid_for(found, name):
                require_unchanged(found[name], settings[name], found.values())
            kept = _begin_again(host, found, name, changes)
            break
    if changed := await changed_stage(host, kept, checked):
        name, change = changed
        if not goes_on:
            raise BadInput(
                f"The project has changed since the {name} stage of {kept[name].folder.parent} began:\n  {change}\n"
                "Undo that, or choose another ",
                OptionName("out"),
                ". A whole run, with ",
                Command("run"),
                ", goes on and pays only for new requests.",
            )
        kept = _begin_again(host, kept, name, [change])
    # A test that waits for a longer search would bring its old episodes back with it.
    for parked in runs.parked_in(kept["discover"].folder.parent) if goes_on and kept else ():
        if await changed_stage(host, kept | {parked.stem: inspect(parked)}, [parked.stem]):
            runs.keep_for_reuse(parked.parent, kept.values(), [parked])
    return kept


def _from(found: Mapping[str, Inspection], name: str) -> tuple[dict[str, Inspection], list[Path]]:
    """A stage with all that rest on it: those in the run, and the folders of those that are parked."""
    stages = {later: each for later, each in found.items() if later == name or name in before(later)}
    return stages, [folder for folder in runs.parked_in(found[name].folder.parent) if name in before(folder.stem)]


def _was_paid_for(found: Mapping[str, Inspection], name: str) -> bool:
    stale, parked = _from(found, name)
    return bool(history_of([*(stage.folder for stage in stale.values()), *parked]).served)


def _begin_again(host: Host, found: Mapping[str, Inspection], name: str, changes: list[str]) -> dict[str, Inspection]:
    stale, parked = _from(found, name)
    if _was_paid_for(found, name):
        copy = runs.keep_for_reuse(found[name].folder.parent, found.values(), parked)
        lines = "".join(f"\n  {change}" for change in changes[:10])
        host.progress.say(
            f"The project has changed:{lines}\nSo these stages begin again: {', '.join(stale)}. They pay only "
            f"for requests that are new. The run as it was is kept in {copy}"
        )
    for stage in reversed(stale.values()):
        runs.discard(stage)
    return {kept: stage for kept, stage in found.items() if kept not in stale}


def as_first_split(project: Project, discover: Path) -> Project:
    """The project with the size of test that its run was first split for, so that no case moves to another pool."""
    for seal in filter(None, (inspect(folder).seal for folder in reversed(runs.reusable(discover)))):
        earlier = Project.model_validate(seal.project)
        if earlier.seed == project.seed:
            evaluation = project.evaluation.model_copy(update={"instances": earlier.evaluation.instances})
            return project.model_copy(update={"evaluation": evaluation})
    return project
