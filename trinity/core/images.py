"""Images inside JSON, as data URLs."""

import base64
import re

from trinity.core.driver import media_type

_HEAD = re.compile(r"data:image/\w+;base64,")


def data_url(image: bytes) -> str:
    return f"data:{media_type(image)};base64,{base64.b64encode(image).decode()}"


def is_data_url(value: object) -> bool:
    return isinstance(value, str) and _HEAD.match(value) is not None


def image_in(url: str) -> bytes:
    """Raises ValueError for anything but an image's data URL."""
    if not is_data_url(url):
        raise ValueError("an image must be given whole, and not by its name")
    return base64.b64decode(url.partition(",")[2])
