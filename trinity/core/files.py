"""Reading files with errors that say what to fix, and writing files safely."""

import contextlib
import gzip
import json
import os
import re
import secrets
import tomllib
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from trinity.core.data import Record, parse_json
from trinity.core.errors import BadInput, TrinityError
from trinity.core.notices import Notice
from trinity.core.text import clip, explain

R = TypeVar("R", bound=Record)

MAX_TEXT_FILE_BYTES, MAX_SAVED_BYTES = 1_000_000, 64 << 20
#: The names that an author may give a module, a world or an axis. They are safe to use in file names.
PLAIN_NAME = re.compile("[a-z][a-z0-9_]{0,39}")
#: What pasting from a web page may leave in a file, and is hard to see there.
_PASTED = {"a no-break space": "\u00a0", "a curly quote": "[\u201c\u201d]", "a Markdown fence": "```"}


def read_text_file(path: Path, max_bytes: int = MAX_TEXT_FILE_BYTES) -> str:
    """Read text in UTF-8 or UTF-16, with or without a byte order mark or gzip, and normalise its newlines."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"{path}: cannot be read ({getattr(error, 'strerror', None) or error}).") from None
    if len(data) > max_bytes:
        raise BadInput(f"{path}: is larger than the limit of {max_bytes:,} bytes.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}: line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text_file(path)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1] if number else ""
        pasted = next((name for name, pattern in _PASTED.items() if re.search(pattern, line)), None)
        hint = f" That line holds {pasted}; type it again without." if pasted else ""
        raise BadInput(f"{path}: is not valid TOML: {error}.{hint}") from None
    except RecursionError:
        raise BadInput(f"{path}: is nested too deeply to be read.") from None


def read_versioned(file: Path, shape: type[R], remedy: str) -> R:
    """Read a JSON file that Trinity saved. `remedy` tells the user what to do if it is damaged."""
    try:
        table = parse_json(read_text_file(file, MAX_SAVED_BYTES))
        version = table.get("version") if isinstance(table, dict) else None
        if isinstance(version, int) and version > shape.model_fields["version"].default:
            raise BadInput(f"{file} has format {version}. Upgrade Trinity to open it.")
        return shape.model_validate(table)
    except ValueError as error:
        raise BadInput(f"{file} is damaged: {clip(explain(error), 300)}. {remedy}") from None


@contextlib.contextmanager
def locked_folder(folder: Path, if_taken: str | Notice) -> Iterator[None]:
    """Create a folder and lock it for this process. If another holds the lock, `if_taken` is the error."""
    import filelock  # Only writers need it, and every driver's process imports this file.

    folder.mkdir(parents=True, exist_ok=True)
    # A soft lock would outlive a killed process. The file stays, since it marks the folder as Trinity's.
    lock = filelock.FileLock(folder / ".lock", thread_local=False, fallback_to_soft=False, preserve_lock_file=True)
    try:
        held = lock.acquire(blocking=False)
    except filelock.Timeout:
        raise TrinityError(if_taken) from None
    with held:
        yield


def write_new(path: Path, data: bytes, option: str) -> None:
    """Write a file that must not exist yet. `option` is the command-line option that named it."""
    try:
        with path.open("xb") as file:
            file.write(data)
    except OSError as error:
        raise BadInput(f"{path}: cannot be made ({error.strerror}). {option} must name a new file.") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield an unused name beside `path`. The file that is written there then takes its place, in one step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".trinity-{secrets.token_hex(8)}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as partial, partial.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
