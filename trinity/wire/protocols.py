"""Each protocol by its name."""

from trinity.wire.chat import CHAT
from trinity.wire.dialect import Dialect
from trinity.wire.messages import MESSAGES
from trinity.wire.responses import RESPONSES

DIALECTS: dict[str, Dialect] = {each.name: each for each in (CHAT, RESPONSES, MESSAGES)}
