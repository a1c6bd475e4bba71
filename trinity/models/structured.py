"""Asking a model for an answer in a schema, and once more if the first does not fit."""

from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from trinity.core.data import compact
from trinity.core.messages import Message
from trinity.core.model import Complete, Reply, Request
from trinity.core.prompts import render
from trinity.core.replies import ReplyFormat

T = TypeVar("T")
_ASKS = 2


class UnusableReply(ValueError):
    def __init__(self, problem: ValueError, reply: Reply) -> None:
        super().__init__(str(problem))
        self.reply = reply


def author_request(prompt: str, max_tokens: int, images: Iterable[bytes] = ()) -> Request:
    """A fresh context for an author, a reviewer or a router."""
    messages = (Message.user(prompt, images),)
    return Request(system=render(__package__, "author"), messages=messages, max_tokens=max_tokens)


async def ask_for(
    wanted: ReplyFormat[T],
    complete: Complete,
    request: Request,
    on_unusable: Callable[[UnusableReply], Awaitable[None]] | None = None,
) -> T:
    """Return the parsed answer, asking twice at most. Raises UnusableReply, and whatever `complete` raises."""
    request = request.model_copy(update={"reply_schema": wanted.schema})
    for _ in range(_ASKS):
        reply = await complete(request)
        try:
            return wanted.parse(reply.read(wanted.schema))
        except ValueError as error:
            unusable = UnusableReply(error, reply)
        if on_unusable:
            await on_unusable(unusable)
        request = request.after(reply, render(__package__, "again", problem=unusable, schema=compact(wanted.schema)))
    raise unusable


def stating_schema(request: Request) -> Request:
    """The request with its schema in the system prompt, for a server that cannot hold a reply to it."""
    if request.reply_schema is None or request.tools:
        return request
    system = render(__package__, "schema", system=request.system, schema=compact(request.reply_schema))
    return request.model_copy(update={"system": system})
