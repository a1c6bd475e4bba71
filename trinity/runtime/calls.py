"""A run's model calls. Each is found in the journal, or else capped and recorded around the model's client."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from functools import cache, lru_cache, partial

from cachetools import LRUCache

from trinity.config.model import ModelConfig
from trinity.config.prices import bill, price_of
from trinity.config.project import Project
from trinity.core.data import JsonObject, canonical, compact, differences
from trinity.core.errors import BadInput, Outage, Rejected, TechnicalFailure
from trinity.core.messages import Message
from trinity.core.model import Model, ProviderError, Reply, Request, Role, Usage
from trinity.core.notices import Command, OptionName
from trinity.core.progress import Progress
from trinity.core.schemas import object_of, one_of
from trinity.ledger.budget import Budget, Reservation
from trinity.ledger.journal import Address, Journal
from trinity.models.bounds import bound_of
from trinity.models.client import ModelClient, send_at
from trinity.models.providers import Callee
from trinity.models.thinking import ThinkingRoom
from trinity.models.wire.demands import stored_in
from trinity.runtime.added_limit import OUTGROWN, notice_of, with_added_limit
from trinity.runtime.reuse import EarlierReplies, Paid

_TURNS_KEPT, _IDS_KEPT = 4096, 65_536

PROBE = Request(
    system="",
    messages=(Message.user('Reply with {"ok": true}.'),),
    reply_schema=object_of(ok=one_of([True])),
    max_tokens=16,
)


Call = Callable[[Address, Role, Request], Awaitable[Reply]]


class Unrecorded(Exception):
    """A call has no recorded reply, and no new call may be made."""


class Calls:
    def __init__(
        self,
        project: Project,
        journal: Journal,
        budget: Budget,
        progress: Progress,
        model_for: Callable[[Callee], Model] | None,
        rooms: dict[str, ThinkingRoom],
    ) -> None:
        """`rooms` is filled by the models' names, and outlives the stage."""
        self._rooms, self.earlier = rooms, EarlierReplies()
        self._journal, self._budget, self._model_for = journal, budget, model_for
        self._progress, self._concurrency = progress, project.limits.concurrency
        self._slots = asyncio.Semaphore(project.limits.concurrency)
        # Each step of an episode repeats all of its earlier turns.
        self._put_words = lru_cache(maxsize=_TURNS_KEPT)(
            lambda role, text: self._put_turn({"role": role, "text": text, "images": [], "thinking": []})
        )
        self._clients: dict[str, ModelClient] = {}
        #: The tokens of what services keep from earlier replies, by the ids that later requests may name.
        self._stored: LRUCache[str, int] = LRUCache(_IDS_KEPT)
        self._told_of_limit = False

    def close(self) -> None:
        """From now on serve only recorded replies."""
        self._model_for = None

    @property
    def is_closed(self) -> bool:
        return self._model_for is None

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        """Serve only recorded replies for a while."""
        model_for, self._model_for = self._model_for, None
        try:
            yield
        finally:
            self._model_for = model_for

    async def call(self, callee: Callee, address: Address, role: Role, request: Request) -> Reply:
        """Raises TechnicalFailure if this one request cannot be answered, and TrinityError if the run must stop."""
        reply = await self._reply(callee, address, role, request)
        self._room(callee).notice(reply)
        if usage := reply.usage:
            self._stored.update(stored_in(reply.origin, usage.input_tokens, usage.output_tokens))
        return reply

    async def _reply(self, callee: Callee, address: Address, role: Role, request: Request) -> Reply:
        shape = self._shape(callee, request)
        if reply := self._recorded(address, shape):
            return reply
        if rejection := self._journal.find("rejected", address):
            raise Rejected(rejection["problem"])
        if not self.is_closed and (paid := self.earlier.take(address, shape)):
            return self._reuse(callee, address, role, shape, paid)
        async with self._slots:
            try:
                return await self._client(callee).complete(
                    partial(self._attempt, callee, address, role, shape, request)
                )
            except ProviderError as error:
                raise await self._give_up(callee, address, role, error) from None

    def _reuse(self, callee: Callee, address: Address, role: Role, shape: JsonObject, paid: Paid) -> Reply:
        """Record an earlier reply with the price that it had, so that reports show what this run's work costs."""
        attempt = (self._journal.find("call", address) or {"attempt": 0})["attempt"] + 1
        self._budget.reuse(callee.config.model, paid.usd)
        sent: JsonObject = {"attempt": attempt, "role": role, "reserved_usd": paid.reserved_usd, "request": shape}
        self._journal.record_soon("call", address, sent | {"reused": True})
        self._journal.record_soon("reply", address, {"attempt": attempt, "usd": paid.usd, "reply": paid.reply})
        return Reply.model_validate(paid.reply)

    def _recorded(self, address: Address, shape: JsonObject) -> Reply | None:
        if (recorded := self._journal.find("reply", address)) is None:
            return None
        # A journal that holds replies without their requests asks for them to be matched by address alone.
        call = self._journal.find("call", address)
        if call is None or (call["request"] == shape and call["attempt"] == recorded["attempt"]):
            return Reply.model_validate(recorded["reply"])
        if ("reply", address) in self._journal.carried_over:
            return None
        if address in self._journal.rewordable and not self._journal.replaying:
            return Reply.model_validate(recorded["reply"])
        raise self._budget.stop(_mismatch(address, call["request"], shape))

    def _shape(self, callee: Callee, request: Request) -> JsonObject:
        """The request by the hashes of its parts, which are stored once however many calls repeat them."""
        put, tools = self._journal.artifacts.put, [tool.as_json() for tool in request.tools]
        system = [self._put_words("system", request.system)] if request.system else []
        return {
            **({"tools": put(compact(tools).encode())} if tools else {}),
            "model": callee.identity(),
            "messages": [*system, *map(self._put_message, request.messages)],
            "schema": put(compact(request.reply_schema).encode()),
            "max_tokens": request.max_tokens,
        }

    def _put_message(self, message: Message) -> str:
        if message.is_plain:
            return self._put_words(message.role, message.text)
        return self._put_turn(_by_hashes(message.model_dump(exclude={"origin"}), self._journal.artifacts.put))

    def _put_turn(self, turn: object) -> str:
        return self._journal.artifacts.put(canonical(turn).encode())

    def _room(self, callee: Callee) -> ThinkingRoom:
        if callee.name not in self._rooms:
            self._rooms[callee.name] = ThinkingRoom(callee.config)
        return self._rooms[callee.name]

    def _client(self, callee: Callee) -> ModelClient:
        if (name := callee.name) not in self._clients:
            self._clients[name] = ModelClient(
                callee.config.retries, self._concurrency, lambda text: self._progress.say(f"models.{name}: {text}")
            )
        return self._clients[name]

    async def _attempt(
        self, callee: Callee, address: Address, role: Role, shape: JsonObject, request: Request, start: float = 0
    ) -> Reply:
        if self._model_for is None:
            raise Unrecorded(address)
        model, config = self._model_for(callee), callee.config
        last, room = self._journal.find("call", address) or {"attempt": 0, "request": None}, self._room(callee)
        request = request.model_copy(update={"address": address})

        def once(added_limit: int | None = None) -> Callable[[], Awaitable[Reply]]:
            send = partial(send_at, model, start=start)
            if added_limit:
                return partial(with_added_limit, send, request, added_limit)
            return partial(room.attempt, send, request, room.widened(request))

        # A posted request outlives the process. So a stop need not wait for it, and a restart is no new attempt.
        posted = config.provider == "mailbox"
        failed = self._journal.find("error", address) or {"attempt": 0}
        if posted and last["request"] == shape and failed["attempt"] != last["attempt"]:
            return await self._send(once(), address, config, role, last["attempt"], Reservation(0))
        attempt = last["attempt"] + 1
        cut_at = last.get("added_limit", 0) if failed.get("message") == OUTGROWN else 0
        # The room for thinking may grow while this waits for its reservation.
        bound = cache(lambda _: bound_of(room.widened(request), config, self._stored))
        async with self._budget.reserving(config.model, lambda: bound(room.tokens), cut_at) as held:
            send = partial(self._send, once(held.added_limit), address, config, role, attempt)
            reserved = held.usd if price_of(config) else None
            sent: JsonObject = {"attempt": attempt, "role": role, "reserved_usd": reserved, "request": shape}
            if held.added_limit:
                sent["added_limit"] = held.added_limit
                if not self._told_of_limit:
                    self._told_of_limit = True
                    self._progress.say(notice_of(held.added_limit))
            await self._journal.record("call", address, sent)
            if not posted:
                return await send(held)
        return await send(Reservation(0))

    async def _send(
        self,
        once: Callable[[], Awaitable[Reply]],
        address: Address,
        config: ModelConfig,
        role: Role,
        attempt: int,
        held: Reservation,
    ) -> Reply:
        def book(usage: Usage) -> None:
            held.billed, held.written = bill(config, usage), usage.output_tokens * (role == "actor")

        try:
            reply = await once()
        except ProviderError as error:
            if error.usage:
                book(error.usage)
            elif not error.maybe_billed:
                held.billed = 0.0
            failure: JsonObject = {"attempt": attempt, "usd": held.billed, "maybe_billed": error.maybe_billed}
            failure |= {"reply": {"usage": error.usage.as_json()}} if error.usage else {}
            await self._journal.record("error", address, failure | {"message": str(error)})
            raise
        held.answered = True
        if reply.usage:
            book(reply.usage)
        self._journal.record_soon("reply", address, {"attempt": attempt, "usd": held.billed, "reply": reply.as_json()})
        return reply

    async def _give_up(self, callee: Callee, address: Address, role: Role, error: ProviderError) -> Exception:
        """Blame the request only if the model still answers another: an outage must not become a run of holes."""
        if error.kind in ("transient", "rejected"):
            try:
                await self._attempt(callee, address.at(probe=1), role, self._shape(callee, PROBE), PROBE)
                answers = True
            except ProviderError as failure:
                answers = failure.kind == "starved"
            if answers:
                problem = f"the {role} model failed: {error}"
                if error.kind == "transient" or role != "actor":
                    return TechnicalFailure(problem)
                await self._journal.record("rejected", address, {"problem": problem})
                return Rejected(problem)
        name, url = callee.name, callee.config.base_url
        where = f"\nIt was asked as the {role}." + (f" Its base_url is {url}." if url else "")
        return self._budget.stop(Outage(f"models.{name} does not answer: {error}{where}"))


