"""Where a model is served, and whether that is on this machine."""

import ipaddress
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ModelAccess:
    """What an agent needs to reach its model. The OpenAI and the Anthropic SDKs both take this `base_url`."""

    base_url: str
    api_key: str = field(repr=False)
    model: str


def is_loopback(name: str | None) -> bool:
    try:
        return name == "localhost" or ipaddress.ip_address(name or "").is_loopback
    except ValueError:
        return False
