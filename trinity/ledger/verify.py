"""Checking one stage's folder against its hashes."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import duckdb

from trinity.core.data import sha256
from trinity.core.errors import BadInput, TrinityError
from trinity.core.text import clip
from trinity.ledger.chain import FILE_NAME, GENESIS, HEAD_FILE, VERSION, Begin, Event, Head, Seal, event_hash, read_head
from trinity.ledger.reader import LedgerBusy, Reader, reading

_READABLE = ("[!.]*.json", "modules/[!.]*.py", "worlds/[!.]*.py", "skills/[!.]*.md")
_ADDED = "was added, and could pass for a result. If it is yours, move it out of the stage's folder."


@dataclass
class Inspection:
    """What a stage's folder holds. Trust the rest only when there are no `problems`."""

    folder: Path
    problems: list[str] = field(default_factory=list)
    events: int = 0
    head: str = GENESIS
    #: The latest `begin` event, and its number.
    begin: Begin | None = None
    begun_at: int = 0
    #: Since that event, a fault in its set-up has stopped the stage, so it has to begin again.
    halted: bool = False
    seal: Seal | None = None
    #: False for a stage that was killed between its seal and the writing of its files.
    exported: bool = False

    @property
    def sealed(self) -> bool:
        return self.seal is not None and self.exported

    def report(self, place: str, problem: str) -> None:
        self.problems.append(f"{self.folder / place}: {problem}")


def inspect(folder: Path) -> Inspection:
    found = Inspection(folder)
    head = read_head(folder)
    if head is None and (folder / HEAD_FILE).exists():
        found.report(HEAD_FILE, "was changed")
    if not (folder / FILE_NAME).exists():
        if head:
            found.report(FILE_NAME, "was removed")
        return found
    try:
        with reading(folder) as ledger:
            _check_artifacts(ledger, _check_events(ledger, head, found), found)
    except (LedgerBusy, BadInput):
        raise
    except (TrinityError, duckdb.Error) as error:
        found.report(FILE_NAME, f"is damaged: {clip(str(error), 300)}")
    if not found.problems:
        _check_files(head, found)
    return found


def _check_events(ledger: Reader, head: Head | None, found: Inspection) -> dict[str, int]:
    """Walk the chain. Returns the artifacts that it names, each with the event that does."""
    artifacts: dict[str, int] = {}
    marked = head.events if head else 0
    for row in ledger.rows():
        seq, kind, payload, previous, own = row
        intact = own == event_hash(previous, seq, kind, payload)
        if not (intact and seq == found.events + 1 and previous == found.head and found.seal is None):
            found.report(FILE_NAME, _broken_link(Event._make(row), found, intact=intact))
        elif seq == marked and head and own != head.hash:
            found.report(FILE_NAME, f"event {seq} or one before it was rewritten: {HEAD_FILE} has another hash")
        if intact and kind in ("artifact", "begin", "halt", "seal"):
            _read_frame(seq, kind, payload, found, artifacts)
        found.events, found.head = seq or found.events, own
    if head and head.events > found.events:
        found.report(FILE_NAME, f"{_span(found.events + 1, head.events)} removed from the end")
    if found.events and found.begin is None and not found.problems:
        found.report(FILE_NAME, "event 1 does not begin a stage")
    return artifacts


def _broken_link(event: Event, found: Inspection, *, intact: bool) -> str:
    if not isinstance(event.seq, int):
        return f"an event after event {found.events} has lost its number"
    if event.seq > found.events + 1:
        return f"{_span(found.events + 1, event.seq - 1)} removed"
    if event.seq <= found.events:
        return f"event {event.seq} stands twice"
    if not intact:
        return f"event {event.seq} ({event.kind}) was changed or moved"
    if event.prev_hash != found.head:
        return f"event {event.seq} does not follow event {event.seq - 1}: one of them was changed or moved"
    return f"event {event.seq} was added after the seal"


def _span(first: int, last: int) -> str:
    return f"event {first} was" if first == last else f"events {first} to {last} were"


def _read_frame(seq: int, kind: str, text: str, found: Inspection, artifacts: dict[str, int]) -> None:
    try:
        payload = json.loads(text)
        if kind == "artifact":
            artifacts[payload["hash"]] = seq
        elif kind == "halt":
            found.halted = True
        elif kind == "seal":
            found.seal = Seal.model_validate(payload)
        elif payload["version"] > VERSION:
            raise BadInput(f"{found.folder} has ledger format {payload['version']}. Upgrade Trinity to open it.")
        else:
            found.begin, found.begun_at, found.halted = Begin.model_validate(payload), seq, False
    except (ValueError, LookupError, TypeError):
        found.report(FILE_NAME, f"event {seq} ({kind}) is malformed")


def _check_artifacts(ledger: Reader, expected: dict[str, int], found: Inspection) -> None:
    chain_intact = not found.problems
    for name, data in ledger.artifacts():
        seq = expected.pop(name, None)
        if seq is None and chain_intact:
            found.report(FILE_NAME, f"artifact {name} has no event: it was added, or its event was removed")
        elif seq is not None and sha256(data or b"") != name:
            found.report(FILE_NAME, f"artifact {name} (of event {seq}) was changed")
    for name, seq in expected.items():
        found.report(FILE_NAME, f"artifact {name} (of event {seq}) was removed")


def _check_files(head: Head | None, found: Inspection) -> None:
    if found.seal is None:
        unsealed = f"its seal, after event {found.events}, was removed"
        if head and head.sealed:
            found.report(FILE_NAME, unsealed)
        elif files := _readable_files(found.folder):
            # Files are written after the seal, so they outlive a seal that was cut off together with the head file.
            found.report(FILE_NAME, f"{unsealed}, or else {files[0]} {_ADDED}")
        return
    found.exported = head is not None and head.sealed
    for name, expected in found.seal.files.items():
        file = found.folder / name
        if file.is_file() and sha256(file.read_bytes()) != expected:
            found.report(name, "was changed")
        elif found.exported and not file.is_file():
            found.report(name, "was removed")
    for name in _readable_files(found.folder):
        if name not in found.seal.files:
            found.report(name, _ADDED)


def _readable_files(folder: Path) -> list[str]:
    """List the files that could be mistaken for results of the stage."""
    files = [file for pattern in _READABLE for file in folder.glob(pattern)]
    return sorted(file.relative_to(folder).as_posix() for file in files if file.name != HEAD_FILE)
