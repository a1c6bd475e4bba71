"""The three HTTP protocols that agents and models speak, read and written without losing unknown fields."""

from trinity.models.wire.chat import CHAT
from trinity.models.wire.dialect import Dialect
from trinity.models.wire.messages import MESSAGES
from trinity.models.wire.responses import RESPONSES

DIALECTS: dict[str, Dialect] = {each.name: each for each in (CHAT, RESPONSES, MESSAGES)}
