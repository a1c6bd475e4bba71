"""The settings that every sandbox back end gives its guest program."""

import json
from collections.abc import Sequence
from pathlib import Path

GUEST = Path(__file__).with_name("guest.py")
VARIABLES = {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1", "LC_ALL": "C.UTF-8"}
#: For a guest that preloads packages, which may want to write their caches.
SCRATCH, SCRATCH_BYTES = "/tmp", 64 << 20


def memory_bytes(preload: Sequence[str]) -> int:
    return 2 << 30 if preload else 1 << 30


def settings(preload: Sequence[str], path: Sequence[str]) -> str:
    """The guest's one argument."""
    variables = VARIABLES | ({"HOME": SCRATCH} if preload else {})
    return json.dumps({"path": path, "preload": preload, "memory": memory_bytes(preload), "variables": variables})
