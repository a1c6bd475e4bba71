"""Watching the processes that a test has started."""

import contextlib
import time
from pathlib import Path


def wait_until(condition, seconds=60, every=0.05):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it did not come to that"
        time.sleep(every)


def marked(mark, name):
    """The live processes of this name that began with MARK set to `mark`."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if name in (process / "comm").read_text() and f"MARK={mark}".encode() in (process / "environ").read_bytes():
                found.append(int(process.name))
    return found
