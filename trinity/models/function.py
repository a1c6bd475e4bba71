"""A function of the user's as a model. It takes and gives what a program of the `command` provider does."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from trinity.core.model import ProviderError, Reply, Request
from trinity.core.text import explain
from trinity.models import documents

Function = Callable[[dict[str, Any]], str | dict[str, Any] | Awaitable[str | dict[str, Any]]]
_MOST_THREADS = 1024


class FunctionModel:
    """Each call of a plain function gets a thread. An async function runs on Trinity's own event loop."""

    def __init__(self, function: Function) -> None:
        self._function, self._threads = function, ThreadPoolExecutor(_MOST_THREADS, "trinity-model")

    async def complete(self, request: Request) -> Reply:
        call = self._threads.submit(self._function, documents.as_json(request))
        answer = await asyncio.wrap_future(call)
        answer = await answer if inspect.isawaitable(answer) else answer
        try:
            return (
                Reply.of(answer) if isinstance(answer, str) else documents.ProgramReply.model_validate(answer).reply()
            )
        except ValueError as error:
            raise ProviderError(
                "fatal", f'its function must return a str, or a dict with "text" or "action" ({explain(error)})'
            ) from None

    async def close(self) -> None:
        self._threads.shutdown(wait=False)
