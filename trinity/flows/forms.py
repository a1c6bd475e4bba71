"""The flows that `trinity serve` deploys. Prefect makes each one's form from its signature, and shows its docstring."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from prefect import flow, get_run_logger
from prefect.client.schemas.objects import State
from prefect.logging.handlers import APILogHandler
from prefect.states import Completed
from pydantic import Field

from trinity.config.loading import FILE_NAME as PROJECT_FILE
from trinity.config.loading import load_project
from trinity.core import lifeline
from trinity.core.errors import BadInput, Interrupted, TrinityError
from trinity.core.notices import Notice
from trinity.core.text import clip, explain, printable
from trinity.flows.display import FlowProgress, for_forms, publish_report
from trinity.flows.launch import Launch, Stopper
from trinity.flows.pipeline import exit_if_paused_or_deleted, run_stages, state_of, watched
from trinity.harness.export import FILE_NAME as EXPORT_FILE
from trinity.ledger.run import stages_in
from trinity.stages.pipeline.versions import read_versions
from trinity.stages.traffic.rounds import next_round_in
from trinity.stages.traffic.sample import TooLittleTraffic

#: How long a launch that was told to stop may wait for its calls in flight, before it is killed.
DRAIN_SECONDS = 900
#: How long an orphaned launch then gets to close its drivers and its ledger.
_CLEAN_UP_SECONDS = 30

ProjectField = Annotated[str, Field(min_length=1, description="A trinity.toml, or its folder.")]
OutField = Annotated[str, Field(min_length=1, description="The run's folder. Launching with the same one resumes.")]
RoundsField = Annotated[str, Field(min_length=1, description="The folder that holds round-1, round-2 and so on.")]
SourceField = Annotated[str, Field(description="Take the earlier stages from this run. Empty: from `out`.")]
FinishField = Annotated[
    bool,
    Field(
        description="End training for good, and test what was kept so far. This cannot be undone. "
        "If the run is still going, Cancel its launch first."
    ),
]
GoalField = Annotated[
    Literal["as in the project", "score", "cost"],
    Field(description="With cost, it finds the cheapest use of the project's models that keeps the score."),
]
MarginField = Annotated[
    float | None, Field(description="The loss of score that a saving may cost, such as 0.02. Empty: the project's.")
]
CohortField = Annotated[Literal["train", "unseen"], Field(description="Unseen tasks need a sealed training.")]
PlanField = Annotated[str, Field(description="The file of a routing plan. Empty: generated.")]
TeamStageField = Annotated[
    Literal["profile", "coordinator", "conductor"], Field(description="A profile only measures.")
]
ExportField = Annotated[str, Field(min_length=1, description="An export's folder, or a trained run's.")]
GateField = Annotated[bool, Field(description="End as Worse, and not as Completed, if the export does harm.")]
VersionField = Annotated[
    str,
    Field(
        min_length=1,
        description="A project, an export or a model (provider:name), or several with commas. NAME= names it.",
    ),
]
TodayField = Annotated[str, Field(min_length=1, description="The project that you run today, written as `new` is.")]
OthersField = Annotated[Sequence[str], Field(description="Further versions, each written as `new` is.")]
RunField = Annotated[str, Field(min_length=1, description="A run's folder. It may still be running.")]

#: For each field that names something that must exist: what that is, and how to tell.
_EXPECTED: dict[str, tuple[str, Callable[[Path], object]]] = {
    "project": ("project", lambda path: path.is_file() or (path / PROJECT_FILE).is_file()),
    "export": ("export or trained run", lambda path: (path / EXPORT_FILE).is_file() or stages_in(path)),
    "plan": ("file", Path.is_file),
    "run": ("run", stages_in),
    **dict.fromkeys(("source", "out"), ("run with the earlier stages", stages_in)),
}

form = flow(name="trinity", persist_result=False)


@form
async def run(
    project: ProjectField,
    out: OutField,
    finish: FinishField = False,
    goal: GoalField = "as in the project",
    margin: MarginField = None,
) -> State[Any]:
    """**Start here.** This runs every stage, from the tasks to the sealed test, and ends with a verdict and a report.

    The spend so far stands beside the launch's name. To stop, choose Pause or Cancel in the menu of its page. To go on,
    choose Resume, or launch this form again with the same `out`: nothing is paid twice.
    """
    chosen = None if goal == "as in the project" else goal
    return await _final_state(_launch("run", project, out, finish=finish, goal=chosen, margin=margin))


@form
async def next_round(project: ProjectField, rounds: RoundsField) -> State[Any]:
    """Learn from the traffic that no earlier round has seen, starting from what is deployed. Give this one a schedule.

    An unfinished round is resumed. With too little new traffic, the launch ends without spending anything.
    """

    async def launch() -> str | None:
        if load_project(_existing("project", project))[0].traffic_task is None:
            raise BadInput(f'{project}: rounds need a task with driver = "traffic".')
        try:
            return await _launch("run", project, str(next_round_in(_path("rounds", rounds))))
        except TooLittleTraffic as shortage:
            return f"No round was begun. {shortage}"

    return await _final_state(launch())


@form
async def discover(project: ProjectField, out: OutField) -> State[Any]:
    """Stage 1 of 5: find tasks on the project's topic, or check the tasks that it lists, and split their cases."""
    return await _final_state(_launch("discover", project, out))


@form
async def explore(
    project: ProjectField, out: OutField, source: SourceField = "", cohort: CohortField = "train"
) -> State[Any]:
    """Stage 2 of 5: watch the bare agent on practice cases. It does `discover` first, if that is needed."""
    return await _final_state(_launch("explore" if cohort == "train" else "explore-unseen", project, out, source))


