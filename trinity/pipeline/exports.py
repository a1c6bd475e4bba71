"""Making an export from a run."""

from pathlib import Path

from trinity import __version__
from trinity.config.project import Project
from trinity.core.errors import BadInput
from trinity.evaluation.register import Register
from trinity.harness.export import FILE_NAME, Export, KnownTask, read_export
from trinity.ledger import run as runs
from trinity.ledger.reader import Reader
from trinity.ledger.verify import Inspection
from trinity.pipeline.protocols import protocol_of
from trinity.runtime.episode import Pool
from trinity.stages.discover.stage import Handoff
from trinity.stages.route.results import Results
from trinity.stages.train.results import Training


def export_in(folder: Path) -> Export:
    """Read an export's folder, or make the export of a run's."""
    return export_of(folder) if runs.stages_in(folder) and not (folder / FILE_NAME).exists() else read_export(folder)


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

    register = Register(project)
    register.enter(handoff.owners() | dict.fromkeys(training.world_cases, "world"))
    for stage in (stages[name] for name in ("discover", "train", "route") if name in stages):
        register.enter(_seen_in(stage))
    earlier = Export.model_validate(project.given.export).tested_on if project.given.export else ()
    logged = [*register.logged, *(case for logs in handoff.logs.values() for case in logs.cases())]
    return Export.model_validate(
        {
            "release": __version__,
            "actor": project.model_for("actor").identity(),
            "agent": project.agent,
            "routing": training.routing,
            "router": protocol_of(project).routing.router_settings(project),
            "tasks": tasks,
            "trained_on": {case: pool for case, pool in register.pools.items() if pool != "test"},
            "tested_on": sorted({*earlier, *(pair.case for task in results for pair in task.pairs)}),
            "logged": logged if register.knows_all_logs or logged else None,
        }
    )


def _seen_in(stage: Inspection) -> dict[str, Pool]:
    """The cases that a stage played or set aside, beyond those that its result names."""
    with Reader.open(stage.folder) as ledger:
        played = {each["case"]["id"]: each["pool"] for each in ledger.payloads("episode")}
        return played | {case: pool for each in ledger.payloads("seen") for case, pool in each["cases"].items()}
