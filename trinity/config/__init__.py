"""The project file and its tables. This module has what all tables have in common."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import ConfigDict, Field

from trinity.core.data import Record

Count = Annotated[int, Field(strict=True, ge=1, le=100_000)]
Dollars = Annotated[float, Field(strict=True, ge=0)]
Seconds = Annotated[float, Field(strict=True, gt=0, le=86_400)]
Name = Annotated[str, Field(min_length=1, max_length=100, pattern=r"^[^\x00-\x1f\x7f]+$")]
PathText = Annotated[str, Field(max_length=2000, pattern=r"^[^\x00]*$")]


def plain_url(url: str | None) -> str | None:
    if url is not None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError('must be a URL such as "http://127.0.0.1:8080/v1"')
        if parts.username or parts.password or parts.query:
            raise ValueError("must hold no password and no query; name the key's variable in api_key_env")
    return url


class Section(Record):
    model_config = ConfigDict(hide_input_in_errors=True)
