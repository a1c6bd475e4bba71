"""Each protocol by its name."""

from trinity.models.wire.chat import CHAT
from trinity.models.wire.dialect import Dialect
from trinity.models.wire.messages import MESSAGES
from trinity.models.wire.responses import RESPONSES

DIALECTS: dict[str, Dialect] = {each.name: each for each in (CHAT, RESPONSES, MESSAGES)}
