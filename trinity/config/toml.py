"""Reading TOML, with errors for people."""

import tomllib
from pathlib import Path
from typing import Any

from trinity.core.errors import BadInput
from trinity.core.files import read_typed


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_typed(path))
    except ValueError as error:
        raise BadInput(f"{path}: is not valid TOML: {error}.") from None
    except RecursionError:
        raise BadInput(f"{path}: is nested too deeply to be read.") from None
