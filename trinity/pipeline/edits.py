"""Going on after the project was edited. The run as it was is kept whole, and the stages that changed begin again."""

from collections.abc import Callable, Mapping
from pathlib import Path

from trinity.config.project import Project
from trinity.core.data import JsonObject
from trinity.ledger import run as runs
from trinity.ledger.verify import Inspection, inspect
from trinity.pipeline.preflight import changes_to, require_unchanged
from trinity.pipeline.stages import before
from trinity.runtime.budget import history_of


def without_stale(
    found: Mapping[str, Inspection], settings: Mapping[str, JsonObject], say: Callable[[str], None] | None
) -> dict[str, Inspection]:
    """Remove the stages whose settings changed. If they had paid calls, that takes `say`, or else raises BadInput."""
    for name in (name for name in found if name in settings):
        if not (changes := changes_to(found[name], settings[name], found.values())):
            continue
        run = found[name].folder.parent
        stale = {later: each for later, each in found.items() if later == name or name in before(later)}
        parked = [folder for folder in runs.parked_in(run) if name in before(folder.stem)]
        if history_of([*(stage.folder for stage in stale.values()), *parked]).served:
            if say is None:
                require_unchanged(found[name], settings[name], found.values())
            else:
                copy = runs.keep_for_reuse(run, found.values(), parked)
                lines = "".join(f"\n  {change}" for change in changes[:10])
                say(
                    f"The project has changed:{lines}\nSo these stages begin again: {', '.join(stale)}. They pay only "
                    f"for requests that are new. The run as it was is kept in {copy}"
                )
        for stage in reversed(stale.values()):
            runs.discard(stage)
        return {kept: stage for kept, stage in found.items() if kept not in stale}
    return dict(found)


def as_first_split(project: Project, discover: Path) -> Project:
    """The project with the size of test that its run was first split for, so that no case moves to another pool."""
    for seal in filter(None, (inspect(folder).seal for folder in reversed(runs.reusable(discover)))):
        earlier = Project.model_validate(seal.project)
        if earlier.seed == project.seed:
            evaluation = project.evaluation.model_copy(update={"instances": earlier.evaluation.instances})
            return project.model_copy(update={"evaluation": evaluation})
    return project
