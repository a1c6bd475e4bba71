"""A run: a folder of stages, each bound to the stages that it read."""

import contextlib
import itertools
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from trinity.core.errors import BadInput, TrinityError
from trinity.core.files import held
from trinity.ledger.chain import FILE_NAME, IMAGES
from trinity.ledger.reader import Reader, connect
from trinity.ledger.seals import HEAD_FILE
from trinity.ledger.verify import Inspection, inspect

#: The stages that train a team, and test it.
TEAMS = ("coordinator", "conductor")
STAGES = ("discover", "explore", "analyse", "train", "explore-unseen", "route", "evaluate", "profile", *TEAMS)
#: The stages that take a sealed test.
TESTS = ("route", "evaluate")
_MOST_PROBLEMS = 20
_REUSABLE = "reusable"


class Tampered(TrinityError):
    def __init__(self, problems: list[str]) -> None:
        more = [f"... and {len(problems) - _MOST_PROBLEMS} more"] if len(problems) > _MOST_PROBLEMS else []
        lines = ["The run fails verification:", *problems[:_MOST_PROBLEMS], *more]
        super().__init__("\n  ".join(lines) + "\nRestore it from a copy, or start a new run with another --out.")


def stages_in(run: Path) -> list[str]:
    return [stage for stage in STAGES if (run / stage).is_dir()]


def require_run(run: Path) -> None:
    if not stages_in(run):
        raise BadInput(f"{run} is not a run: it has no <stage>/{FILE_NAME}. Give the folder that --out named.")


def verified(run: Path, inspected: Mapping[str, Inspection] | None = None) -> dict[str, Inspection]:
    """Every stage that the run has begun. Raises Tampered unless all hashes and all links hold."""
    found = {stage: (inspected or {}).get(stage) or inspect(run / stage) for stage in stages_in(run)}
    problems = [problem for stage in found.values() for problem in stage.problems]
    for name, stage in found.items():
        if stage.begin and stage.begin.stage != name:
            problems.append(f"{stage.folder}: holds the ledger of the stage {stage.begin.stage}")
        for link in stage.begin.inputs if stage.begin else ():
            source = found.get(link.stage)
            if source is None:
                problems.append(f"{run / link.stage}: was removed, and {name} was made from it")
            elif source.head != link.head and not source.problems:
                problems.append(f"{source.folder / FILE_NAME}: is not the ledger that {name} was made from")
            elif not source.sealed and not source.problems:
                problems.append(f"{source.folder / HEAD_FILE}: was removed or changed")
    if problems:
        raise Tampered(list(dict.fromkeys(problems)))
    return {name: stage for name, stage in found.items() if stage.begin}


def output_of(stage: Inspection) -> bytes:
    assert stage.seal is not None
    with Reader.open(stage.folder) as ledger:
        return ledger.artifact(stage.seal.output)


def adopt(stage: Inspection, run: Path) -> None:
    """Copy a sealed stage of another run, so that this one stands alone and can be moved."""
    target = run / stage.folder.name
    if target.resolve() == stage.folder.resolve():
        return
    if target.exists():
        if inspect(target).head != stage.head:
            raise BadInput(f"{target} differs from {stage.folder}. Choose a new folder for --out.")
        return
    partial = run / f".{target.name}.partial"
    shutil.rmtree(partial, ignore_errors=True)
    shutil.copytree(stage.folder, partial, copy_function=_copy)
    partial.rename(target)


def _copy(source: str, target: str) -> None:
    """An image never changes, so copies on one disk share it."""
    with contextlib.suppress(OSError):
        if Path(source).parent.name == IMAGES:
            Path(target).hardlink_to(source)
            return
    shutil.copy2(source, target)


def discard(stage: Inspection) -> None:
    """Remove a stage in one step, as far as a kill could tell."""
    aside = stage.folder.with_name(f".{stage.folder.name}.discarded")
    shutil.rmtree(aside, ignore_errors=True)
    shutil.rmtree(stage.folder.rename(aside))


def next_earlier(run: Path) -> Path:
    """Make a new folder for an earlier state of the run."""
    earlier = next(folder for number in itertools.count(1) if not (folder := run / f"earlier-{number}").exists())
    earlier.mkdir()
    return earlier


def keep_for_reuse(run: Path, stages: Iterable[Inspection], parked: Iterable[Path]) -> Path:
    """Copy the stages into a new run inside this one, whose replies later stages may use. Return its folder."""
    copy = next_earlier(run)
    for stage in stages:
        adopt(stage, copy)
    (copy / _REUSABLE).touch()
    for folder in parked:
        folder.rename(copy / folder.name)
    return copy


def reusable(stage: Path) -> list[Path]:
    """The stage's folders from before each edit of the project, the oldest first."""
    copies = [mark.parent for mark in stage.parent.glob(f"earlier-*/{_REUSABLE}")]
    copies.sort(key=lambda copy: (len(copy.name), copy.name))
    return [each for copy in copies for each in (parking_of(copy / stage.name), copy / stage.name) if each.is_dir()]


def parking_of(stage: Path) -> Path:
    """Where a stage waits while the one that it was made from goes on."""
    return stage.with_name(f"{stage.name}.parked")


def parked_in(run: Path) -> list[Path]:
    return [folder for stage in STAGES if (folder := parking_of(run / stage)).is_dir()]


def set_aside(run: Path) -> Path:
    """Move every stage into a new run inside this one. The last goes first, so that what is left always verifies."""
    earlier = next_earlier(run)
    for mark in [*run.glob(f"earlier-*/{_REUSABLE}")]:
        mark.unlink()
    for stage in [*parked_in(run), *(run / name for name in reversed(stages_in(run)))]:
        stage.rename(earlier / stage.name)
    return earlier


def unseal(stage: Inspection) -> None:
    """Let a stage go on. Every step leaves a state that a kill while sealing could have left too."""
    for name in [HEAD_FILE, *(stage.seal.files if stage.seal else ())]:
        (stage.folder / name).unlink(missing_ok=True)
    with connect(stage.folder / FILE_NAME, read_only=False) as connection:
        connection.execute("DELETE FROM events WHERE kind = 'seal'")


@contextlib.contextmanager
def locked(run: Path) -> Iterator[None]:
    """Hold the run for one writer."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(held(run, f"{run} is being written by another trinity process. Wait for it to end."))
        except OSError as error:
            raise BadInput(f"{run}: cannot be a run's folder ({error.strerror}). Choose another --out.") from None
        yield
