"""Reading a built-in driver's options."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from trinity.core.data import Record
from trinity.core.errors import BadInput
from trinity.core.text import root_errors

R = TypeVar("R", bound=Record)


def read_options(shape: type[R], options: Mapping[str, Any]) -> R:
    try:
        return shape.model_validate(options)
    except ValidationError as error:
        first = root_errors(error)[0]
        fixes = {"missing": "is missing; add it", "extra_forbidden": f"is unknown; use {', '.join(shape.model_fields)}"}
        raise BadInput(
            f"options.{first['loc'][0]}: {fixes.get(first['type'], first['msg'].removeprefix('Value error, '))}"
        ) from None