async def failing_again(journal: Journal, address: Address, call: Callable[[], Awaitable[Reply]]) -> Reply:
    """Record a call's failure, and repeat it on a resume. For calls whose failure later work is built on."""
    if recorded := journal.find("unanswered", address):
        raise TechnicalFailure(recorded["problem"])
    try:
        return await call()
    except TechnicalFailure as failure:
        if not isinstance(failure, Rejected):  # That is on record already.
            await journal.record("unanswered", address, {"problem": str(failure)})
        raise


def _by_hashes(value: object, put: Callable[[bytes], str]) -> object:
    """Replace each image by its hash."""
    if isinstance(value, dict):
        return {key: _by_hashes(item, put) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_by_hashes(item, put) for item in value]
    return put(value) if isinstance(value, bytes) else value


def _mismatch(address: Address, earlier: JsonObject, shape: JsonObject) -> BadInput:
    def by_turn(request: JsonObject) -> JsonObject:
        assert isinstance(request["messages"], list)
        return request | {"messages": {str(turn): name for turn, name in enumerate(request["messages"], 1)}}

    change = differences(by_turn(earlier), by_turn(shape))[0]
    return BadInput(
        f"The recorded reply at {address} is for another request: the hash of {change}. The `prompts` view of ",
        Command("sql"),
        " shows the recorded text. If the driver does not replay from its instance, set replayable = false for the "
        "task. Either way, start a new run with another ",
        OptionName("out"),
        ".",
    )
