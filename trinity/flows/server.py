"""Starting a Prefect server: a private one for one command, or the one with a UI behind `trinity serve`.

Prefect's own temporary server outlives a killed run, lets any local program or web page in, and prints its shutdown.
"""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from urllib.parse import urlsplit

import httpx2

from trinity.core.errors import BadInput, TrinityError
from trinity.core.files import replacing
from trinity.core.text import clip, is_loopback

#: A launch saves its HTML report in the folder that this variable names, and the server gives it out at this path.
#: The variable is set only under `trinity serve` with a server of Trinity's own.
REPORTS_VARIABLE, REPORTS_PATH = "TRINITY_SERVED_REPORTS", "/reports/"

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


class PrefectServer:
    """A Prefect server process. It starts on construction, so that it comes up while the command imports Prefect."""

    def __init__(self, ui: UiConfig | None = None) -> None:
        password = ui.password if ui else f"trinity:{secrets.token_urlsafe()}"
        with _listening(*(ui.host, ui.port) if ui else ("127.0.0.1", 0)) as listener:
            self._home = ui.home if ui else Path(tempfile.mkdtemp(prefix="trinity-prefect-"))
            self._private, self.url = ui is None, _url_of(listener)
            #: What a client of this server needs in its environment.
            self.settings = _without_proxy(self.url) | {
                "PREFECT_API_URL": f"{self.url}/api",
                "PREFECT_HOME": str(self._home),
                "PREFECT_PROFILE": "ephemeral",
            }
            own = {
                "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
                "PREFECT_UI_ENABLED": str(ui is not None).lower(),
                "PREFECT_UI_API_URL": "/api",
                "PREFECT_UI_STATIC_DIRECTORY": str(self._home / "ui"),
                "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            }
            if password:
                self.settings["PREFECT_API_AUTH_STRING"] = own["PREFECT_SERVER_API_AUTH_STRING"] = password
            if ui:
                # Without /v2, the links that Prefect prints open its old UI.
                self.settings |= {"PREFECT_UI_URL": f"{self.url}/v2", REPORTS_VARIABLE: str(self._home / "reports")}
            self._database = self._home / "prefect.db"
            self._is_new = not self._database.exists()
            if self._is_new:
                with contextlib.suppress(OSError), replacing(self._database) as copy:
                    shutil.copyfile(_blank_database(), copy)
            inherited = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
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
        """Wait until the server answers. Its socket listens from the start, so one request waits as long as needed."""
        try:
            async with httpx2.AsyncClient(trust_env=False, timeout=_START_SECONDS) as client:
                await client.get(f"{self.url}/api/health")
        except httpx2.TransportError:
            said = clip((self._home / "server.log").read_text(errors="replace").strip(), 600)
            raise TrinityError(f"The Prefect server did not start: {said}") from None
        if self._is_new and not _blank_database().exists():
            with (
                contextlib.suppress(OSError, sqlite3.Error),
                replacing(_blank_database()) as copy,
                contextlib.closing(sqlite3.connect(self._database)) as database,
            ):
                database.execute("VACUUM INTO ?", [str(copy)])

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        if self._private:
            shutil.rmtree(self._home, ignore_errors=True)


@contextlib.contextmanager
def prefect_server(ui: UiConfig | None = None) -> Iterator[PrefectServer | None]:
    """Point Prefect, which must not be imported yet, at a new server. Yields None if the user has named their own."""
    for name, value in (_NO_TELEMETRY | ({} if ui else _QUIET)).items():
        os.environ.setdefault(name, value)
    if url := os.environ.get("PREFECT_API_URL"):
        os.environ.update(_without_proxy(url) if is_loopback(urlsplit(url).hostname) else {})
        yield None
        return
    with contextlib.closing(PrefectServer(ui)) as server:
        os.environ.update(server.settings)
        yield server


def _blank_database() -> Path:
    """Where an empty database of this Prefect version is cached, since its migrations take half of a server's start."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 (must not raise)
    return cache / "trinity" / f"prefect-{version('prefect')}.db"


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
