"""Applies a harness to many conversations at once, as they arrive over HTTP with no id.

The modules' notes can be worked out from a request's own messages. A cache of checkpoints saves that work, and also
holds what the messages do not show: the answers to a module's `ask`, and the exchanges over vetoes and module calls.
"""

import asyncio
import contextlib
import hashlib
from collections.abc import Awaitable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from cachetools import LRUCache
from pydantic import JsonValue

from trinity.core.data import JsonObject, canonical
from trinity.core.errors import TrinityError
from trinity.core.messages import Message
from trinity.core.model import Complete, Listener, ProviderError, Reply, Request, Turn
from trinity.core.tools import action_of_call
from trinity.harness.agent import ActorTraits
from trinity.harness.formats import turn_of
from trinity.harness.middleware import Checkpoint, Middleware, StepLog
from trinity.harness.module import Harness
from trinity.harness.runner import Runner
from trinity.models.translation import complete_for_agent
from trinity.sandbox.cells import Cell, Sandbox, SandboxFault

_CACHE_CHARS, _MIN_CHECKPOINT_CHARS = 64 << 20, 32 << 10
_MAX_CELLS, _SPARE_CELLS = 8, 3


@dataclass(frozen=True)
class Answered:
    """One request's reply, and what the harness did for it. The last three fields are as in `Middleware`."""

    reply: Reply
    turn: Turn | None = None
    log: StepLog = field(default_factory=StepLog)
    prompt_unrecognised: bool = False


class Conversations:
    def __init__(
        self, harness: Harness, sandbox: Sandbox, model: Complete, traits: ActorTraits, case: str | None = None
    ) -> None:
        """In a run, `case` is the id of the one case being played. In production it is None."""
        self._harness, self._model, self._traits, self._case = harness, model, traits, case
        self._cells = CellLender(sandbox, spare=0 if case else _SPARE_CELLS)
        self._checkpoints: LRUCache[bytes, Checkpoint] = LRUCache(_CACHE_CHARS, _size)
        self._reads_replies = bool(harness.modules_at("reply", "query", "proposal"))
        #: Whether the model's history can hold something that the agent's messages are not enough to work out again.
        self._needs_checkpoints = bool(harness.modules_at("context", "query", "proposal")) or any(
            module.asks for module in harness.modules
        )

    async def answer(self, request: Request, listener: Listener | None = None) -> Answered:
        """Answer through the harness. Raises ModuleFault, ProviderError, and whatever the model and sandbox raise.

        `listener` gets the model's stream as it comes, unless a module has to read the whole reply first.
        """
        if self._harness.is_bare:
            return Answered(await self.unchanged(request, listener), turn_of(request))
        request = _with_listener(request, None if self._reads_replies else listener)
        *earlier, key = accumulate(request.messages, _next_key, initial=request.system.encode())
        known = next((self._checkpoints[each] for each in reversed(earlier) if each in self._checkpoints), None)
        try:
            return await self._through_harness(request, key, known)
        except ProviderError as error:
            is_signed = any(each.thinking for each in request.messages)
            if error.kind != "rejected" or known or not self._needs_checkpoints or not is_signed:
                raise
        # The provider may have signed its thinking over a history that is no longer cached, so try again without it.
        request = request.model_copy(update={"messages": tuple(each.unsigned() for each in request.messages)})
        return await self._through_harness(request, key, None)

    def unchanged(self, request: Request, listener: Listener | None = None) -> Awaitable[Reply]:
        """Send a request to the model without the harness."""
        return self._send(_with_listener(request, listener))

    async def aclose(self) -> None:
        await self._cells.aclose()

    def _send(self, request: Request) -> Awaitable[Reply]:
        return complete_for_agent(self._model, request, self._traits.protocols, self._traits.native_tools)

    async def _through_harness(self, request: Request, key: bytes, known: Checkpoint | None) -> Answered:
        cell = BorrowedCell(self._cells)

        def model(outgoing: Request) -> Awaitable[Reply]:
            cell.release()
            return self._send(outgoing)

        harness = Middleware(Runner(self._harness, cell if self._harness.has_code else None, self._case), model)
        if known:
            harness.restore(known, request.messages)
        try:
            reply = await harness.complete(request)
        finally:
            cell.release()
        if self._harness.has_code and harness.turn and _size(checkpoint := harness.checkpoint()) <= _CACHE_CHARS:
            self._checkpoints[_next_key(key, Message.assistant(reply))] = checkpoint
        return Answered(reply, harness.turn, harness.log, harness.prompt_unrecognised)


