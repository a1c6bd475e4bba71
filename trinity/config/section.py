"""What the tables of a project file have in common."""

from typing import Annotated

from pydantic import ConfigDict, Field

from trinity.core.data import Record

Count = Annotated[int, Field(strict=True, ge=1, le=100_000)]
Dollars = Annotated[float, Field(strict=True, ge=0)]
Seconds = Annotated[float, Field(strict=True, gt=0, le=86_400)]
Name = Annotated[str, Field(min_length=1, max_length=100, pattern=r"^[^\x00-\x1f\x7f]+$")]


class Section(Record):
    model_config = ConfigDict(hide_input_in_errors=True)
