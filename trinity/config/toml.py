"""Reading TOML, with errors for people."""

import re
import tomllib
from pathlib import Path
from typing import Any

from trinity.core.errors import BadInput
from trinity.core.files import read_typed

_PASTED = {
    "\u00a0": "a no-break space",
    "\u201c": "a curly quote",
    "\u201d": "a curly quote",
    "```": "a Markdown fence",
}


def read_toml(path: Path) -> dict[str, Any]:
    text = read_typed(path)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise BadInput(f"{path}: is not valid TOML: {error}.{_pasted(text, str(error))}") from None
    except RecursionError:
        raise BadInput(f"{path}: is nested too deeply to be read.") from None


def _pasted(text: str, error: str) -> str:
    """Name any hard-to-see character that pasting from a web page left on the faulty line."""
    number = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(number[1]) - 1] if number else ""
    return next(
        (f" That line holds {name}; type it again without." for mark, name in _PASTED.items() if mark in line), ""
    )