def _with_listener(request: Request, listener: Listener | None) -> Request:
    if request.wire is None or listener is None:
        return request
    return request.model_copy(update={"wire": request.wire.model_copy(update={"listener": listener})})


def _next_key(key: bytes, message: Message) -> bytes:
    """Extend a conversation's hash by one message. It ignores the details that agents change in a reply they resend."""
    is_reply = message.role == "assistant"
    calls = [[call.id, action_of_call(call)] for call in message.tool_calls]
    texts = [text.strip() for text in message.texts] if is_reply else message.texts
    return hashlib.sha256(b"".join([key, canonical([is_reply, texts, calls]).encode(), *message.images])).digest()


def _size(checkpoint: Checkpoint) -> int:
    messages = (each.texts if isinstance(each, Message) else each for each in checkpoint.history)
    chars = sum(len(text) for texts in messages for text in texts) + len(canonical(checkpoint.memory.carries))
    return max(chars, _MIN_CHECKPOINT_CHARS)


class Loan(NamedTuple):
    cell: Cell
    stack: contextlib.AsyncExitStack
    #: Whether the cell was opened in advance. If so, it may have died while it waited.
    was_spare: bool = False


class CellLender:
    """Lends sandbox cells to requests only while their modules run, so that a slow model does not tie any up.

    No cell serves two requests. Loading the modules takes some 5 ms, so up to `spare` fresh cells are kept ready.
    """

    def __init__(self, sandbox: Sandbox, spare: int = 0) -> None:
        self._sandbox, self._free, self._spare = sandbox, asyncio.Semaphore(_MAX_CELLS), spare
        self._ready: list[Loan] = []
        self._preparing = 0
        self._replacing: set[asyncio.Task[None]] = set()
        #: The sources that have run so far, which a spare cell loads in advance.
        self.sources: dict[str, None] = {}

    async def lend(self, *, fresh: bool = False) -> Loan:
        await self._free.acquire()
        try:
            return self._ready.pop(0) if self._ready and not fresh else await self._open()
        except BaseException:
            self._free.release()
            raise

    def take_back(self, loan: Loan) -> None:
        """Close and replace a cell in the background."""
        self._replacing.add(task := asyncio.create_task(self._replace(loan)))
        task.add_done_callback(self._replacing.discard)

    async def aclose(self) -> None:
        self._spare = 0
        await asyncio.gather(*self._replacing)
        while self._ready:
            await self._ready.pop().stack.aclose()

    async def _open(self) -> Loan:
        stack = contextlib.AsyncExitStack()
        return Loan(await stack.enter_async_context(self._sandbox.cell()), stack)

    async def _replace(self, used: Loan) -> None:
        try:
            await used.stack.aclose()
        finally:
            self._free.release()
        # Under load each cell is needed at once, and loading it in advance would only delay the request that waits.
        if len(self._ready) + self._preparing < self._spare and not self._free.locked():
            self._preparing += 1
            with contextlib.suppress(TrinityError):  # The next request meets the same error, and reports it.
                loan = await self._open()
                for source in [*self.sources]:
                    with contextlib.suppress(SandboxFault):
                        await loan.cell.run(source, {}, None)
                self._ready.append(loan._replace(was_spare=True))
            self._preparing -= 1


class BorrowedCell:
    """A cell that is borrowed on first use, and again after each `release`. Modules keep no state in a cell."""

    def __init__(self, lender: CellLender) -> None:
        self._lender = lender
        self._loan: Loan | None = None

    async def run(self, source: str, inputs: JsonObject, carry: JsonValue) -> tuple[JsonValue, JsonValue]:
        self._lender.sources[source] = None
        if self._loan is None:
            self._loan = await self._lender.lend()
            try:
                return await self._loan.cell.run(source, inputs, carry)
            except SandboxFault as fault:
                if not self._loan.was_spare or str(fault) != "died":
                    raise
            self.release()
            self._loan = await self._lender.lend(fresh=True)
        return await self._loan.cell.run(source, inputs, carry)

    def release(self) -> None:
        if self._loan is not None:
            self._lender.take_back(self._loan)
        self._loan = None
