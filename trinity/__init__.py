"""Trinity makes a frozen model better at its owner's tasks, and proves by how much.

The names in `__all__` are the public Python interface. Every subpackage is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trinity.api import compare, optimize
    from trinity.core.driver import Axis, Driver, Observation, Receipt, Route, Session
    from trinity.core.errors import TrinityError
    from trinity.harness.module import Harness
    from trinity.harness.trained import load
    from trinity.reports.live import live_metrics

__version__ = "0.6.0"
__all__ = [
    "Axis",
    "Driver",
    "Harness",
    "Observation",
    "Receipt",
    "Route",
    "Session",
    "TrinityError",
    "compare",
    "live_metrics",
    "load",
    "optimize",
]
_HOMES = {
    "TrinityError": "trinity.core.errors",
    "live_metrics": "trinity.reports.live",
    "load": "trinity.harness.trained",
    "Harness": "trinity.harness.module",
    "optimize": "trinity.api",
    "compare": "trinity.api",
}


def __getattr__(name: str) -> object:
    # Loaded on use, so that `trinity --help` does not wait for pydantic.
    if name in __all__:
        return getattr(import_module(_HOMES.get(name, "trinity.core.driver")), name)
    raise AttributeError(f"module 'trinity' has no attribute {name!r}")
