"""The process of a Prefect server, with Trinity's checks in front of it. It ends with the command that started it."""

import base64
import contextlib
import gc
import hmac
import os
import re
import shutil
import socket
import sys
from importlib.resources import files
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import tenacity
import uvicorn
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from trinity.core import lifeline
from trinity.core.text import is_loopback
from trinity.flows.server import REPORTS_PATH, REPORTS_VARIABLE

#: No page may frame the UI, and the UI may fetch from nowhere else.
_POLICY = (b"content-security-policy", b"frame-ancestors 'none'; connect-src 'self'; img-src 'self' data: blob:")
#: A report holds text that models wrote. In an origin of its own, it can reach neither the API nor the UI's password.
_REPORT_HEADERS = {
    "content-security-policy": "sandbox allow-scripts allow-downloads",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}
_LAUNCH_ID = re.compile("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_BUSY_SECONDS = 60


class ServerFront:
    """ASGI middleware that refuses other origins, gives out reports, and retries writes while the database is busy."""

    def __init__(self, prefect: ASGIApp, password: str | None) -> None:
        self._prefect, self._password = prefect, password

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), _POLICY]
            await send(message)

        responder = self._prefect if scope["type"] == "lifespan" else await self._responder(scope, receive)
        await responder(scope, receive, send_with_policy)

    async def _responder(self, scope: Scope, receive: Receive) -> ASGIApp:
        headers, path = Headers(scope=scope), scope["path"]
        if scope["type"] == "websocket":
            return self._prefect if self._is_from_own_page(headers) else WebSocketClose(1008)
        if not self._is_from_own_page(headers):
            return PlainTextResponse("This server answers only its own pages.\n", 403)
        if path.startswith(REPORTS_PATH):
            return self._report(path.removeprefix(REPORTS_PATH), headers)
        is_submit_or_delete = scope["method"] == "DELETE" or path.endswith(("/create_flow_run", "/bulk_delete"))
        if is_submit_or_delete and self._has_password(headers):
            answer = await self._send_until_not_busy(Request(scope, receive))
            return Response(answer.content, answer.status_code, media_type=answer.headers.get("content-type"))
        return self._prefect

    def _is_from_own_page(self, headers: Headers) -> bool:
        """Prefect would accept any origin. With no password, Host must also be loopback, against DNS rebinding."""
        host, origin = headers.get("host", ""), headers.get("origin")
        try:
            same_origin = origin is None or urlsplit(origin).netloc == host
            return same_origin and (self._password is not None or is_loopback(urlsplit(f"//{host}").hostname))
        except ValueError:
            return False

    def _has_password(self, headers: Headers) -> bool:
        """Take the password alone, as Prefect's clients send it, or after a user name, as a browser's dialog does."""
        if self._password is None:
            return True
        try:
            given = base64.b64decode(headers.get("authorization", "").removeprefix("Basic "), validate=True)
        except ValueError:
            return False
        return any(hmac.compare_digest(each, self._password.encode()) for each in (given, given.partition(b":")[2]))

    def _report(self, launch_id: str, headers: Headers) -> Response:
        if not self._has_password(headers):
            challenge = {"www-authenticate": 'Basic realm="Trinity"'}
            return PlainTextResponse("Give the server's password, with any user name.\n", 401, challenge)
        folder = os.environ.get(REPORTS_VARIABLE)
        if folder and _LAUNCH_ID.fullmatch(launch_id) and (file := Path(folder, f"{launch_id}.html")).is_file():
            return FileResponse(file, headers=_REPORT_HEADERS)
        return PlainTextResponse("There is no such report. Launch the `metrics` form to make one.\n", 404)

    async def _send_until_not_busy(self, request: Request) -> httpx2.Response:
        """Repeat a request that Prefect answers with 503, as its Python client does. Its UI would show an error.

        Submit and Delete read and then write in one transaction, which SQLite refuses at once if a launch is writing.
        """
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_result(lambda answer: answer.status_code == 503),
            wait=tenacity.wait_random(0.02, 0.2),
            stop=tenacity.stop_after_delay(_BUSY_SECONDS),
            retry_error_callback=lambda last: last.outcome and last.outcome.result(),
        )
        target = request.scope["raw_path"] + b"?" + request.scope["query_string"]
        url = httpx2.URL(scheme="http", host="prefect", raw_path=target)
        copy = httpx2.Request(request.method, url, headers=request.headers.raw, content=await request.body())
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(self._prefect, False)) as client:
            return await retrying(client.send, copy)


def _extend_ui(index: Path) -> None:
    """Put Trinity's style and script into the copy of the UI that Prefect has made, in place of an earlier start's."""
    style, script = (files("trinity.flows").joinpath(name).read_text("utf-8") for name in ("ui.css", "ui.js"))
    own = f'<style id="trinity">{style}</style><script>{script}</script>'
    with contextlib.suppress(OSError):
        plain = re.sub('(?s)<style id="trinity">.*(?=</head>)', "", index.read_text("utf-8"))
        index.write_text(plain.replace("</head>", f"{own}</head>"), "utf-8")


def _serve(listener: int, parent: int) -> None:
    home, private = Path(os.environ["PREFECT_HOME"]), os.environ["PREFECT_UI_ENABLED"] == "false"
    lifeline.follow(parent, lambda: shutil.rmtree(home, ignore_errors=True) if private else None)
    gc.set_threshold(20_000)  # Starting makes many objects and little garbage.
    # The import takes seconds, during which the parent may already be killed.
    from prefect.server.api.server import create_app

    app = ServerFront(create_app(ephemeral=private, final=True), os.environ.get("PREFECT_SERVER_API_AUTH_STRING"))
    if not private:
        _extend_ui(Path(os.environ["PREFECT_UI_STATIC_DIRECTORY"], "v2", "index.html"))
    uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="on")).run([socket.socket(fileno=listener)])


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
