"""What the user's own agent asked in one episode, before any harness changed it."""

from dataclasses import dataclass, field

from trinity.adapters.repeats import tokens_of
from trinity.core.data import JsonObject, canonical, digest, sha256
from trinity.core.model import Request, Wire
from trinity.models.wire.dialect import BOOKKEEPING

#: The parts of a request's envelope that the ledger holds as text. Its conversation has only the system prompt.
_RECORDED = ("system", "instructions", "messages", "input", "tools")


def deciding_fields(wire: Wire) -> JsonObject:
    """The fields of a request, beside its conversation, that can change the reply."""
    return {key: value for key, value in wire.envelope.items() if key not in (*BOOKKEEPING, "model")}


@dataclass
class AgentRequests:
    _texts: set[str] = field(default_factory=set)
    _images: set[bytes] = field(default_factory=set)
    _settings: set[str] = field(default_factory=set)

    def add(self, request: Request) -> None:
        # After the first request, the assistant's messages are the model's own and no part of the case.
        given = [each for each in request.messages if each.role == "user" or not self._texts]
        self._texts.update([request.system, *(each.text for each in given)])
        self._images.update(image for each in given for image in each.images)
        if request.wire:
            fields = deciding_fields(request.wire).items()
            self._settings.add(canonical({key: value for key, value in fields if key not in _RECORDED}))

    def hashes(self) -> dict[str, str]:
        """The episode's `shown` and `settings`. Neither depends on the order of the requests."""
        if not self._texts:
            return {}
        shown = sorted({*(" ".join(tokens_of(text)) for text in self._texts), *map(sha256, self._images)})
        return {"shown": digest(shown)[:16], "settings": digest(sorted(self._settings))[:16]}
