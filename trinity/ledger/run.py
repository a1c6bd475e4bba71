"""A run: a folder of stages, each bound to the stages that it read.

Only Trinity's own files in it are ever changed, moved or removed.
"""

import contextlib
import itertools
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from trinity.core.errors import BadInput, TrinityError
from trinity.core.files import locked_folder, replacing
from trinity.core.notices import Detail, Notice, OptionName
from trinity.ledger.chain import FILE_NAME, HEAD_FILE, IMAGES, LOG_NAME, PARTIAL_NAMES, read_head
from trinity.ledger.reader import open_for_writing, reading
from trinity.ledger.verify import Inspection, inspect

#: The stages that train a team, and test it.
TEAMS = ("coordinator", "conductor")
#: The stages that train nothing, and test on all the cases.
COMPARISONS = ("evaluate", "compare")
STAGES = ("discover", "explore", "analyse", "train", "explore-unseen", "route", *COMPARISONS, "profile", *TEAMS)
WHOLE_RUN = ("discover", "explore", "analyse", "train", "route")
#: The stages that take a sealed test.
TESTS = ("route", "evaluate")
_MOST_PROBLEMS = 20
_REUSABLE = "reusable"


class Tampered(TrinityError):
    def __init__(self, problems: list[str]) -> None:
        more = [f"... and {len(problems) - _MOST_PROBLEMS} more"] if len(problems) > _MOST_PROBLEMS else []
        lines = ["The run fails verification:", *problems[:_MOST_PROBLEMS], *more]
        super().__init__(
            "\n  ".join(lines), "\nRestore it from a copy, or start a new run with another ", OptionName("out"), "."
        )


def stages_in(run: Path) -> list[str]:
    return [stage for stage in STAGES if is_stage(run / stage)]


def require_run(run: Path) -> None:
    if not stages_in(run):
        raise BadInput(
            f"{run} is not a run: it has no <stage>/{FILE_NAME}. Give the folder that ", OptionName("out"), " named."
        )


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
    with reading(stage.folder) as ledger:
        return ledger.artifact(stage.seal.output)


def adopt(stage: Inspection, run: Path) -> None:
    """Copy a stage of another run, so that this one stands alone and can be moved. After a kill, this completes it."""
    source, target = stage.folder, run / stage.folder.name
    if not is_stage(target):
        _prepare_for_ledger(target, images_in(source), source)
        _copy_missing([LOG_NAME, FILE_NAME], source, target)
    elif not target.samefile(source) and inspect(target).head != stage.head:
        raise BadInput(f"{target} differs from {source}. Choose a new folder for ", OptionName("out"), ".")
    _copy_missing(reversed(_beside_ledger(stage)), source, target)


def discard(stage: Inspection) -> None:
    """Remove a stage's own files. Until its ledger goes, what is left is a stage that a kill could have left too."""
    _remove([*_beside_ledger(stage), LOG_NAME, FILE_NAME, *images_in(stage.folder)], stage.folder)


def unseal(stage: Inspection) -> None:
    """Let a stage go on. Every step leaves a state that a kill while sealing could have left too."""
    _remove(_beside_ledger(stage), stage.folder)
    # Closing the ledger also takes its log into it.
    with open_for_writing(stage.folder / FILE_NAME) as connection:
        connection.execute("DELETE FROM events WHERE kind = 'seal'")


def intact(folder: Path) -> Inspection:
    """Inspect a stage without its links to others. Raises Tampered."""
    if (stage := inspect(folder)).problems:
        raise Tampered(stage.problems)
    return stage


def _beside_ledger(stage: Inspection) -> list[str]:
    return [HEAD_FILE, *(stage.seal.files if stage.seal else ())]


def keep_copy(run: Path, stages: Iterable[Inspection]) -> Path:
    """Copy the stages into a new run inside this one, where later versions find their replies. Return its folder."""
    names = (run / f"earlier-{number}" for number in itertools.count(1))
    (copy := next(folder for folder in names if not os.path.lexists(folder))).mkdir()
    for stage in stages:
        adopt(stage, copy)
    (copy / _REUSABLE).touch()
    return copy


