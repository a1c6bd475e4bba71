"""Telling Trinity's files in a stage's folder from the user's, which are never changed, moved or removed."""

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from trinity.core.errors import BadInput
from trinity.core.files import replacing
from trinity.core.notices import OptionName
from trinity.ledger.chain import FILE_NAME, HEAD_FILE, IMAGES, LOG_NAME, PARTIAL_NAMES, read_head
from trinity.ledger.reader import reading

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


def prepare(folder: Path, images: Iterable[str], source: Path) -> None:
    """Make a folder ready for the ledger of `source`. An image never changes, so copies on one disk share it."""
    _mark(folder)
    (folder / LOG_NAME).unlink(missing_ok=True)
    for name in images:
        try:
            (folder / IMAGES).mkdir(exist_ok=True)
            (folder / name).hardlink_to(source / name)
        except OSError:
            copy_missing([name], source, folder)


def copy_missing(names: Iterable[str], source: Path, folder: Path) -> None:
    for name in names:
        if (source / name).exists() and not os.path.lexists(folder / name):
            with replacing(folder / name) as partial:
                shutil.copy2(source / name, partial)


def remove(names: Iterable[str], folder: Path) -> None:
    """Remove these files in order, and the folders that this leaves empty."""
    _mark(folder)
    for name in names:
        (folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            (folder / name).parent.rmdir()
    if [entry.name for entry in folder.iterdir()] == [_MARK]:
        (folder / _MARK).unlink()
        folder.rmdir()
