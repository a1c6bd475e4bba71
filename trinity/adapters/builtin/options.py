"""Reading a built-in driver's options."""

import io
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from PIL import Image
from pydantic import ValidationError

from trinity.core.data import Record, causes
from trinity.core.errors import BadInput

R = TypeVar("R", bound=Record)
Observe = Literal["text", "image", "both"]


def read_options(shape: type[R], options: Mapping[str, Any]) -> R:
    try:
        return shape.model_validate(options)
    except ValidationError as error:
        first = causes(error)[0]
        fixes = {"missing": "is missing; add it", "extra_forbidden": f"is unknown; use {', '.join(shape.model_fields)}"}
        raise BadInput(f"options.{first['loc'][0]}: {fixes.get(first['type'], first['msg'])}") from None


def png(picture: Any) -> bytes:
    """Of a Pillow image, or of an array of pixels."""
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