def copies_of(run: Path) -> list[Path]:
    """The run's earlier versions, the oldest first."""
    copies = [copy for copy in run.glob("earlier-*") if re.fullmatch(r"earlier-\d+", copy.name) and stages_in(copy)]
    return sorted(copies, key=lambda copy: (len(copy.name), copy.name))


def earlier_versions(stage: Path) -> list[Path]:
    """The stage's folders whose replies it may reuse, the oldest first. A new search for tasks reuses none."""
    copies = [copy for copy in copies_of(stage.parent) if stage.name != "discover" or (copy / _REUSABLE).exists()]
    return [folder for copy in copies if (folder := copy / stage.name).joinpath(FILE_NAME).is_file()]


def set_aside(run: Path) -> Path:
    """Move every stage into a new run inside this one. The last goes first, so that what is left always verifies."""
    stages = [intact(run / name) for name in stages_in(run)]
    earlier = keep_copy(run, stages)
    for copy in copies_of(run):
        (copy / _REUSABLE).unlink(missing_ok=True)
    for stage in reversed(stages):
        discard(stage)
    return earlier


@contextlib.contextmanager
def locked(run: Path) -> Iterator[None]:
    """Hold the run for one writer. Raises BadInput if something of the user's stands where a stage may go."""
    with contextlib.ExitStack() as stack:
        try:
            for stage in STAGES:
                require_own(run / stage)
            cancel = Detail("ui", ", or choose Cancel on its page, and then launch again")
            busy = Notice(f"{run} is being written by another trinity process. Wait for it to end", cancel, ".")
            stack.enter_context(locked_folder(run, busy))
        except OSError as error:
            raise BadInput(
                f"{run}: cannot be a run's folder ({error.strerror}). Choose another ", OptionName("out"), "."
            ) from None
        yield


#: Marks a folder as a stage's while it has no ledger, since the user's files may keep it from being removed.
_MARK = ".trinity-stage"


def is_stage(folder: Path) -> bool:
    """A head file counts too, so that verification can say that its ledger was removed."""
    return (folder / FILE_NAME).is_file() or read_head(folder) is not None


def require_own(folder: Path) -> None:
    """Raise BadInput unless the folder is a stage's, or can become one."""
    if folder.is_symlink():
        problem = "is a link, through which Trinity would change files outside the run"
    elif not folder.exists() or is_stage(folder) or (folder.is_dir() and _awaits_a_ledger(folder)):
        return
    else:
        problem = "was not written by Trinity, which needs that name for a stage"
    raise BadInput(f"{folder} {problem}. It is left as it is. Move it, or choose another ", OptionName("out"), ".")


def _awaits_a_ledger(folder: Path) -> bool:
    names = {entry.name for entry in folder.iterdir()}
    return names <= {*PARTIAL_NAMES} or (_MARK in names and HEAD_FILE not in names)


def images_in(folder: Path) -> list[str]:
    """The paths, within the folder, of the images that its ledger keeps as files."""
    with reading(folder) as ledger:
        return [f"{IMAGES}/{name}" for name in ledger.image_files()]


def _mark(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARK).touch()


def _prepare_for_ledger(folder: Path, images: Iterable[str], source: Path) -> None:
    """Make a folder ready for the ledger of `source`. An image never changes, so copies on one disk share it."""
    _mark(folder)
    (folder / LOG_NAME).unlink(missing_ok=True)
    for name in images:
        try:
            (folder / IMAGES).mkdir(exist_ok=True)
            (folder / name).hardlink_to(source / name)
        except OSError:
            _copy_missing([name], source, folder)


def _copy_missing(names: Iterable[str], source: Path, folder: Path) -> None:
    for name in names:
        if (source / name).exists() and not os.path.lexists(folder / name):
            with replacing(folder / name) as partial:
                shutil.copy2(source / name, partial)


def _remove(names: Iterable[str], folder: Path) -> None:
    """Remove these files in order, and the folders that this leaves empty."""
    _mark(folder)
    for name in names:
        (folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            (folder / name).parent.rmdir()
    if [entry.name for entry in folder.iterdir()] == [_MARK]:
        (folder / _MARK).unlink()
        folder.rmdir()
