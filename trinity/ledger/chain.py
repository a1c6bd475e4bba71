"""The format of a ledger: its tables, the hash that chains its events, its first and last event, and its head."""

import hashlib
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field, ValidationError

from trinity.core.data import JsonObject, Record
from trinity.core.files import write_atomically

VERSION = 2
FILE_NAME = "ledger.duckdb"
#: DuckDB's write-ahead log, which holds the latest events of a ledger that was not closed.
LOG_NAME = f"{FILE_NAME}.wal"
#: A ledger that is still being created, and its log.
PARTIAL_NAMES = ("partial.duckdb", "partial.duckdb.wal")
HEAD_FILE = "head.json"
GENESIS = "0" * 64

TABLES = """
CREATE TABLE events (seq BIGINT, kind VARCHAR, payload VARCHAR, prev_hash VARCHAR, hash VARCHAR);
CREATE TABLE artifacts (hash VARCHAR, data BLOB);
"""

#: A large image is a file in this folder, named by its hash, and its row has no data. DuckDB would store it twice.
IMAGES = "images"


class Event(NamedTuple):
    seq: int
    kind: str
    payload: str
    prev_hash: str
    hash: str


def event_hash(prev_hash: str, seq: int, kind: str, payload: str) -> str:
    return hashlib.sha256(f"{prev_hash}\n{seq}\n{kind}\n{payload}".encode()).hexdigest()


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
    #: Settings of earlier stages that were fixed after a halt. They hold from here on.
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
