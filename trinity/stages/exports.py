"""Making an export from a run."""

from pathlib import Path

from trinity import __version__
from trinity.config.project import Project
from trinity.core.errors import BadInput
from trinity.harness.export import Export, KnownTask
from trinity.ledger import run as runs
from trinity.stages.discover.stage import Handoff
from trinity.stages.route.results import Results
from trinity.stages.train.results import Training


def export_of(run: Path) -> Export:
    runs.require_run(run)
    stages = {name: stage for name, stage in runs.verified(run).items() if stage.sealed}
    if "train" not in stages or stages["train"].seal is None:
        if "evaluate" in stages:
            raise BadInput(f"{run} is the evaluation of an export, and holds no training of its own.")
        if teams := [name for name in runs.TEAMS if name in stages]:
            raise BadInput(f"{run} trained a team, which needs no export. Copy the folder {run / teams[0] / 'team'}.")
        raise BadInput(f"{run} has no sealed train stage to export. Resume it, or end it with `trinity run --finish`.")
    project = Project.model_validate(stages["train"].seal.project)
    handoff = Handoff.model_validate_json(runs.output_of(stages["discover"]))
    training = Training.model_validate_json(runs.output_of(stages["train"]))
    results = Results.model_validate_json(runs.output_of(stages["route"])).tasks if "route" in stages else ()

    tasks = {task.id: KnownTask(description=task.description, agent=project.agent_for(task)) for task in project.tasks}
    hashes = {candidate.name: candidate.harness.id for candidate in training.routing.candidates}
    origins = dict(tasks)
    for result in results:
        routed = {"harness": result.harness_id or hashes.get(result.harness), "skill": result.skill}
        tasks[result.task] = origins[result.benchmark or result.task].model_copy(update=routed)

    earlier = Export.model_validate(project.given.export) if project.given.export else None
    seen = dict.fromkeys(training.world_cases, "world") | handoff.owners()
    return Export.model_validate(
        {
            "release": __version__,
            "actor": project.model_for("actor").identity(),
            "agent": project.agent,
            "routing": training.routing,
            "tasks": tasks,
            "trained_on": (earlier.trained_on if earlier else {})
            | {c: pool for c, pool in seen.items() if pool != "test"},
            "tested_on": sorted(
                {*(earlier.tested_on if earlier else ()), *(pair.case for task in results for pair in task.pairs)}
            ),
        }
    )
