"""ASGI middleware that refuses cross-origin requests, which a Prefect server would otherwise accept."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any
from urllib.parse import urlsplit

from trinity.core.network import is_loopback

AsgiMessage = MutableMapping[str, Any]
AsgiSend = Callable[[AsgiMessage], Awaitable[None]]
AsgiReceive = Callable[[], Awaitable[AsgiMessage]]
AsgiApp = Callable[[AsgiMessage, AsgiReceive, AsgiSend], Awaitable[None]]

#: No page may frame the UI, and the UI may fetch from nowhere else.
_POLICY = (b"content-security-policy", b"frame-ancestors 'none'; connect-src 'self'; img-src 'self' data: blob:")


async def respond(send: AsgiSend, status: int, body: bytes, headers: dict[str, str] | None = None) -> None:
    sent = [
        (name.encode(), value.encode()) for name, value in ({"content-type": "text/plain"} | (headers or {})).items()
    ]
    await send({"type": "http.response.start", "status": status, "headers": sent})
    await send({"type": "http.response.body", "body": body})


class Guard:
    def __init__(self, app: AsgiApp, *, has_password: bool) -> None:
        self._app, self._has_password = app, has_password

    async def __call__(self, scope: AsgiMessage, receive: AsgiReceive, send: AsgiSend) -> None:
        async def with_policy(message: AsgiMessage) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), _POLICY]
            await send(message)

        if scope["type"] == "lifespan" or self._admits(
            {name: value.decode("latin-1") for name, value in scope["headers"]}
        ):
            await self._app(scope, receive, with_policy)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            await respond(send, 403, b"This server answers only its own pages.\n")

    def _admits(self, headers: dict[bytes, str]) -> bool:
        """Allow only same-origin requests. With no password, Host must also be loopback, against DNS rebinding."""
        host, origin = headers.get(b"host", ""), headers.get(b"origin")
        try:
            own_page = origin is None or urlsplit(origin).netloc == host
            return own_page and (self._has_password or is_loopback(urlsplit(f"//{host}").hostname))
        except ValueError:
            return False
