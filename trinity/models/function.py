"""A function of the user's as a model. It takes and gives what a program of the `command` provider does."""

import asyncio
from collections.abc import Callable
from typing import Any

from trinity.core.model import ProviderError, Reply, Request
from trinity.core.text import explain
from trinity.models import documents

Function = Callable[[dict[str, Any]], str | dict[str, Any]]


class FunctionModel:
    def __init__(self, function: Function) -> None:
        self._function = function

    async def complete(self, request: Request) -> Reply:
        answer = await asyncio.to_thread(self._function, documents.as_json(request))
        try:
            return (
                Reply.of(answer) if isinstance(answer, str) else documents.ProgramReply.model_validate(answer).reply()
            )
        except ValueError as error:
            raise ProviderError(
                "fatal", f'its function must return a str, or a dict with "text" or "action" ({explain(error)})'
            ) from None

    async def close(self) -> None:
        pass
