"""The flows that `trinity serve` deploys. Prefect makes each one's form from its signature."""

import os
import signal
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from prefect import flow, get_run_logger
from prefect.client.schemas.objects import State
from prefect.runtime import deployment, flow_run
from prefect.states import Completed
from pydantic import Field

from trinity.core import lifeline
from trinity.core.errors import BadInput, Interrupted, TrinityError
from trinity.core.text import printable
from trinity.flows.launch import Launch
from trinity.flows.pipeline import publish, run_stages
from trinity.flows.progress import FlowProgress
from trinity.flows.tracker import state_of

_GRACE_SECONDS = 30

ProjectField = Annotated[str, Field(min_length=1, description="A trinity.toml, or its folder.")]
OutField = Annotated[str, Field(min_length=1, description="The run's folder. Launching with the same one resumes.")]
SourceField = Annotated[
    str, Field(description="Take the earlier stages from this run. Empty: from the run's own folder.")
]
FinishField = Annotated[bool, Field(description="Stop training, and test what was kept so far.")]
CohortField = Annotated[Literal["train", "unseen"], Field(description="Unseen tasks need a sealed training.")]
PlanField = Annotated[str, Field(description="The file of a routing plan. Empty: generated.")]
TeamStageField = Annotated[
    Literal["profile", "coordinator", "conductor"], Field(description="A profile trains nothing.")
]
ExportField = Annotated[str, Field(min_length=1, description="An export's folder.")]
RunField = Annotated[str, Field(min_length=1, description="A run's folder. It may still be running.")]


def _run_name() -> str:
    given = flow_run.parameters
    return printable(f"{deployment.name} {given.get('out') or given.get('run')}")


form = flow(name="trinity", flow_run_name=_run_name, persist_result=False)


@form
async def run(project: ProjectField, out: OutField, finish: FinishField = False) -> State[Any]:
    """Run all stages, from the tasks to the sealed test."""
    return await _launch(lambda: Launch.of(_path(project), "run", _path(out), finish=finish))


@form
async def discover(project: ProjectField, out: OutField) -> State[Any]:
    """Search for the project's topic. Without a topic, check the listed tasks and split their instances."""
    return await _stage("discover", project, out)


@form
async def explore(
    project: ProjectField, out: OutField, source: SourceField = "", cohort: CohortField = "train"
) -> State[Any]:
    """Watch the bare agent on practice instances."""
    return await _stage("explore" if cohort == "train" else "explore-unseen", project, out, source)


@form
async def analyse(project: ProjectField, out: OutField, source: SourceField = "") -> State[Any]:
    """Name the capabilities behind the failures, and build their tree."""
    return await _stage("analyse", project, out, source)


@form
async def train(project: ProjectField, out: OutField, source: SourceField = "") -> State[Any]:
    """Try changes to the harness, and keep those that help."""
    return await _stage("train", project, out, source)


@form
async def route(project: ProjectField, out: OutField, source: SourceField = "", plan: PlanField = "") -> State[Any]:
    """Choose a harness for each task, and take the sealed test."""
    return await _stage("route", project, out, source, plan)


@form
async def evaluate(export: ExportField, project: ProjectField, out: OutField) -> State[Any]:
    """Test an export on a project's tasks and actor, with no training."""
    return await _launch(lambda: Launch.of(_path(project), "evaluate", _path(out), export=_path(export)))


@form
async def team(
    project: ProjectField, out: OutField, stage: TeamStageField = "coordinator", source: SourceField = ""
) -> State[Any]:
    """Profile a pool of models, and train and test a leader for it."""
    return await _stage(stage, project, out, source)


@form
async def metrics(run: RunField) -> State[Any]:
    """Show a run's tree, scores and spend as artifacts. Spends nothing."""
    return await _final_state(lambda: publish(_path(run)))


FORMS = (run, discover, explore, analyse, train, route, evaluate, team, metrics)


async def _stage(name: str, project: str, out: str, source: str = "", plan: str = "") -> State[Any]:
    return await _launch(lambda: Launch.of(_path(project), name, _path(out), [_optional(source)], plan=_optional(plan)))


async def _launch(make_launch: Callable[[], Launch]) -> State[Any]:
    """Run a launch in the form's flow. It is made here, so that bad input also ends as a state with a message."""

    async def work() -> None:
        lifeline.when_orphaned(os.getppid(), _stop_orphan)
        progress = FlowProgress()
        async with progress.shown(), make_launch().opened(progress, always_drain=True) as (host, pending):
            await run_stages(host, pending, has_ui=True)

    return await _final_state(work)


def _stop_orphan() -> None:
    """Stop this process after `serve` was killed, as its runner does on Cancel: SIGTERM, and later SIGKILL."""
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)


async def _final_state(work: Callable[[], Awaitable[None]]) -> State[Any]:
    try:
        await work()
    except (TrinityError, OSError) as error:
        if not isinstance(error, Interrupted):
            get_run_logger().error("%s", printable(str(error)))
        return state_of(error)
    return Completed()


def _path(text: str) -> Path:
    """Parse a required path from a form. No shell has seen it, so spaces are stripped and ~ is expanded here."""
    if not (path := _optional(text)):
        raise BadInput("A path that is needed was left blank. Fill it in, and launch again.")
    return path


def _optional(text: str) -> Path | None:
    if "\0" in text:
        raise BadInput("A path cannot hold a null character.")
    return Path(os.path.expanduser(text.strip())) if text.strip() else None  # noqa: PTH111 (must not raise)
