"""The host's side of the module inputs `ask`, `examples` and `fitted`. `guest.py` is the sandbox's side.

Code in the sandbox cannot call out. So a module is stopped at its first call that has no answer yet, and is then run
again from the start with one more answer.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Annotated, Self
from weakref import WeakValueDictionary

from pydantic import Field, JsonValue, field_validator, model_validator

from trinity.adapters.playable import STAND_IN, example_of
from trinity.core.data import JsonObject, Record, digest, legible, seed_for
from trinity.core.messages import Message
from trinity.core.model import Reply
from trinity.core.schemas import require_schema
from trinity.core.text import clip, explain
from trinity.harness.examples import ExampleBank
from trinity.harness.members import OWN
from trinity.sandbox.cells import Cell, SandboxFault

#: How often all of a harness's modules together may ask the model in one step.
MODULE_ASKS_PER_STEP = 8
SEARCHES_PER_CALL, MAX_EXAMPLES, MAX_ASK_TOKENS = 16, 5000, 4096
FOLDS, MAX_FITTED_MB = 5, 16
_MAX_CHAT_TURNS = 201
#: A fit's result is base64 text. It leaves the sandbox in pieces, each within the limit on one call's output.
_MAX_FIT_CHARS, _PIECE_CHARS, _FIT_CACHE_CHARS = MAX_FITTED_MB * 1_000_000 * 4 // 3, 900_000, 256_000_000
GUEST_SOURCE = Path(__file__).with_name("guest.py").read_text()
_PromptText = Annotated[str, Field(max_length=100_000)]

_fit_cache: dict[str, str] = {}
_fit_locks: WeakValueDictionary[tuple[asyncio.AbstractEventLoop, str], asyncio.Lock] = WeakValueDictionary()


class ModuleQuestion(Record):
    """The arguments of a module's call of `ask`."""

    #: A text, or a whole chat: the user's and the model's turns in alternation, with the user's first and last.
    prompt: _PromptText | Annotated[list[_PromptText], Field(max_length=_MAX_CHAT_TURNS)]
    reply_schema: JsonObject | None
    #: None means the agent's own limit.
    max_tokens: int | None = Field(ge=1, le=MAX_ASK_TOKENS)
    #: Whether to leave out the episode so far.
    fresh: bool
    system: _PromptText = ""
    #: A member of the pool. None means whichever would answer the agent.
    model: str | None = None

    @model_validator(mode="after")
    def _can_be_sent(self) -> Self:
        if isinstance(self.prompt, list) and (len(self.prompt) % 2 == 0 or not all(map(str.strip, self.prompt))):
            raise ValueError("a list must hold an odd number of texts, and no empty one")
        if self.system and not self.stands_alone:
            raise ValueError("system needs fresh=True, or a list as the prompt")
        return self

    @field_validator("reply_schema")
    @classmethod
    def _is_a_schema(cls, schema: JsonObject | None) -> JsonObject | None:
        require_schema(schema or {})
        return schema

    @property
    def stands_alone(self) -> bool:
        """Whether the question is sent without the episode, its system prompt and its tools."""
        return self.fresh or isinstance(self.prompt, list)


Ask = Callable[[ModuleQuestion], Awaitable[JsonValue]]


def chat_of(turns: Sequence[str]) -> tuple[Message, ...]:
    """Build messages from the user's and the model's turns in alternation."""
    return tuple(
        Message.assistant(Reply.of(text)) if index % 2 else Message.user(text) for index, text in enumerate(turns)
    )


class ExampleQuery(Record):
    """The arguments of a module's call of `examples`."""

    text: str
    most: Annotated[int, Field(ge=1, le=MAX_EXAMPLES)]


async def _placeholder_answer(question: ModuleQuestion) -> JsonValue:
    return STAND_IN if question.reply_schema is None else example_of(question.reply_schema, random.Random(0))


