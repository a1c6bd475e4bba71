"""The HTML reports of launches. A launch saves its page in the server's folder, and the server gives it out by id."""

import asyncio
import base64
import hmac
import os
import re
from pathlib import Path

from trinity.flows.guard import AsgiApp, AsgiMessage, AsgiReceive, AsgiSend, respond

#: Names the folder of the pages. It is set only under a server of ours that has a UI.
FOLDER_VARIABLE = "TRINITY_SERVED_REPORTS"
PREFIX = "/reports/"

_LAUNCH_ID = re.compile("[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
#: A page holds text that models wrote. In an origin of its own, it can reach neither the API nor the UI's password.
_PAGE_HEADERS = {
    "content-type": "text/html; charset=utf-8",
    "content-security-policy": "sandbox allow-scripts allow-downloads",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


def page_file(launch_id: str) -> Path | None:
    """Return where the page of this launch is kept, or None if the id is not one or this server gives out no pages."""
    folder = os.environ.get(FOLDER_VARIABLE)
    return Path(folder, f"{launch_id}.html") if folder and _LAUNCH_ID.fullmatch(launch_id) else None


class ReportPages:
    """ASGI middleware that answers `/reports/<launch id>`."""

    def __init__(self, app: AsgiApp, password: str | None) -> None:
        self._app, self._password = app, password

    async def __call__(self, scope: AsgiMessage, receive: AsgiReceive, send: AsgiSend) -> None:
        if scope["type"] != "http" or not scope["path"].startswith(PREFIX):
            await self._app(scope, receive, send)
        elif not self._admits(dict(scope["headers"]).get(b"authorization", b"")):
            challenge = {"www-authenticate": 'Basic realm="Trinity"'}
            await respond(send, 401, b"Give the server's password, with any user name.\n", challenge)
        elif (file := page_file(scope["path"].removeprefix(PREFIX))) and file.is_file():
            await respond(send, 200, await asyncio.to_thread(file.read_bytes), _PAGE_HEADERS)
        else:
            await respond(send, 404, b"There is no such report. Launch the `metrics` form to make one.\n")

    def _admits(self, authorization: bytes) -> bool:
        """Take the password alone, as Prefect's clients send it, or after a user name, as a browser's dialog does."""
        if self._password is None:
            return True
        try:
            given = base64.b64decode(authorization.removeprefix(b"Basic "), validate=True)
        except ValueError:
            return False
        return any(hmac.compare_digest(each, self._password.encode()) for each in (given, given.partition(b":")[2]))
