"""Pictures in the observations of built-in drivers."""

import io
from typing import Any, Literal

from PIL import Image

Observe = Literal["text", "image", "both"]


def png(picture: Any) -> bytes:
    """Encode a Pillow image or an array of pixels as PNG."""
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
