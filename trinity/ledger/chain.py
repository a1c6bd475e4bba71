"""The format of a ledger: its tables, and the hash that chains its events."""

import hashlib
from typing import NamedTuple

VERSION = 2
FILE_NAME = "ledger.duckdb"
#: DuckDB's write-ahead log, which holds the latest events of a ledger that was not closed.
LOG_NAME = f"{FILE_NAME}.wal"
#: A ledger that is still being created, and its log.
PARTIAL_NAMES = ("partial.duckdb", "partial.duckdb.wal")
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
