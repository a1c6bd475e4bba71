"""The whole run again: drivers, audits and modules for real, and every model reply from the ledger."""

import contextlib
import dataclasses
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from trinity import __version__
from trinity.config.project import Project
from trinity.core.data import differences
from trinity.core.errors import BadInput, TrinityError
from trinity.ledger.reader import Reader
from trinity.ledger.verify import Inspection
from trinity.runtime.budget import Budget, History
from trinity.runtime.calls import Unrecorded
from trinity.runtime.context import Context, Host, open_host
from trinity.runtime.journal import Journal
from trinity.runtime.progress import Progress
from trinity.stages.output import Output
from trinity.stages.pipeline import output_of
from trinity.stages.plan import STAGES

#: What came from outside, and cannot be worked out again.
_GIVEN = ("call", "reply", "unanswered", "finish", "public-task")
#: What has to come out the same, besides each stage's result.
_DERIVED = ("episode", "world", "no-world", "gate", "choice")


async def replay(stages: Mapping[str, Inspection], progress: Progress) -> None:
    """Replay sealed, verified stages. Raises TrinityError at the first that comes out differently."""
    projects = {name: Project.model_validate(stage.seal.project) for name, stage in stages.items() if stage.seal}
    with _drivers(stages["discover"]) as (folder, paths):
        async with open_host(projects["discover"], folder, progress) as host:
            host.environments.paths.update(paths)
            outputs: dict[str, Output] = {}
            for name, project in projects.items():
                inputs = [outputs[need] for need in STAGES[name].needs]
                outputs[name] = await _replay_stage(dataclasses.replace(host, project=project), stages[name], inputs)


async def _replay_stage(host: Host, stage: Inspection, inputs: list[Output]) -> Output:
    name = stage.folder.name
    with Reader.open(stage.folder) as ledger:
        recorded = Journal(ledger.events(*_DERIVED))
        journal = Journal(ledger.events(*_GIVEN))
    journal.entries |= {key: text for key, text in recorded.entries.items() if _is_given(key[0], text, host.project)}
    budget = Budget(host.project.limits, History(), Progress(), priced=False)
    try:
        output = await STAGES[name].run(Context(name, host, journal, budget), *inputs)
    except Unrecorded as call:
        raise _diverged(stage, f"the call at {call} has no recorded reply") from None
    except BadInput as error:
        raise _diverged(stage, str(error)) from None
    for (kind, address), text in recorded.entries.items():
        if changes := differences(json.loads(text), json.loads(journal.entries.get((kind, address), "null"))):
            raise _diverged(stage, f"in the {kind} at {address}, {changes[0]}")
    if changes := differences(output_of(name, stage).as_json(), output.as_json()):
        raise _diverged(stage, f"in its result, {changes[0]}")
    return output


def _is_given(kind: str, payload: str, project: Project) -> bool:
    """A technical failure cannot be made to happen again, and nor can an episode of a live back end."""
    if kind != "episode":
        return False
    episode = json.loads(payload)
    return episode["outcome"] == "failed" or not project.task(episode["task"]).replayable


def _diverged(stage: Inspection, problem: str) -> TrinityError:
    release = stage.begin.release if stage.begin else __version__
    hint = "" if release == __version__ else f"\nIt was made by Trinity {release}; replay needs the same release."
    return TrinityError(f"{stage.folder}: the replay differs: {problem}{hint}")


@contextlib.contextmanager
def _drivers(discover: Inspection) -> Iterator[tuple[Path, dict[str, str]]]:
    """The project's folder if its driver files are as they were, with the data beside them. Else the stored code."""
    with Reader.open(discover.folder) as ledger:
        drivers = list(ledger.payloads("sources"))
        code = {name: ledger.artifact(name) for driver in drivers for name in driver["files"].values()}
    originals = {
        (Path(driver["folder"]) / driver["driver"]).resolve().parent / path: code[name]
        for driver in drivers
        for path, name in driver["files"].items()
    }
    if drivers and all(
        file.is_file() and file.read_text("utf-8", "replace").encode() == text for file, text in originals.items()
    ):
        yield Path(drivers[0]["folder"]), {}
        return
    with tempfile.TemporaryDirectory(prefix="trinity-replay-") as scratch:
        paths = {}
        for number, driver in enumerate(drivers):
            home = Path(scratch).resolve() / str(number)
            for path, name in driver["files"].items():
                if not (file := (home / path).resolve()).is_relative_to(home):
                    raise TrinityError(f"{discover.folder}: the stored driver file {path!r} lies outside its folder.")
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(code[name])
            paths[driver["driver"]] = str(home / PurePosixPath(driver["driver"]).name)
        yield Path(scratch), paths