class ModuleServices:
    """Answers the calls that one episode's modules make, and enforces the limits on them."""

    def __init__(self, bank: ExampleBank | None, case: str | None) -> None:
        """`case` is the id of the case being played. Its own answer is never shown to a module."""
        self._bank, self._case = bank, case
        #: The middleware connects this to the model. Where there is none, as in a dry run, answers are placeholders.
        self.ask: Ask = _placeholder_answer
        self.asks_in_step = 0
        #: How long modules have waited for the model's answers.
        self.waited_ns = 0

    async def run(
        self, cell: Cell, source: str, inputs: JsonObject, carry: JsonValue, models: Sequence[str] = ()
    ) -> tuple[JsonValue, JsonValue]:
        """Run a module that may ask `models`, and answer its calls. Raises SandboxFault, and whatever `ask` raises."""
        answers: list[JsonValue] = []
        searches = 0
        if "fitted" in inputs:
            inputs = inputs | {"fitted": await Fit(source, inputs["parameters"], self._bank, self._case).result(cell)}
        while True:
            result, new_carry = await cell.run(GUEST_SOURCE, inputs | {"(source)": source, "(answers)": answers}, carry)
            if not isinstance(result, dict):
                raise SandboxFault("gave no output")
            if "output" in result:
                return result["output"], new_carry
            call = _read_call(result.get("call"))
            if isinstance(call, ModuleQuestion):
                require_member(call.model, models)
                self.asks_in_step += 1
                if self.asks_in_step > MODULE_ASKS_PER_STEP:
                    raise SandboxFault(f"was stopped: modules may ask the actor {MODULE_ASKS_PER_STEP} times a step")
                began = time.monotonic_ns()
                answers.append(await self.ask(call))
                self.waited_ns += time.monotonic_ns() - began
            elif (searches := searches + 1) > SEARCHES_PER_CALL:
                raise SandboxFault(f"was stopped: it may search the examples {SEARCHES_PER_CALL} times a call")
            else:
                found = self._bank.search(call.text, call.most, self._case) if self._bank else []
                answers.append([each.shown() | {"similarity": similarity} for each, similarity in found])


def require_member(name: JsonValue, models: Sequence[str]) -> None:
    """A module may name only the models that it declares, so that an export can list all that it needs."""
    if name not in (None, OWN, *models):
        raise SandboxFault(f"named the model {clip(legible(name), 100)}, which is not among its models")


def _read_call(call: JsonValue) -> ModuleQuestion | ExampleQuery:
    name, arguments = call if isinstance(call, list) and len(call) == 2 else (None, None)
    try:
        return (ModuleQuestion if name == "ask" else ExampleQuery).model_validate(arguments)
    except ValueError as error:
        raise SandboxFault(f"called {name} wrongly: {explain(error).partition(': ')[2]}") from None


class Fit:
    """A module's `fit` over the solved cases. It runs once in each process, and its result is cached.

    If the case being played is itself a solved case, its whole fold is left out, so the fit cannot hold its answer.
    """

    def __init__(self, source: str, parameters: JsonValue, bank: ExampleBank | None, case: str | None) -> None:
        self._source, self._parameters, self._bank = source, parameters, bank or ExampleBank(cases=())
        self._fold = _fold_of(case) if case in self._bank.case_ids else None
        self._key = digest([source, parameters, self._bank.id, self._fold])

    async def result(self, cell: Cell) -> str:
        """Return the result as a pickle, which only the sandbox may load. Raises SandboxFault."""
        if cached := _fit_cache.get(self._key):
            return cached
        # A borrowed cell is acquired on first use, so use it before taking the lock. Otherwise the requests that wait
        # for the lock could hold every cell, and the one that fits would never get one.
        await _fetch_piece(cell, 0)
        async with _fit_locks.setdefault((asyncio.get_running_loop(), self._key), asyncio.Lock()):
            return _fit_cache.get(self._key) or self._remember(await self._compute(cell))

    def forget(self) -> None:
        _fit_cache.pop(self._key, None)

    async def _compute(self, cell: Cell) -> str:
        cases: list[JsonValue] = [each.shown() for each in self._bank.cases if _fold_of(each.case) != self._fold]
        job: JsonObject = {"(source)": self._source, "examples": cases, "parameters": self._parameters}
        try:
            size, _ = await cell.run(GUEST_SOURCE, job, None)
        except SandboxFault as fault:
            raise type(fault)(f"{fault}, in its fit") from None
        if not isinstance(size, int) or size > _MAX_FIT_CHARS:
            raise SandboxFault(f"was stopped: what its fit returns may take {MAX_FITTED_MB} MB")
        return "".join([await _fetch_piece(cell, start) for start in range(0, size, _PIECE_CHARS)])

    def _remember(self, result: str) -> str:
        """Cache the result, and evict the oldest results that no longer fit."""
        _fit_cache[self._key], total = result, 0
        # Iterate over a copy, since each loaded export uses the cache from a thread of its own.
        for key, text in reversed([*_fit_cache.items()]):
            if (total := total + len(text)) > _FIT_CACHE_CHARS:
                _fit_cache.pop(key, None)
        return result


async def _fetch_piece(cell: Cell, start: int) -> str:
    piece, _ = await cell.run(GUEST_SOURCE, {"start": start, "end": start + _PIECE_CHARS}, None)
    return str(piece)


def _fold_of(case: str | None) -> int:
    return seed_for("fold", case) % FOLDS
