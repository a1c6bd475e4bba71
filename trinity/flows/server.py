"""A Prefect server of our own: a private one for one command, or the one with a UI behind `trinity serve`.

Prefect's own temporary server outlives a killed run, lets any local program or web page in, and prints its shutdown.
"""

import asyncio
import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from trinity.core.errors import BadInput, TrinityError
from trinity.core.network import is_loopback
from trinity.core.text import clip
from trinity.flows.report_pages import FOLDER_VARIABLE

_START_SECONDS = 180

_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}
#: Prefect's logs are not needed: the ledger records the run, and the command line shows its progress.
_QUIET = {
    "PREFECT_LOGGING_LEVEL": "CRITICAL",
    "PREFECT_LOGGING_INTERNAL_LEVEL": "CRITICAL",
    "PREFECT_LOGGING_TO_API_ENABLED": "false",
}


class ServerLost(TrinityError):
    """The Prefect server failed. Exit without clean-up, or Prefect tries for minutes to deliver its last events."""


@dataclass(frozen=True)
class UiConfig:
    """Where a server with a UI listens, and keeps its history."""

    host: str
    port: int
    password: str | None
    home: Path


class Server:
    """A Prefect server process. It starts on construction, so that it comes up while the command imports."""

    def __init__(self, ui: UiConfig | None = None) -> None:
        password = ui.password if ui else f"trinity:{secrets.token_urlsafe()}"
        with _listening(*(ui.host, ui.port) if ui else ("127.0.0.1", 0)) as listener:
            self._home = ui.home if ui else Path(tempfile.mkdtemp(prefix="trinity-prefect-"))
            self._private, self.url = ui is None, _url_of(listener)
            #: What a client of this server needs in its environment.
            self.settings = {
                "PREFECT_API_URL": f"{self.url}/api",
                "PREFECT_HOME": str(self._home),
                "PREFECT_PROFILE": "ephemeral",
            } | ({"PREFECT_API_AUTH_STRING": password} if password else {})
            self.settings |= _without_proxy(self.url)
            if ui:
                # Without /v2, the links that Prefect prints open its old UI.
                self.settings |= {"PREFECT_UI_URL": f"{self.url}/v2", FOLDER_VARIABLE: str(self._home / "reports")}
            own = {
                "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
                "PREFECT_UI_ENABLED": str(ui is not None).lower(),
                "PREFECT_UI_API_URL": "/api",
                "PREFECT_UI_STATIC_DIRECTORY": str(self._home / "ui"),
                "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            } | ({"PREFECT_SERVER_API_AUTH_STRING": password} if password else {})
            inherited = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
            (self._home / "ready").unlink(missing_ok=True)
            with (self._home / "server.log").open("wb") as log:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", f"{__name__}_process", str(listener.fileno()), str(os.getpid())],
                    env=inherited | _NO_TELEMETRY | _QUIET | self.settings | own,
                    cwd=self._home,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[listener.fileno()],
                    start_new_session=True,
                )

    async def ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not (self._home / "ready").exists():
            if self._process.poll() is not None or time.monotonic() > deadline:
                said = clip((self._home / "server.log").read_text(errors="replace").strip(), 600)
                raise TrinityError(f"The Prefect server did not start: {said}")
            await asyncio.sleep(0.05)

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        if self._private:
            shutil.rmtree(self._home, ignore_errors=True)


@contextlib.contextmanager
def prefect_server(ui: UiConfig | None = None) -> Iterator[Server | None]:
    """Point Prefect, which must not be imported yet, at the user's own server or else at one of ours."""
    for name, value in (_NO_TELEMETRY | ({} if ui else _QUIET)).items():
        os.environ.setdefault(name, value)
    if url := os.environ.get("PREFECT_API_URL"):
        os.environ.update(_without_proxy(url) if is_loopback(urlsplit(url).hostname) else {})
        yield None
        return
    with contextlib.closing(Server(ui)) as server:
        os.environ.update(server.settings)
        yield server


def _without_proxy(url: str) -> dict[str, str]:
    """Variables that keep traffic to this server, and so its password, away from any proxy that the user has set."""
    server, listed = urlsplit(url), os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
    # httpx cannot read a port after an IPv6 address here.
    own = str(server.hostname) if "[" in server.netloc else server.netloc.rpartition("@")[2]
    return dict.fromkeys(("no_proxy", "NO_PROXY"), listed if listed == "*" else f"{listed},{own}".lstrip(","))


def _listening(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise BadInput(f"Cannot listen on {host}, port {port} ({error}). Choose another --host or --port.") from None


def _url_of(listener: socket.socket) -> str:
    address, port, *_ = listener.getsockname()
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
