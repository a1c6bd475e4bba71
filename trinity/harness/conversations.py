"""Applies a harness to the conversations of the user's own agent, as they arrive over HTTP with no id.

What the model is sent depends only on the request, so a test, any replica and a restarted proxy all send the same.
The modules are replayed over the request's earlier messages, and a cache of checkpoints only saves that work. What a
replay cannot rebuild lasts for one request: the answers to `ask`, and the exchanges over vetoes and module calls.
"""

import hashlib
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, product
from typing import NamedTuple, NoReturn

from cachetools import LRUCache
from pydantic import JsonValue
from pydantic_core import to_json

from trinity.core.data import JsonObject
from trinity.core.driver import Observation
from trinity.core.errors import Rejected
from trinity.core.messages import Content, Message, ProviderBlock
from trinity.core.model import Complete, Listener, ProviderError, Reply, Request, Turn
from trinity.core.prompts import render
from trinity.core.tools import schema_of_calls
from trinity.harness.agent import ActorTraits
from trinity.harness.formats import AgentFormat, Format, actions_in, observations_in, turn_of
from trinity.harness.hooks import Phase
from trinity.harness.host_calls import Ask, ModuleQuestion
from trinity.harness.middleware import Middleware, StepLog, with_advice
from trinity.harness.module import Harness
from trinity.harness.runner import AskSkipped, Note, Runner, RunnerMemory
from trinity.models.translation import complete_for_agent
from trinity.sandbox.cells import Sandbox
from trinity.sandbox.lender import BorrowedCell, CellLender

_CACHE_BYTES, _MIN_CHECKPOINT_BYTES = 64 << 20, 32 << 10
_SPARE_CELLS = 3
_REPLY_PHASES: tuple[Phase, ...] = ("reply", "proposal")
_SIGNED = ("thinking", "redacted_thinking")

#: Gives the traits of the model that a request names.
TraitsFor = Callable[[Request], ActorTraits]


@dataclass(frozen=True)
class Answered:
    """One request's reply, and what the harness did for it. `log` and `prompt_unrecognised` are `Middleware`'s."""

    reply: Reply
    #: The request read as steps, for a run to record. It is None in production.
    turn: Turn | None = None
    log: StepLog = field(default_factory=StepLog)
    prompt_unrecognised: bool = False
    #: As in `Runner`.
    module_ns: Mapping[str, int] = field(default_factory=dict)


class Conversations:
    def __init__(
        self, harness: Harness, sandbox: Sandbox, model: Complete, traits_for: TraitsFor, case: str | None = None
    ) -> None:
        """In a run, `case` is the id of the one case being played. In production it is None."""
        self._harness, self._model, self._traits_for, self._case = harness, model, traits_for, case
        self._cells = CellLender(sandbox, spare=0 if case else _SPARE_CELLS)
        self._checkpoints = CheckpointCache(harness)
        self._reads_replies = bool(harness.modules_at("reply", "query", "proposal"))

    async def answer(self, request: Request, listener: Listener | None = None) -> Answered:
        """Answer through the harness. Raises ModuleFault, ProviderError, and whatever the model and sandbox raise.

        `listener` gets the model's stream as it comes, unless a module has to read the whole reply first.
        """
        turn = None if self._case is None else turn_of(request)
        request = request.streamed_to(None if self._reads_replies else listener)
        if self._harness.is_bare:
            return Answered(await self._send(request), turn)
        cell = BorrowedCell(self._cells)

        def model(outgoing: Request) -> Awaitable[Reply]:
            cell.release()
            return self._send_changed(outgoing)

        runner = Runner(self._harness, cell if self._harness.has_code else None, self._case)
        harness = StatelessMiddleware(runner, model, self._checkpoints)
        try:
            reply = await harness.complete(request)
            return Answered(reply, turn, harness.log, harness.prompt_unrecognised, runner.module_ns)
        finally:
            cell.release()

    def unchanged(self, request: Request, listener: Listener | None = None) -> Awaitable[Reply]:
        """Send a request to the model without the harness, which may have changed the conversation's earlier ones."""
        return self._send_changed(request.streamed_to(listener))

    async def aclose(self) -> None:
        await self._cells.aclose()

    def _send(self, request: Request) -> Awaitable[Reply]:
        traits = self._traits_for(request)
        return complete_for_agent(self._model, request, traits.protocols, traits.native_tools)

    async def _send_changed(self, request: Request) -> Reply:
        """Send a request. If the model refuses thinking that it signed after another history, leave that out."""
        try:
            return await self._send(request)
        except (ProviderError, Rejected) as error:
            if "signature" not in str(error) or not any(map(_is_signed, request.messages)):
                raise
        return await self._send(_unsigned(request))


