"""A harness for many conversations at once, which know nothing of each other and come with no id.

Notes are worked out from a request's own messages. A cache of checkpoints saves that work, and also holds what the
messages cannot give back: the answers to a module's `ask`, and the exchanges over vetoes and module calls.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from cachetools import LRUCache

from trinity.core.data import canonical
from trinity.core.messages import Content, Message
from trinity.core.model import Complete, Listener, ProviderError, Reply, Request, Turn
from trinity.core.tools import action_of_call
from trinity.harness.agent import ActorTraits
from trinity.harness.endpoint.cells import BorrowedCell, CellLender
from trinity.harness.endpoint.turns import turn_of
from trinity.harness.middleware import Checkpoint, Middleware, StepLog
from trinity.harness.module import Harness
from trinity.harness.runner import Runner
from trinity.models.translation import complete_for_agent
from trinity.sandbox.cells import Sandbox

_CACHE_CHARS, _LEAST_CHECKPOINT_CHARS = 64 << 20, 32 << 10
_SPARE_CELLS = 3


@dataclass(frozen=True)
class Answered:
    """One request's reply, and what the harness did for it."""

    reply: Reply
    turn: Turn | None = None
    log: StepLog = field(default_factory=StepLog)


class Conversations:
    def __init__(
        self, harness: Harness, sandbox: Sandbox, model: Complete, traits: ActorTraits, case: str | None = None
    ) -> None:
        """`case` is the id of the case being played, if there is one. Without one, this serves many."""
        self._harness, self._model, self._traits, self._case = harness, model, traits, case
        self._cells = CellLender(sandbox, spare=0 if case else _SPARE_CELLS)
        self._checkpoints: LRUCache[bytes, Checkpoint] = LRUCache(_CACHE_CHARS, _size)
        hooks = {module.hook for module in harness.modules}
        self._holds_replies = bool(hooks & {"tool", "veto", "repair"})
        self._can_be_rebuilt = not hooks & {"tool", "veto", "trim"} and not any(each.asks for each in harness.modules)

    async def answer(self, request: Request, listener: Listener | None = None) -> Answered:
        """Answer through the harness. Raises ModuleFault, ProviderError, and whatever the model and sandbox raise.

        `listener` gets the model's stream as it comes, unless the harness has to read a reply first.
        """
        if (turn := turn_of(request)) is None or self._harness.is_bare:
            return Answered(await self.unchanged(request, listener), turn)
        request, keys = request.model_copy(update={"turn": turn}), _keys(request)
        known = next((self._checkpoints[key] for key in reversed(keys[:-1]) if key in self._checkpoints), None)
        try:
            return await self._through_harness(request, keys[-1], known, listener)
        except ProviderError as error:
            signed = any(each.thinking for each in request.messages)
            if error.kind != "rejected" or known or self._can_be_rebuilt or not signed:
                raise
        # The thinking may have been signed after exchanges that are no longer known.
        request = request.model_copy(update={"messages": tuple(each.unsigned() for each in request.messages)})
        return await self._through_harness(request, keys[-1], None, listener)

    async def unchanged(self, request: Request, listener: Listener | None = None) -> Reply:
        """Send a request to the model, past the harness."""
        assert request.wire is not None
        wire = request.wire.model_copy(update={"listener": listener})
        request = request.model_copy(update={"wire": wire, "turn": None})
        return await complete_for_agent(self._model, request, self._traits.protocols, self._traits.native_tools)

    async def aclose(self) -> None:
        await self._cells.aclose()

    async def _through_harness(
        self, request: Request, key: bytes, known: Checkpoint | None, listener: Listener | None
    ) -> Answered:
        cell = BorrowedCell(self._cells)

        async def model(asked: Request) -> Reply:
            cell.release()
            is_final = not self._holds_replies and asked.turn is not None and not asked.turn.aside
            return await self.unchanged(asked, listener if is_final else None)

        has_code = any(module.source for module in self._harness.modules)
        middleware = Middleware(Runner(self._harness, cell if has_code else None, self._case), model)
        if known:
            middleware.restore(known, request.messages)
        try:
            reply = await middleware.complete(request)
        finally:
            cell.release()
        if has_code and _size(checkpoint := middleware.checkpoint()) <= _CACHE_CHARS:
            self._checkpoints[_next_key(key, Message.assistant(reply))] = checkpoint
        return Answered(reply, request.turn, middleware.log)


def _keys(request: Request) -> Sequence[bytes]:
    """A hash of the conversation up to each message. It ignores what agents change when they send a reply back."""
    keys = [request.system.encode()]
    for message in request.messages:
        keys.append(_next_key(keys[-1], message))
    return keys


def _next_key(key: bytes, message: Content) -> bytes:
    is_reply = isinstance(message, Message) and message.role == "assistant"
    calls = [[call.id, action_of_call(call)] for call in message.tool_calls]
    texts = [text.strip() for text in message.texts] if is_reply else message.texts
    return hashlib.sha256(b"".join([key, canonical([is_reply, texts, calls]).encode(), *message.images])).digest()


def _size(checkpoint: Checkpoint) -> int:
    texts = (each.texts if isinstance(each, Message) else each for each in checkpoint.history)
    held = sum(len(text) for own in texts for text in own) + len(canonical(checkpoint.memory.carries))
    return max(held, _LEAST_CHECKPOINT_CHARS)
