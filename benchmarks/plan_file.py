"""A benchmark's plan, as a TOML file."""

import tomllib
from pathlib import Path
from typing import Self

from trinity.core.data import Record
from trinity.core.errors import BadInput


class PlanFile(Record):
    @classmethod
    def read(cls, file: Path) -> Self:
        try:
            return cls.model_validate(tomllib.loads(file.read_text("utf-8")))
        except (OSError, ValueError) as error:
            raise BadInput(f"{file} is not a plan: {error}") from None
