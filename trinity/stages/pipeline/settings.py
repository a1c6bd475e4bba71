"""What a stage holds fixed once it has begun, and whether that has changed since."""

from collections.abc import Iterable, Mapping
from typing import Any

from trinity.config.prices import price_of
from trinity.config.project import Project
from trinity.core.data import JsonObject, differences, digest
from trinity.core.errors import BadInput, TechnicalFailure
from trinity.core.notices import NEW_FOLDER, PROJECT, THIS_RUN, Command, NoticePart, OptionName
from trinity.ledger import run as runs
from trinity.ledger.journal import Artifacts
from trinity.ledger.records.discovery import Handoff
from trinity.ledger.verify import Inspection
from trinity.runtime.host import Host
from trinity.stages.discover.runnable import restore_data
from trinity.stages.pipeline.stages import STAGES, before
from trinity.stages.team.roster import roster_of, team_of
from trinity.stages.team.train_conductor import prompted_model


async def fingerprints(host: Host) -> dict[str, str]:
    """Return the fingerprint of each task's driver. This starts the drivers, and raises if one does not load."""
    found = {}
    for task in host.project.tasks:
        try:
            found[task.id] = await host.environments.of(task).fingerprint()
        except TechnicalFailure as failure:
            raise BadInput(f"{host.environments.folder}: tasks[{task.id}]: {failure}.") from None
    return found


async def take_discovered(host: Host, handoff: Handoff, stage: Inspection) -> None:
    """Add the discovered tasks and their data to the host's project, and check that their drivers are unchanged."""
    if handoff.library:
        restore_data(handoff.library.runnable, Artifacts([stage.folder]).get, host.environments.folder)
    new = tuple(task for task in handoff.tasks if task not in host.project.tasks)
    host.project = host.project.model_copy(update={"tasks": host.project.tasks + new})
    now = await fingerprints(host) if new else {}
    if changed := [task for task in new if now[task.id] != handoff.fingerprints[task.id]]:
        raise BadInput(
            f"The driver {changed[0].driver} of the discovered task {changed[0].id} has changed. Undo that, or match "
            "the tasks again without paying for the search: ",
            Command("discover split", PROJECT, source=THIS_RUN, out=NEW_FOLDER),
        )


def settings_of(name: str, project: Project, drivers: Mapping[str, str]) -> JsonObject:
    """What may not change once the stage has begun, beyond what the stages before it hold fixed."""
    export = project.given.export and digest(project.given.export)
    agents: JsonObject = {task.id: project.agent_for(task).as_json() for task in project.tasks}
    acting: JsonObject = {"actor": project.model_for("actor").identity(), "agent": agents}
    acting |= {"environment": project.model_for("environment").identity()} if project.roles.environment else {}
    reviewing: JsonObject = {"reviewer": project.model_for("reviewer").identity()}
    authoring: JsonObject = {"author": project.model_for("author").identity(), "authoring": project.authoring.as_json()}
    trials: JsonObject = {task.id: task.trials for task in project.tasks if task.trials > 1}
    testing: JsonObject = {"evaluation": project.evaluation.as_json()}
    testing |= {"trials": trials} if trials else {}
    testing |= {"baseline": digest(baselines)} if (baselines := project.given.baselines) else {}
    match name:
        case "discover":
            tasks: JsonObject = {
                task.id: task.model_dump(mode="json", exclude={"id", "agent", "concurrency", "trials", "sites"})
                | {"driver code": drivers[task.id]}
                for task in project.tasks
            }
            listed: JsonObject = {"seed": project.seed, "tasks": tasks, "order of tasks": [*tasks], "export": export}
            if project.traffic_task:
                listed |= {"judges": [project.model_for(role).identity() for role in ("author", "environment")]}
            if project.given.only_tests:
                exports = {digest(own) for each in project.given.versions if (own := each.project.given.export)}
                listed |= {"exports": [*sorted(exports)], "generated cases": project.evaluation.instances}
            if project.discover is None:
                return listed
            searcher = project.model_for("searcher").identity() if project.searches_by_model else None
            return listed | authoring | reviewing | {"discover": project.discover.identity(), "searcher": searcher}
        case "explore":
            acting |= {"agent of discovered tasks": project.agent.as_json()} if project.discover else {}
            sites: JsonObject = {task.id: [*task.sites] for task in project.tasks if task.sites}
            acting |= {"sites": sites} if sites else {}
            return acting | {"exploration": project.exploration.as_json()}
        case "analyse":
            return {"goal": "cost"} if project.training.goal == "cost" else authoring | reviewing
        case "train" if project.training.goal == "cost":
            pool: JsonObject = {name: config.identity() for name, config in project.pool.items()}
            return {"training": project.training.model_dump(mode="json", exclude={"start_from"}), "pool": pool}
        case "train":
            leader: JsonObject = {"coordinator": project.coordinator.as_json()} if project.training.coordinator else {}
            training = project.training.model_dump(mode="json", exclude={"start_from", "max_episodes"})
            return leader | {"training": training}
        case "route":
            plan = project.given.plan.as_json() if project.given.plan else None
            return testing | {"the plan": plan}
        case "evaluate":
            return acting | authoring | testing | {"margin": project.training.allowed_loss}
        case "profile":
            roster = roster_of(project)
            members: JsonObject = {
                seat.name: [roster.models[seat.model].identity(), digest(seat.harness)] for seat in roster.seats
            }
            return acting | {"actor": None, "team": {"members": members, "instances": team_of(project).instances}}
        case "coordinator":
            return _leader_settings(project) | {"coordinator": project.coordinator.as_json()}
        case "conductor":
            model = project.models[prompted_model(project)].identity()
            return _leader_settings(project) | authoring | {"conductor": project.conductor.as_json() | {"model": model}}
    return {}


