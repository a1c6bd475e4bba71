"""How a stage's ledger begins and ends, and the files that stand beside it."""

import os
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from trinity.core.data import JsonObject, Record
from trinity.core.errors import BadInput
from trinity.core.files import write_atomically
from trinity.core.notices import AGAIN
from trinity.ledger.reader import Reader

HEAD_FILE = "head.json"


class StageInput(Record):
    stage: str
    head: str


class Begin(Record):
    """The first event. A stage that was halted or parked begins again with another, from format 2 on."""

    version: Literal[1, 2] = 2
    release: str
    at: str
    stage: str
    #: The sealed stages that this one read.
    inputs: tuple[StageInput, ...]
    #: The part of the project that decides this stage's results.
    settings: JsonObject
    #: Settings of earlier stages that were mended after a halt. They hold from here on.
    mended: JsonObject = Field(default_factory=dict)


class Seal(Record):
    """The last event. It names artifacts: the stage's result, and the readable files by their paths."""

    output: str
    files: dict[str, str]
    #: The whole project as it was then, for replay.
    project: JsonObject


class Head(Record):
    """Where the ledger ended when it was last closed. A chain alone cannot show that its end was cut off."""

    version: Literal[1] = 1
    events: int
    hash: str
    sealed: bool


def read_head(folder: Path) -> Head | None:
    """None if the file is missing, or is no head file."""
    try:
        return Head.model_validate_json((folder / HEAD_FILE).read_bytes())
    except (OSError, ValidationError):
        return None


def write_head(folder: Path, head: Head) -> None:
    write_atomically(folder / HEAD_FILE, head.model_dump_json(indent=2).encode() + b"\n")


def export(folder: Path, ledger: Reader, seal: Seal) -> None:
    for name, artifact in seal.files.items():
        file, data = folder / name, ledger.artifact(artifact)
        if not os.path.lexists(file):
            write_atomically(file, data)
        elif not (file.is_file() and file.read_bytes() == data):
            raise BadInput(
                f"{file} was not written by Trinity, which needs that name for a result. It is left as it is. "
                "Move it, and ",
                AGAIN,
                " to go on; nothing is paid twice.",
            )
