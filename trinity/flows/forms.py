"""The flows that `trinity serve` deploys. Prefect makes each one's form from its signature, and shows its docstring."""

import asyncio
import os
import signal
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urljoin

from prefect import flow, get_run_logger
from prefect.client.schemas.objects import State
from prefect.logging.handlers import APILogHandler
from prefect.settings import get_current_settings
from prefect.states import Completed
from pydantic import Field

from trinity.core import lifeline
from trinity.core.errors import BadInput, Interrupted, TrinityError
from trinity.core.text import clip, explain, printable
from trinity.flows.interrupts import Stopper
from trinity.flows.launch import Launch
from trinity.flows.pipeline import run_stages
from trinity.flows.progress import FlowProgress
from trinity.flows.publishing import closing_of, publish, publish_page
from trinity.flows.tracker import state_of
from trinity.flows.watching import leave_if_set_aside, watched
from trinity.flows.wording import for_forms

_GRACE_SECONDS = 30
#: How long a launch that was told to stop may wait for its calls in flight, before it is killed.
DRAIN_SECONDS = 900

ProjectField = Annotated[str, Field(min_length=1, description="A trinity.toml, or its folder.")]
OutField = Annotated[str, Field(min_length=1, description="The run's folder. Launching with the same one resumes.")]
SourceField = Annotated[
    str, Field(description="Take the earlier stages from this run. Empty: from the run's own folder.")
]
FinishField = Annotated[
    bool,
    Field(
        description="End training for good, and test what was kept so far. This cannot be undone. "
        "If the run is still going, Cancel its launch first."
    ),
]
CohortField = Annotated[Literal["train", "unseen"], Field(description="Unseen tasks need a sealed training.")]
PlanField = Annotated[str, Field(description="The file of a routing plan. Empty: generated.")]
TeamStageField = Annotated[
    Literal["profile", "coordinator", "conductor"], Field(description="A profile trains nothing.")
]
ExportField = Annotated[str, Field(min_length=1, description="An export's folder, or a trained run's.")]
RunField = Annotated[str, Field(min_length=1, description="A run's folder. It may still be running.")]


form = flow(name="trinity", persist_result=False)


@form
async def run(project: ProjectField, out: OutField, finish: FinishField = False) -> State[Any]:
    """**Start here.** This runs every stage, from the tasks to the sealed test, and ends with a verdict and a report.

    The spend so far stands beside the launch's name. To stop, choose Pause or Cancel in the menu of its page. To go on,
    choose Resume, or launch this form again with the same `out`: nothing is paid twice.
    """
    return await _launch(lambda: Launch.of(_path(project), "run", _path(out), finish=finish))


@form
async def discover(project: ProjectField, out: OutField) -> State[Any]:
    """Stage 1 of 5: search for tasks on the project's topic, or check the tasks that it lists, and split their cases.

    To do all five stages at once, start with `run`.
    """
    return await _stage("discover", project, out)


@form
async def explore(
    project: ProjectField, out: OutField, source: SourceField = "", cohort: CohortField = "train"
) -> State[Any]:
    """Stage 2 of 5: watch the bare agent on practice cases. It does `discover` first, if that is needed.

    To do all five stages at once, start with `run`.
    """
    return await _stage("explore" if cohort == "train" else "explore-unseen", project, out, source)


@form
async def analyse(project: ProjectField, out: OutField, source: SourceField = "") -> State[Any]:
    """Stage 3 of 5, after `explore`: name the capabilities behind the failures, and build their tree.

    To do all five stages at once, start with `run`.
    """
    return await _stage("analyse", project, out, source)


@form
async def train(project: ProjectField, out: OutField, source: SourceField = "") -> State[Any]:
    """Stage 4 of 5, after `analyse`: try changes to the harness, and keep those that help.

    To do all five stages at once, start with `run`.
    """
    return await _stage("train", project, out, source)


