"""Ids that carry state.

A service wants some things back that an agent's protocol has no field for, or that the service never stored. An id is
the one thing that every agent returns. So the state travels in the id, and any replica of the proxy can read it.
"""

import base64
from contextlib import suppress
from typing import Any

from trinity.core.data import compact, parse_json

#: Begins the id of a tool call that a module made, and that no service has signed.
MODULE_CALL = "repaired_"
_SEPARATOR = "__trinity_"


def with_state(name: str, state: Any) -> str:
    """Return an id that holds any JSON value. It adds only letters, digits, _ and -."""
    return name + _SEPARATOR + base64.urlsafe_b64encode(compact(state).encode()).decode().rstrip("=")


def split_state(name: Any) -> tuple[Any, Any]:
    """Undo `with_state`. Any other id comes back as it is, with None."""
    if isinstance(name, str) and _SEPARATOR in name:
        plain, _, encoded = name.partition(_SEPARATOR)
        with suppress(ValueError):
            return plain, parse_json(base64.urlsafe_b64decode(encoded + "=="))
    return name, None