class Checkpoint(NamedTuple):
    """The result of replaying the modules over the first `length` messages of a conversation."""

    length: int
    #: Those messages that the modules changed, by position.
    changed: dict[int, Message]
    steps: int
    memory: RunnerMemory
    #: The ids of the modules that called `ask` in the first step.
    planners: frozenset[str]


class Prefix(NamedTuple):
    """The hash and the size in bytes of a conversation's first messages."""

    key: bytes
    size: int


class CheckpointCache:
    """Finds checkpoints by all that a replay reads. Conversations that begin alike may share one."""

    def __init__(self, harness: Harness) -> None:
        self._reads_schema = any("action_schema" in module.inputs for module in harness.modules)
        self._entries: LRUCache[bytes, tuple[Checkpoint, int]] = LRUCache(_CACHE_BYTES, lambda entry: entry[1])

    def prefixes(self, request: Request, schema: JsonObject) -> Iterator[Prefix]:
        """Yield one for each message. Parts hold no cache marks, so it does not matter that agents move those."""
        hashed, size = hashlib.sha256(to_json([request.reply_schema is None, self._reads_schema and schema])), 0
        for message in request.messages:
            hashed.update(data := to_json([message.role, *map(vars, message.parts)], bytes_mode="base64"))
            yield Prefix(hashed.digest(), size := size + len(data))

    def latest(self, prefixes: list[Prefix]) -> Checkpoint | None:
        """Return the checkpoint of the longest prefix that has one, and drop the one before it to save memory."""
        found = (prefix.key for prefix in reversed(prefixes) if prefix.key in self._entries)
        if (key := next(found, None)) is None:
            return None
        self._entries.pop(next(found, b""), None)
        return self._entries[key][0]

    def save(self, prefix: Prefix, checkpoint: Checkpoint) -> None:
        # A text may be held twice: as the agent sent it, and with its notes.
        size = max(2 * prefix.size + len(to_json(checkpoint.memory.carries)), _MIN_CHECKPOINT_BYTES)
        if size <= _CACHE_BYTES:
            self._entries[prefix.key] = checkpoint, size