@form
async def route(project: ProjectField, out: OutField, source: SourceField = "", plan: PlanField = "") -> State[Any]:
    """Stage 5 of 5, after `train`: choose a harness for each task, and take the sealed test.

    To do all five stages at once, start with `run`.
    """
    return await _stage("route", project, out, source, plan)


@form
async def evaluate(export: ExportField, project: ProjectField, out: OutField) -> State[Any]:
    """Test an exported harness on a project's tasks and actor, with no training. To train one, start with `run`."""
    return await _launch(lambda: Launch.of(_path(project), "evaluate", _path(out), export=_path(export)))


@form
async def team(
    project: ProjectField, out: OutField, stage: TeamStageField = "coordinator", source: SourceField = ""
) -> State[Any]:
    """Profile a pool of models, and train and test a leader for it. To improve one model, start with `run`."""
    return await _stage(stage, project, out, source)


@form
async def metrics(run: RunField) -> State[Any]:
    """Show the report, tree, scores and spend of a run, which may still be going. This spends nothing.

    To make a run, start with `run`.
    """
    return await _final_state(lambda: _report(_path(run)))


FORMS = (run, discover, explore, analyse, train, route, evaluate, team, metrics)


async def _stage(name: str, project: str, out: str, source: str = "", plan: str = "") -> State[Any]:
    return await _launch(lambda: Launch.of(_path(project), name, _path(out), [_optional(source)], plan=_optional(plan)))


async def _launch(make_launch: Callable[[], Launch]) -> State[Any]:
    """Run a launch in the form's flow. It is made here, so that bad input also ends as a state with a message."""

    async def work() -> str | None:
        stopper = Stopper(always_drain=True)
        lifeline.when_orphaned(os.getppid(), partial(_stop_orphan, stopper))
        launch, progress, summary = make_launch(), FlowProgress(), None
        async with watched(stopper.stop), launch.opened(progress, stopper) as (host, pending):
            progress.say(f"The run's folder is {launch.out}")
            try:
                async with progress.shown():
                    await run_stages(host, pending, stopper)
            finally:
                try:
                    summary = await _report(launch.out)
                except Exception as error:  # Do not hide how the run ended.
                    progress.warn(f"No report was made: {clip(explain(error), 300)} The `metrics` form tries again.")
        return summary

    return await _final_state(work)


async def _report(run: Path) -> str | None:
    """Publish what the run holds, and end the log with it. Returns the verdict, if there is one."""
    await publish(run)
    if path := await publish_page(run):
        get_run_logger().info("The full report: %s", urljoin(get_current_settings().ui_url or "", path))
    closing = await asyncio.to_thread(closing_of, run)
    if closing:
        get_run_logger().info("%s", printable("\n\n".join(closing)))
    return next(iter(closing), None)


def _stop_orphan(stopper: Stopper) -> None:
    """Stop this process after `serve` was killed, as its runner does on Cancel: SIGTERM, and later SIGKILL."""
    os.kill(os.getpid(), signal.SIGTERM)
    stopper.drained.wait(DRAIN_SECONDS)
    time.sleep(_GRACE_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)


async def _final_state(work: Callable[[], Awaitable[str | None]]) -> State[Any]:
    try:
        return Completed(message=await work())
    except (TrinityError, OSError) as error:
        if not isinstance(error, Interrupted):
            get_run_logger().error(
                "%s", printable(for_forms(error.notice if isinstance(error, TrinityError) else str(error)))
            )
        return state_of(error)
    finally:
        # An open page stops asking for the log when the state changes, so the last lines must be there before that.
        await APILogHandler.aflush()
        await leave_if_set_aside()


def _path(text: str) -> Path:
    """Parse a required path from a form. No shell has seen it, so spaces are stripped and ~ is expanded here."""
    if not (path := _optional(text)):
        raise BadInput("A path that is needed was left blank. Fill it in, and launch again.")
    return path


def _optional(text: str) -> Path | None:
    if "\0" in text:
        raise BadInput("A path cannot hold a null character.")
    return Path(os.path.expanduser(text.strip())) if text.strip() else None  # noqa: PTH111 (must not raise)