async def settings_of_versions(host: Host) -> JsonObject:
    """What a comparison holds fixed: for each version, all that an evaluation of it would."""
    settings: JsonObject = {}
    for name, own in host.versions.items():
        project, drivers = own.project, await fingerprints(own)
        models: JsonObject = {"models": {table: config.identity() for table, config in project.models.items()}}
        settings[name] = settings_of("discover", project, drivers) | settings_of("evaluate", project, drivers) | models
    return {"versions": settings, "order of versions": [*settings]}


def _leader_settings(project: Project) -> JsonObject:
    """The settings that training a leader holds fixed. They include prices if the reward has a price term."""
    team, models = team_of(project), roster_of(project).models
    prices: JsonObject = {name: price.as_json() for name, config in models.items() if (price := price_of(config))}
    own = team.model_dump(mode="json", exclude={"members", "instances"})
    return {
        "team": own,
        "evaluation": {"instances": project.evaluation.instances},
        "prices": prices if team.price_weight else None,
    }


_AUTHORS = ("author", "reviewer", "authoring")


def changed_author_settings(
    name: str, found: Mapping[str, Inspection], settings: Mapping[str, JsonObject]
) -> JsonObject:
    """The authors' settings that differ from those which the stages before this one began with."""
    earlier = [(begin.settings, settings[each]) for each in before(name) if (begin := found[each].begin)]
    return {key: now[key] for then, now in earlier for key in _AUTHORS if key in now and now[key] != then.get(key)}


def changes_to(stage: Inspection, settings: JsonObject, others: Iterable[Inspection] = ()) -> list[str]:
    """What differs from a stage's settings. After a halt, its own or the authors' may. `others` are all stages."""
    assert stage.begin is not None
    if stage.halted and stage.seal is None:
        return []
    fixed = stage.begin.settings
    for later in (each for each in others if stage.folder.name in before(each.folder.name)):
        assert later.begin is not None
        replaced = settings if later.halted and later.seal is None else later.begin.mended
        fixed = fixed | {key: replaced[key] for key in _AUTHORS if key in fixed and key in replaced}
    return differences(_with_fingerprints_named(fixed), _with_fingerprints_named(settings))


def _with_fingerprints_named(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Runs store every fingerprint as "driver code". For a message, say what it covers where that is mostly cases."""
    names = {"dataset": "hash of its cases and scorer", "agent": "hash of its cases, agent and score"}
    names["traffic"] = "hash of its cases"
    tasks = {
        task_id: {names.get(task["driver"], key) if key == "driver code" else key: value for key, value in task.items()}
        for task_id, task in settings.get("tasks", {}).items()
    }
    return {**settings, "tasks": tasks}


def require_unchanged(stage: Inspection, settings: JsonObject, others: Iterable[Inspection] = ()) -> None:
    if changes := changes_to(stage, settings, others):
        name, run = stage.folder.name, stage.folder.parent
        lines = "".join(f"\n  {change}" for change in changes[:10])
        command = f"{name} train" if name in runs.TEAMS else name
        advice: list[NoticePart] = []
        if "discover" in settings:
            anew, split = Command("discover", new=True), Command("discover split")
            advice += ["\n", anew, " starts anew, and ", split, " takes another --unseen-fraction."]
        elif name != "profile" and STAGES[name].needs:
            advice += ["\nTo keep the stages before it: ", Command(command, PROJECT, source=run, out=NEW_FOLDER)]
        if name not in (*runs.TEAMS, "profile", *runs.COMPARISONS):
            advice += ["\nTo go on, paying only for requests that are new: ", Command("run", PROJECT, out=run)]
        raise BadInput(
            f"The project has changed since the {name} stage of {run} began:{lines}\nUndo that, or choose another ",
            OptionName("out"),
            ". Limits, keys and prices may always change.",
            *advice,
        )
