"""ASGI middleware that repeats a form's Submit while Prefect's database is busy. Its UI would show "Unknown error"."""

import asyncio

from trinity.flows.guard import AsgiApp, AsgiMessage, AsgiReceive, AsgiSend

_TRIES, _WAIT_SECONDS, _BUSY = 8, 0.2, 503


class Patience:
    def __init__(self, app: AsgiApp) -> None:
        self._app = app

    async def __call__(self, scope: AsgiMessage, receive: AsgiReceive, send: AsgiSend) -> None:
        if not scope.get("path", "").endswith("/create_flow_run"):
            await self._app(scope, receive, send)
            return
        received: list[AsgiMessage] = []
        for _ in range(_TRIES - 1):
            if await self._answers(scope, received, receive, send, last=False):
                return
            await asyncio.sleep(_WAIT_SECONDS)
        await self._answers(scope, received, receive, send, last=True)

    async def _answers(
        self, scope: AsgiMessage, received: list[AsgiMessage], receive: AsgiReceive, send: AsgiSend, *, last: bool
    ) -> bool:
        """Make one try, with what earlier ones received. A busy one was rolled back, and its answer is dropped."""
        again, busy = [*received], False

        async def replay() -> AsgiMessage:
            if again:
                return again.pop(0)
            received.append(message := await receive())
            return message

        async def forward(message: AsgiMessage) -> None:
            nonlocal busy
            busy |= message.get("status") == _BUSY and not last
            if not busy:
                await send(message)

        try:
            await self._app({**scope}, replay, forward)
        except Exception:
            if not busy:  # Starlette raises again after it has answered.
                raise
        return not busy