@form
async def analyse(project: ProjectField, out: OutField, source: SourceField = "") -> State[Any]:
    """Stage 3 of 5, after `explore`: name the capabilities behind the failures, and build their tree."""
    return await _final_state(_launch("analyse", project, out, source))


@form
async def train(project: ProjectField, out: OutField, source: SourceField = "") -> State[Any]:
    """Stage 4 of 5, after `analyse`: try changes to the harness, and keep those that help."""
    return await _final_state(_launch("train", project, out, source))


@form
async def route(project: ProjectField, out: OutField, source: SourceField = "", plan: PlanField = "") -> State[Any]:
    """Stage 5 of 5, after `train`: choose a harness for each task, and take the sealed test."""
    return await _final_state(_launch("route", project, out, source, plan=plan))


@form
async def evaluate(
    export: ExportField, project: ProjectField, out: OutField, fail_if_worse: GateField = False
) -> State[Any]:
    """Test an exported harness on a project's tasks and actor, with no training."""
    return await _final_state(_launch("evaluate", project, out, export=export, is_gate=fail_if_worse))


@form
async def compare(today: TodayField, new: VersionField, out: OutField, others: OthersField = ()) -> State[Any]:
    """Test an edit, another model or an export against what you run today, on all the cases. It may end as Worse."""

    async def launch() -> str | None:
        for field, text in [("today", today), ("new", new), *(("others", each) for each in others)]:
            try:
                read_versions([today.strip(), text.strip()])
            except BadInput as error:
                raise _mistake_in(field, error.notice) from None
        return await _run(Launch.comparing([each.strip() for each in (today, new, *others)], _path("out", out)))

    return await _final_state(launch())


@form
async def team(
    project: ProjectField, out: OutField, stage: TeamStageField = "coordinator", source: SourceField = ""
) -> State[Any]:
    """Profile a pool of models, and train and test a leader for it."""
    return await _final_state(_launch(stage, project, out, source))


@form
async def metrics(run: RunField) -> State[Any]:
    """Show the report, tree, scores and spend of a run, which may still be going. This spends nothing."""

    async def report() -> str | None:
        return await publish_report(_existing("run", run))

    return await _final_state(report())


FORMS = (run, next_round, discover, explore, analyse, train, route, evaluate, compare, team, metrics)


async def _launch(
    command: str, project: str, out: str, source: str = "", *, plan: str = "", export: str = "", **options: Any
) -> str | None:
    path, folder = _existing("project", project), _path("out", out)
    earlier = _existing("source", source) if source.strip() else None
    if earlier is None and command in ("analyse", "train", "route", "explore-unseen"):
        _existing("out", out)  # It has to hold the earlier stages.
    options["plan"] = _existing("plan", plan) if plan.strip() else None
    options["export"] = _existing("export", export) if export else None
    return await _run(Launch.of(path, command, folder, earlier, **options))


async def _run(launch: Launch) -> str | None:
    """Run the stages in the form's own flow, and publish the report. Returns the verdict, if there is one."""
    stopper, progress, verdict = Stopper(always_drain=True), FlowProgress(), None
    lifeline.when_orphaned(os.getppid(), partial(_stop_orphan, stopper))
    async with watched(stopper.stop), launch.opened(progress, stopper) as (host, pending):
        progress.say(f"The run's folder is {launch.out}")
        try:
            async with progress.shown():
                await run_stages(host, pending, stopper)
        finally:
            try:
                verdict = await publish_report(launch.out)
            except Exception as error:  # Do not hide how the run ended.
                progress.warn(f"No report was made: {clip(explain(error), 300)} The `metrics` form tries again.")
    await asyncio.to_thread(launch.require_passed)
    return verdict


def _stop_orphan(stopper: Stopper) -> None:
    """Stop this process after `serve` was killed, as its runner does on Cancel: SIGTERM, and later SIGKILL."""
    os.kill(os.getpid(), signal.SIGTERM)
    stopper.drained.wait(DRAIN_SECONDS)
    time.sleep(_CLEAN_UP_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)


async def _final_state(work: Awaitable[str | None]) -> State[Any]:
    """Turn a form's result or error into the state that its launch ends in."""
    try:
        return Completed(message=await work)
    except (TrinityError, OSError) as error:
        message = error.notice if isinstance(error, TrinityError) else str(error)
        level = logging.INFO if isinstance(error, Interrupted) else logging.ERROR
        get_run_logger().log(level, "%s", printable(for_forms(message)))
        return state_of(error)
    finally:
        # An open page stops asking for the log when the state changes, so the last lines must be there before that.
        await APILogHandler.aflush()
        await exit_if_paused_or_deleted()


def _path(field: str, text: str) -> Path:
    """Read a path from a form. No shell has seen it, so spaces are stripped and ~ is expanded here."""
    if not text.strip() or "\0" in text:
        raise _mistake_in(field, "It holds a null character." if text.strip() else "It was left blank.")
    return Path(os.path.expanduser(text.strip()))  # noqa: PTH111 (must not raise)


def _existing(field: str, text: str) -> Path:
    what, holds_one = _EXPECTED[field]
    if not holds_one(path := _path(field, text)):
        raise _mistake_in(field, f"There is no {what} at {path}.")
    return path


def _mistake_in(field: str, problem: str | Notice) -> BadInput:
    where = f" Paths start from {Path.cwd()}, the folder in which the server was started."
    return BadInput(f"Correct the field `{field}`. ", problem, where)
