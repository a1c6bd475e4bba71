"""Asking the author or the reviewer for an answer in a schema."""

from collections.abc import Callable, Sequence
from typing import Any

from trinity.core.data import JsonObject, compact, legible
from trinity.core.errors import TechnicalFailure
from trinity.core.model import Message, Reply, Request, Role
from trinity.core.prompts import render
from trinity.core.text import clip
from trinity.runtime.calls import Call
from trinity.runtime.journal import Address, Journal
from trinity.runtime.watchdog import Watchdog

_ASKS, _SAID_CHARS = 2, 200


class Authors:
    def __init__(self, call: Call, journal: Journal, watchdog: Watchdog, max_tokens: int) -> None:
        self._call, self._journal, self._watchdog, self._max_tokens = call, journal, watchdog, max_tokens

    async def ask(
        self,
        address: Address,
        role: Role,
        prompt: str,
        schema: JsonObject,
        *,
        images: Sequence[str] = (),
        read: Callable[[Any], Any] = lambda answer: answer,
        purpose: str | None = None,
        may_miss: bool = False,
    ) -> Any:
        """The answer, from a fresh context, or None. Raises Halted when too many requests get none.

        `images` are hashes. `read` converts the answer. It raises ValueError for a fault that a schema cannot rule out.
        Requests with a `purpose` are ones that the stage is useless without, however well the others are answered.
        With `may_miss`, a whole reply that misses its schema is a result and no fault of the set-up.
        """
        asked = Message(role="user", text=prompt, images=tuple(map(self._journal.artifacts.get, images)))
        system = render(__package__, "system")
        request = Request(system=system, messages=(asked,), reply_schema=schema, max_tokens=self._max_tokens)
        kinds = [f"{role}, asked to {purpose},", role] if purpose else [role]
        with self._watchdog.watching(address.at(role=role), kinds) as inquiry:
            for ask in range(1, _ASKS + 1):
                try:
                    reply = await self._reply(here := inquiry.address.at(ask=ask), role, request)
                except TechnicalFailure as failure:
                    inquiry.problem = str(failure)
                    return None
                try:
                    answer, inquiry.problem = read(reply.read(schema)), None
                    return answer
                except ValueError as error:
                    await self._journal.record("unusable", here, {"problem": str(error)})
                    said = f" (it said {legible(clip(reply.text, _SAID_CHARS))})" if reply.text else ""
                    inquiry.problem = None if may_miss and reply.stop == "end" else f"{error}{said}"
                    request = request.after(reply, render(__package__, "again", problem=error, schema=compact(schema)))
        return None

    async def _reply(self, address: Address, role: Role, request: Request) -> Reply:
        """Later work is built on there being no answer, so a resume must not get one."""
        if recorded := self._journal.find("unanswered", address):
            raise TechnicalFailure(recorded["problem"])
        try:
            return await self._call(address, role, request)
        except TechnicalFailure as failure:
            await self._journal.record("unanswered", address, {"problem": str(failure)})
            raise
