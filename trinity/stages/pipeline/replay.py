"""Replaying a run: drivers, audits and modules run again, and every model reply comes from the ledger."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from trinity import __version__
from trinity.adapters.loading import driver_folder, split_reference
from trinity.config.project import Project
from trinity.core.data import JsonObject, differences
from trinity.core.errors import BadInput, TrinityError
from trinity.core.progress import Progress
from trinity.ledger.budget import Budget
from trinity.ledger.journal import Artifacts, Journal
from trinity.ledger.reader import reading
from trinity.ledger.records.episodes import StageOutput
from trinity.ledger.run import TESTS
from trinity.ledger.spending import SpendHistory
from trinity.ledger.verify import Inspection
from trinity.runtime.calls import Unrecorded
from trinity.runtime.context import Context
from trinity.runtime.host import Host, open_host
from trinity.stages.pipeline.run import output_of
from trinity.stages.pipeline.stages import SHARED_STAGE, STAGES
from trinity.stages.traffic.rounds import take_traffic

#: Events that came from outside and cannot be recomputed.
_GIVEN = (
    *("call", "reply", "unanswered", "rejected", "state", "workflows", "adapter", "own-proposal"),
    *("orders", "round", "search", "capture", "unreadable", "listing", "trial", "logs", "public-task"),
    *("finish", "allowance", "leg", "step-order", "rehearsal", "look", "several-names", "playback"),
)
#: What has to come out the same, besides each stage's result.
#: With each, the fields that hold no wording of Trinity's own.
_DERIVED = {
    "episode": ("outcome", "calls", "cost", "score"),
    "world": ("design", "cases", "screening_wins"),
    "cases": ("source",),
    "no-world": ("task",),
    "rule": ("rule",),
    "proposal": (),
    "gate": ("module", "kept", "pairs", "wins", "losses"),
    "candidate": ("harness_id", "episodes", "leader"),
    "choice": ("harness",),
    "skill": ("text",),
}


async def replay(stages: Mapping[str, Inspection], progress: Progress, *, by_address: bool = False) -> None:
    """Replay sealed, verified stages. Raises TrinityError at the first that comes out differently.

    With `by_address`, a reply serves its address whatever is asked there now, and only outcomes are compared.
    """
    artifacts = Artifacts([stage.folder for stage in stages.values()])
    projects = {name: Project.model_validate(stage.seal.project) for name, stage in stages.items() if stage.seal}
    with _drivers(stages["discover"]) as (folder, paths):
        async with open_host(projects.get("compare", projects["discover"]), folder, progress) as host:
            host.environments.paths.update(paths)
            take_traffic(host, stages["discover"].folder.parent, may_renew=False)
            outputs: dict[str, StageOutput] = {}
            for name, project in projects.items():
                inputs = [outputs[need] for need in STAGES[name].needs]
                own = dataclasses.replace(host, project=project)
                outputs[name] = await _replay_stage(own, stages[name], inputs, artifacts, by_address=by_address)


async def _replay_stage(
    host: Host, stage: Inspection, inputs: list[StageOutput], artifacts: Artifacts, *, by_address: bool
) -> StageOutput:
    name = stage.folder.name
    with reading(stage.folder) as ledger:
        recorded = Journal(ledger.events("begin", "halt", *_DERIVED), artifacts)
        journal = Journal(ledger.events("begin", "halt", *_GIVEN), artifacts, replaying=True)
        if shared := SHARED_STAGE.get(name):
            journal.read_exploration(stage.folder.with_name(shared))
        journal.read_replies(ledger)
        since_begin = {each["address"] for each in ledger.payloads("episode", stage.begun_at)}
    for kind, episode in recorded.entries("episode"):
        if _cannot_be_repeated(episode, host.project):
            journal.record_soon(kind, episode["address"], episode)
    budget = Budget(host.project.limits, SpendHistory(), Progress(), priced=False)
    context = Context(name, host, journal, budget)
    context.calls.by_address = by_address
    try:
        output = await STAGES[name].run(context, *inputs)
    except Unrecorded as call:
        problem = "is for another request" if journal.find("reply", str(call)) else "is missing"
        raise _diverged(stage, f"the recorded reply at {call} {problem}") from None
    except BadInput as error:
        raise _diverged(stage, str(error)) from None
    for kind, then in recorded.entries(*_DERIVED):
        now = journal.find(kind, address := then["address"])
        # An episode from before a halt may no longer be asked for.
        if now is None and kind == "episode" and address not in since_begin:
            continue
        if by_address and now is not None:
            then, now = _outcome(kind, then), _outcome(kind, now)
        if changes := differences(then, now):
            raise _diverged(stage, f"in the {kind} at {address}, {changes[0]}")
    # Earlier stages' results hold wording, so by address they are checked only through the addresses they lead to.
    if (not by_address or name in (*TESTS, "compare")) and (
        changes := differences(output_of(name, stage).as_json(), output.as_json())
    ):
        raise _diverged(stage, f"in its result, {changes[0]}")
    return output


def _outcome(kind: str, payload: JsonObject) -> JsonObject:
    return {name: payload.get(name) for name in _DERIVED[kind]} | {"refused": payload.get("problem") is not None}


def _cannot_be_repeated(episode: Any, project: Project) -> bool:
    """Whether it is a technical failure, or an episode of a live back end."""
    planned = project.given.plan.plan.tasks if project.given.plan and episode["address"].startswith("route/") else ()
    benchmark = next((task.benchmark_id for task in planned if task.task_id == episode["task"]), episode["task"])
    return episode["outcome"] == "failed" or not project.task(benchmark).replayable


def _diverged(stage: Inspection, problem: str) -> TrinityError:
    release = stage.begin.release if stage.begin else __version__
    hint = "" if release == __version__ else f"\nIt was made by Trinity {release}; replay needs the same release."
    return TrinityError(f"{stage.folder}: the replay differs: {problem}{hint}")


@contextlib.contextmanager
def _drivers(discover: Inspection) -> Iterator[tuple[Path, dict[str, str]]]:
    """Yield the project's folder if its driver files are unchanged, and otherwise a folder of the stored code."""
    with reading(discover.folder) as ledger:
        drivers = [*{each["driver"]: each for each in ledger.payloads("sources")}.values()]
        code = {name: ledger.artifact(name) for driver in drivers for name in driver["files"].values()}
    originals = {
        driver_folder(driver["driver"], Path(driver["folder"])) / path: code[name]
        for driver in drivers
        for path, name in driver["files"].items()
    }
    if (
        drivers
        and Path(drivers[0]["folder"]).is_dir()
        and all(
            file.is_file() and file.read_text("utf-8", "replace").encode() == text for file, text in originals.items()
        )
    ):
        yield Path(drivers[0]["folder"]), {}
        return
    with tempfile.TemporaryDirectory(prefix="trinity-replay-") as scratch:
        paths = {}
        for number, driver in enumerate(drivers):
            in_file = split_reference(driver["driver"])[0].endswith(".py")
            home = Path(scratch).resolve() / (str(number) if in_file else "")
            for path, name in driver["files"].items():
                if not (file := (home / path).resolve()).is_relative_to(home):
                    raise TrinityError(f"{discover.folder}: the stored driver file {path!r} lies outside its folder.")
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(code[name])
            if in_file:
                paths[driver["driver"]] = str(home / PurePosixPath(driver["driver"]).name)
        yield Path(scratch), paths
