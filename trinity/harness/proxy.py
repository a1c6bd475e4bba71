"""Serves an export's harness in production. If a module fails, the request goes to the model unchanged."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Awaitable

from pydantic import JsonValue

from trinity.core.data import JsonObject
from trinity.core.driver import ModelAccess
from trinity.core.errors import BadInput, TrinityError
from trinity.core.model import Listener, Reply, Request
from trinity.core.text import printable
from trinity.harness.clients import UserModels
from trinity.harness.endpoint import log, serving
from trinity.harness.module import Harness
from trinity.harness.runner import ModuleFault
from trinity.harness.sites import SiteConversations
from trinity.models.pool import until_long_enough

_UNRECOGNISED = "its prompt, model or set of tools is not the one that was trained"


@contextlib.asynccontextmanager
async def proxy(
    harness: Harness, models: UserModels, key: str | None, host: str, port: int
) -> AsyncIterator[ModelAccess]:
    """Serve a harness. Each request is one attempt at the model, since the agent has retries of its own."""
    sandbox, traits = models.sandbox, models.traits["actor"]
    if "actor" not in models.single:
        raise BadInput("A team cannot answer an agent's own requests. Name a single model.")
    if harness.has_code:
        async with sandbox.cell():  # Fail now if there is no sandbox, or every request would pass unchanged.
            pass
    if harness.examples:
        await asyncio.to_thread(harness.examples.index)  # Built on first use, it would block all requests.
    numbers = itertools.count(1)

    def model(request: Request) -> Awaitable[Reply]:
        return until_long_enough(models.single["actor"].complete, request.at(f"request={next(numbers)}"))

    unrecognised = itertools.count(1)
    conversations = SiteConversations(harness, sandbox, model, traits)

    async def answer(request: Request, listener: Listener | None) -> tuple[Reply, JsonObject]:
        try:
            exchange = await conversations.answer(request, listener)
        except (ModuleFault, TrinityError) as fault:
            log.warning("A request went through unchanged: %s", printable(str(fault)))
            return await conversations.unchanged(request, listener), {"unchanged": str(fault)}
        if exchange.prompt_unrecognised:
            if str(count := next(unrecognised)).rstrip("0") == "1":  # At 1, 10, 100 and so on.
                advice = "If you have changed your agent, train again."
                log.warning("A request went through unchanged (%d so far): %s. %s", count, _UNRECOGNISED, advice)
            return exchange.reply, {"unchanged": _UNRECOGNISED, "count": count}
        for veto in exchange.log.overruled:
            log.warning("A reply stands against the veto of %s: %s", veto.module, printable(veto.text))
        overruled: JsonValue = [{"module": veto.module, "text": veto.text} for veto in exchange.log.overruled]
        return exchange.reply, {"overruled": overruled} if overruled else {}

    async with contextlib.aclosing(conversations), serving(answer, traits.model, key, host, port) as access:
        yield access