class StatelessMiddleware(Middleware):
    """Applies a harness to one request of the user's own agent. It rebuilds the earlier steps from the messages.

    In a past step the model is not asked again, since that costs money and may give another answer. A module that asks
    there is stopped: it leaves no note or trim, and its carry does not change. The exception is advice for which a
    module asked in the first step, such as a plan. That is asked for again whenever the module has nothing newer.
    """

    def __init__(self, runner: Runner, model: Complete, checkpoints: CheckpointCache | None = None) -> None:
        super().__init__(runner, model)
        self._checkpoints = checkpoints or CheckpointCache(self._harness)
        self._planners: frozenset[str] = frozenset()
        #: The actions of the last reply that was read, for which no observation has been read yet.
        self._actions: list[JsonValue] = []
        self._schema: JsonObject = {}
        #: The position of the message that holds the observation to act on.
        self._current = 0

    async def complete(self, request: Request) -> Reply:
        reply = await super().complete(request)
        had_exchanges = self.log.refusals or any(note.query is not None for note in self.log.notes)
        # Those exchanges will be gone in the next request, so thinking that was signed after them would be refused.
        return _unsigned_reply(reply) if had_exchanges and _is_signed(reply) and _binds_thinking(request) else reply

    def _format_of(self, request: Request) -> Format | None:
        for self._current in reversed(range(len(request.messages))):
            if (message := request.messages[self._current]).role == "user" and message.texts:
                return AgentFormat(request, self._harness.tool_descriptions, self._tools)
        return None

    async def _read_new_messages(self, request: Request) -> None:
        """Replay the earlier messages, from the latest checkpoint on, and then prepare the current step."""
        if _binds_thinking(request) and any(each.asks for each in self._harness.modules_at("observation", "context")):
            request = _unsigned(request)  # It was signed after notes or trims that are gone now.
        messages, current = request.messages, self._current
        if not self._harness.has_code:
            self._history = [*messages]
            return
        self._schema = schema_of_calls(request.reply_schema or {"type": "string"}, request.tools)
        prefixes = [*self._checkpoints.prefixes(request, self._schema)]
        if checkpoint := self._checkpoints.latest(prefixes[:current]):
            self._restore(checkpoint, messages)
        ask, self._runner.services.ask = self._runner.services.ask, _leave_unanswered
        # A checkpoint ends before a reply, so it does not matter in what form the agent sends that reply back.
        for index in range(len(self._history), current):
            await self._replay(messages[index], request)
            if index == current - 2 and messages[index].role == "user":
                self._checkpoints.save(prefixes[index], self._checkpoint(messages))
        await self._prepare(messages[current], request, ask)
        if not self._runner.asked and not self._planners:  # Then a replay of this step would give the same.
            self._checkpoints.save(prefixes[current], self._checkpoint(messages))
        self._history += messages[current + 1 :]

    async def _replay(self, message: Message, request: Request) -> None:
        self._history.append(message)
        if message.role == "user":
            if advice := [await self._advise(each) for each in observations_in(message)]:
                self._history[-1:] = with_advice([message], advice)
                await self._edit_context()
            return
        self._actions = actions_in(message, request)
        if self._steps_read:
            # The reply that the agent kept stands for all that the model proposed in that step.
            await self._runner.update_carries("decision")
            await self._runner.update_carries("choice", problem=None)
            written = Reply(parts=message.parts).as_written
            for phase, action in product(_REPLY_PHASES, self._actions):
                await self._runner.update_carries(phase, proposal=action, reply=written, problem=None)

    async def _prepare(self, message: Message, request: Request, ask: Ask) -> None:
        """Run the phases that prepare the current step. Only in that step may modules ask the model."""
        self._history.append(message)
        self.log = StepLog()
        *past, observation = observations_in(message)
        advice = [await self._advise(each) for each in past]
        self._runner.services.ask = ask
        notes = await self._advise(observation)
        notes += await self._plan_again(self._planners - self._runner.asked - {note.module for note in notes}, request)
        self.log.notes += chain(*advice, notes)
        fleeting = [note for note in notes if note.module in self._runner.asked | self._planners]
        if fleeting and b'"cache_control"' in to_json(message.origin):
            # These notes go after the agent's cache point. A cached prompt that held them could never be used again.
            notes = [note for note in notes if note not in fleeting]
            self._history.append(Message.user(render(__package__, "notes", notes=[note.text for note in fleeting])))
        self._history[self._current] = with_advice([message], [*advice, notes])[0]
        await self._edit_context()

    async def _advise(self, observation: Observation) -> list[Note]:
        """Begin the next step, and return the notes of its observation phase."""
        action = self._actions.pop(0) if self._actions else None
        if self._steps_read:
            self._runner.end_step(action)
        notes = await self._runner.begin_step(observation, self._schema)
        self._steps_read += 1
        if self._steps_read == 1:
            self._planners = frozenset(self._runner.asked)
        return notes

    async def _plan_again(self, module_ids: frozenset[str], request: Request) -> list[Note]:
        """Run these modules as in the first step, and this time answer what they ask."""
        if not module_ids:
            return []
        first = next(chain.from_iterable(observations_in(each) for each in request.messages if each.role == "user"))
        modules = [module for module in self._harness.modules if module.id in module_ids]
        return await self._runner.as_first_step(modules, first)

    def _checkpoint(self, messages: Sequence[Message]) -> Checkpoint:
        changed = {index: each for index, each in enumerate(self._history) if each is not messages[index]}
        return Checkpoint(len(self._history), changed, self._steps_read, self._runner.memory(), self._planners)

    def _restore(self, checkpoint: Checkpoint, messages: Sequence[Message]) -> None:
        self._history = [*messages[: checkpoint.length]]
        for index, saved in checkpoint.changed.items():
            # The agent may have changed fields that the parts lack, such as cache marks.
            is_same = saved.origin == messages[index].origin
            self._history[index] = saved if is_same else messages[index].with_parts(saved.parts)
        self._steps_read, self._planners = checkpoint.steps, checkpoint.planners
        self._runner.restore(checkpoint.memory, self._schema)


async def _leave_unanswered(_: ModuleQuestion) -> NoReturn:
    raise AskSkipped


def _binds_thinking(request: Request) -> bool:
    """Whether thinking is valid only after the history that it was made for, as with Claude's adaptive thinking.

    Older models take a budget for thinking. They do not bind it, and want it sent back with each tool call.
    """
    wire = request.wire
    settings = wire.envelope.get("thinking") if wire else None
    has_budget = isinstance(settings, dict) and settings.get("type") == "enabled"
    return wire is not None and wire.protocol == "messages" and not has_budget


def _is_signed(content: Content) -> bool:
    return any(block.get("type") in _SIGNED for block in content.thinking)


def _unsigned(request: Request) -> Request:
    messages = tuple(each.unsigned() if _is_signed(each) else each for each in request.messages)
    return request.model_copy(update={"messages": messages})


def _unsigned_reply(reply: Reply) -> Reply:
    parts = [each for each in reply.parts if not (type(each) is ProviderBlock and each.block.get("type") in _SIGNED)]
    if origin := reply.origin:
        content = [block for block in origin["content"] if block["type"] not in _SIGNED]
        reply = reply.model_copy(update={"origin": origin | {"content": content}})
    return reply.with_parts(parts)
