"""The checks that can refuse a run before it spends anything."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from trinity.config.prices import price_of
from trinity.config.project import Project
from trinity.core.data import JsonObject, differences
from trinity.core.errors import BadInput
from trinity.core.notices import NEW_FOLDER, PROJECT, Command, NoticePart, OptionName
from trinity.ledger import run as runs
from trinity.ledger.verify import Inspection
from trinity.models.bounds import Bound, bound_of
from trinity.models.pool import ThinkingAllowance
from trinity.models.structured import author_request
from trinity.stages.pipeline.stages import STAGES, before

_AUTHORS = ("author", "reviewer", "authoring")


def unpriced(project: Project) -> list[str]:
    return [name for name, config in project.models_in_use().items() if price_of(config) is None]


def cap_warning(project: Project) -> str | None:
    """Warn that max_usd cannot cap a model with no price. Raises BadInput if max_calls is not set either."""
    names = unpriced(project)
    if project.limits.chosen_usd_cap is None or not names:
        return None
    problem = f"limits.max_usd cannot cap models.{names[0]}, whose price is unknown."
    fix = f"Give it usd_per_mtok = {{ input = ..., output = ... }} under [models.{names[0]}] (0 for a free server)"
    if any(task.has_own_agent for task in project.tasks):
        fix += ', or in Python give the model as a dict with "usd_per_mtok": {"input": ..., "output": ...}'
    if project.limits.max_calls is None:
        raise BadInput(f"{problem} {fix}, or set limits.max_calls.")
    return f"{problem} Only limits.max_calls holds it. {fix}."


def author_reservations(project: Project) -> dict[str, Bound]:
    """What one call of the author or the reviewer has to reserve, by the names of their models."""
    request = author_request("x" * project.authoring.evidence_chars, project.authoring.max_tokens)
    models = project.models_behind("author") | project.models_behind("reviewer")
    return {name: bound_of(ThinkingAllowance(each).added_to(request), each, {}) for name, each in models.items()}


def require_room_for_an_author(project: Project) -> None:
    """Raise BadInput if the cap is below what one call of the author or the reviewer has to reserve."""
    if (cap := project.limits.usd_cap) is None:
        return
    for name, bound in author_reservations(project).items():
        if bound.usd == math.inf:
            raise BadInput(
                f'the cost of a call of models.{name} has no bound: {bound.why}, or set max_usd = "unlimited".'
            )
        if bound.usd > cap:
            raise BadInput(
                f"one call of models.{name} as author has to reserve ${bound.usd:.2f}, so the run would stop at its "
                "first. Raise limits.max_usd, or lower authoring.max_tokens."
            )


def require_one_purpose(names: Sequence[str], out: Path) -> None:
    """A run has one test, so it either trains or evaluates an export."""
    if {"evaluate"} < {*names, *runs.stages_in(out)} - {"discover"}:
        raise BadInput(
            f"{out} cannot hold both a training run and an evaluation. Choose another ", OptionName("out"), "."
        )


def require_something_to_train(name: str, project: Project, run: Path) -> None:
    if name != "evaluate" and not project.cohort("train"):
        raise BadInput(
            "No training task that the search found has a driver. ",
            Command("discover status", run),
            " lists them, and ",
            Command("discover scaffold", run, "TASK"),
            " starts one.",
        )


def sealed_inputs(name: str, run: Path) -> dict[str, Inspection]:
    """The verified stages that `name` rests on."""
    found = runs.verified(run) if STAGES[name].needs else {}
    for need in before(name):
        if need not in found or not found[need].sealed:
            raise BadInput(
                f"{name} needs a sealed {need} stage in {run}. Use ",
                Command(need),
                ", or ",
                Command("run"),
                " for all.",
            )
    return {need: found[need] for need in before(name)}


def mended(name: str, found: Mapping[str, Inspection], settings: Mapping[str, JsonObject]) -> JsonObject:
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
        if name not in (*runs.TEAMS, "profile", "evaluate"):
            advice += ["\nTo go on, paying only for requests that are new: ", Command("run", PROJECT, out=run)]
        raise BadInput(
            f"The project has changed since the {name} stage of {run} began:{lines}\nUndo that, or choose another ",
            OptionName("out"),
            ". Limits, keys and prices may always change.",
            *advice,
        )
