"""Asking the author or the reviewer for an answer in a schema."""

from collections.abc import Callable, Sequence
from typing import Any

from trinity.core.data import JsonObject, compact
from trinity.core.errors import TechnicalFailure
from trinity.core.model import Message, Request, Role
from trinity.core.prompts import render
from trinity.runtime.calls import Call
from trinity.runtime.journal import Address, Journal

_ASKS = 2


class Authors:
    def __init__(self, call: Call, journal: Journal, max_tokens: int) -> None:
        self._call, self._journal, self._max_tokens = call, journal, max_tokens

    async def ask(
        self,
        address: Address,
        role: Role,
        prompt: str,
        schema: JsonObject,
        *,
        images: Sequence[str] = (),
        read: Callable[[Any], Any] = lambda answer: answer,
    ) -> Any:
        """The answer, from a fresh context, or None. A reply that cannot be used is a recorded failed attempt.

        `images` are hashes. `read` converts the answer. It raises ValueError for a fault that a schema cannot rule out.
        """
        asked = Message(role="user", text=prompt, images=tuple(map(self._journal.artifacts.get, images)))
        system = render(__package__, "system")
        request = Request(system=system, messages=(asked,), reply_schema=schema, max_tokens=self._max_tokens)
        for ask in range(1, _ASKS + 1):
            here = address.at(role=role, ask=ask)
            # Later work was built on there being no answer, so a resume must not get one.
            if self._journal.find("unanswered", here):
                return None
            try:
                reply = await self._call(here, role, request)
            except TechnicalFailure as failure:
                await self._journal.record("unanswered", here, {"problem": str(failure)})
                return None
            try:
                return read(reply.read(schema))
            except ValueError as error:
                await self._journal.record("unusable", here, {"problem": str(error)})
                request = request.after(reply, render(__package__, "again", problem=error, schema=compact(schema)))
        return None
