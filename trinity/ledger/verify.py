"""Checking one stage's folder against its hashes."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import duckdb
from pydantic import ValidationError

from trinity.core.data import clip, sha256
from trinity.core.errors import BadInput, TrinityError
from trinity.ledger.chain import FILE_NAME, GENESIS, VERSION, Event, event_hash
from trinity.ledger.reader import LedgerBusy, Reader
from trinity.ledger.seals import HEAD_FILE, Begin, Head, Seal

_READABLE = ("[!.]*.json", "modules/[!.]*.py", "worlds/[!.]*.py", "skills/[!.]*.md")


@dataclass
class Inspection:
    """What a stage's folder holds. Trust the rest only when there are no `problems`."""

    folder: Path
    problems: list[str] = field(default_factory=list)
    events: int = 0
    head: str = GENESIS
    begin: Begin | None = None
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
    head = _read_head(found)
    if not (folder / FILE_NAME).exists():
        if head or _readable_files(folder):
            found.report(FILE_NAME, "was removed")
        return found
    try:
        with Reader.open(folder) as ledger:
            _check_artifacts(ledger, _check_events(ledger, head, found), found)
    except (LedgerBusy, BadInput):
        raise
    except (TrinityError, duckdb.Error) as error:
        found.report(FILE_NAME, f"is damaged: {clip(str(error), 300)}")
    if not found.problems:
        _check_files(head, found)
    return found


def _read_head(found: Inspection) -> Head | None:
    try:
        return Head.model_validate_json((found.folder / HEAD_FILE).read_bytes())
    except FileNotFoundError:
        return None
    except (ValidationError, OSError):
        found.report(HEAD_FILE, "was changed")
        return None


def _check_events(ledger: Reader, head: Head | None, found: Inspection) -> dict[str, int]:
    """Walk the chain. Returns the artifacts that it names, each with the event that does."""
    artifacts: dict[str, int] = {}
    for event in ledger.events():
        if problem := _broken_link(event, found):
            found.report(FILE_NAME, problem)
        elif head and event.seq == head.events and event.hash != head.hash:
            found.report(FILE_NAME, f"event {event.seq} or one before it was rewritten: {HEAD_FILE} has another hash")
        if event.kind in ("artifact", "begin", "seal") and _intact(event):
            _read_frame(event, found, artifacts)
        found.events, found.head = event.seq or found.events, event.hash
    if head and head.events > found.events:
        found.report(FILE_NAME, f"{_span(found.events + 1, head.events)} removed from the end")
    if found.events and found.begin is None and not found.problems:
        found.report(FILE_NAME, "event 1 does not begin a stage")
    return artifacts


def _intact(event: Event) -> bool:
    return event.hash == event_hash(event.prev_hash, event.seq, event.kind, event.payload)


def _broken_link(event: Event, found: Inspection) -> str | None:
    if not isinstance(event.seq, int):
        return f"an event after event {found.events} has lost its number"
    if event.seq > found.events + 1:
        return f"{_span(found.events + 1, event.seq - 1)} removed"
    if event.seq <= found.events:
        return f"event {event.seq} stands twice"
    if not _intact(event):
        return f"event {event.seq} ({event.kind}) was changed or moved"
    if event.prev_hash != found.head:
        return f"event {event.seq} does not follow event {event.seq - 1}: one of them was changed or moved"
    return f"event {event.seq} was added after the seal" if found.seal else None


def _span(first: int, last: int) -> str:
    return f"event {first} was" if first == last else f"events {first} to {last} were"


def _read_frame(event: Event, found: Inspection, artifacts: dict[str, int]) -> None:
    try:
        payload = json.loads(event.payload)
        if event.kind == "artifact":
            artifacts[payload["hash"]] = event.seq
        elif event.kind == "seal":
            found.seal = Seal.model_validate(payload)
        elif payload["version"] > VERSION:
            raise BadInput(f"{found.folder} has ledger format {payload['version']}. Upgrade Trinity to open it.")
        else:
            found.begin = Begin.model_validate(payload)
    except (ValueError, LookupError, TypeError):
        found.report(FILE_NAME, f"event {event.seq} ({event.kind}) is malformed")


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
        # Files are written after the seal, so they outlive a seal that was cut off together with the head file.
        if (head and head.sealed) or _readable_files(found.folder):
            found.report(FILE_NAME, f"its seal, after event {found.events}, was removed")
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
            found.report(name, "was added")


def _readable_files(folder: Path) -> list[str]:
    """What could pass for an export of the ledger."""
    files = [file for pattern in _READABLE for file in folder.glob(pattern)]
    return sorted(file.relative_to(folder).as_posix() for file in files if file.name != HEAD_FILE)
