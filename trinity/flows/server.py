"""A private Prefect server for one command.

Prefect's own temporary server outlives a killed run, lets any local program or web page in, and prints its shutdown.
"""

import asyncio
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
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from trinity.core import lifeline
from trinity.core.data import clip
from trinity.core.errors import TrinityError

_START_SECONDS = 180

#: The ledger is the record and the command line is the display, so Prefect neither reports nor prints.
_QUIET = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_LOGGING_LEVEL": "CRITICAL",
    "PREFECT_LOGGING_INTERNAL_LEVEL": "CRITICAL",
    "PREFECT_LOGGING_TO_API_ENABLED": "false",
}


class Server:
    """Starts at once, so that it comes up while the command does its own imports."""

    def __init__(self) -> None:
        self._home = Path(tempfile.mkdtemp(prefix="trinity-prefect-"))
        password = f"trinity:{secrets.token_urlsafe()}"
        with socket.create_server(("127.0.0.1", 0)) as listener, (self._home / "server.log").open("wb") as log:
            #: What a client of this server needs in its environment.
            self.settings = {
                "PREFECT_API_URL": f"http://127.0.0.1:{listener.getsockname()[1]}/api",
                "PREFECT_API_AUTH_STRING": password,
                "PREFECT_HOME": str(self._home),
                "PREFECT_PROFILE": "ephemeral",
            }
            own = {"PREFECT_SERVER_API_AUTH_STRING": password, "PREFECT_API_BLOCKS_REGISTER_ON_START": "false"}
            inherited = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(listener.fileno()), str(os.getpid())],
                env=inherited | _QUIET | self.settings | own | {"PREFECT_UI_ENABLED": "false"},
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
                raise TrinityError(f"The private Prefect server did not start: {said}")
            await asyncio.sleep(0.05)

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        shutil.rmtree(self._home, ignore_errors=True)


@contextlib.contextmanager
def prefect_server() -> Iterator[Server | None]:
    """Point Prefect, which must not be imported yet, at the user's own server or else at a private one."""
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    if os.environ.get("PREFECT_API_URL"):
        yield None
        return
    with contextlib.closing(Server()) as server:
        os.environ.update(server.settings)
        yield server


def _blank_database() -> Path:
    """Prefect's migrations take half of the server's start, so their result is cached for each of its versions."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 (must not raise)
    return cache / "trinity" / f"prefect-{version('prefect')}.db"


def _keep_copy(database: Path, blank: Path) -> None:
    with contextlib.suppress(OSError, sqlite3.Error):
        if not blank.exists():
            blank.parent.mkdir(parents=True, exist_ok=True)
            partial = blank.with_suffix(f".{os.getpid()}.partial")
            with contextlib.closing(sqlite3.connect(database)) as connection:
                connection.execute("VACUUM INTO ?", [str(partial)])
            partial.replace(blank)


def _serve(descriptor: int, host: int) -> None:
    home = Path(os.environ["PREFECT_HOME"])
    lifeline.follow(host, lambda: shutil.rmtree(home, ignore_errors=True))

    import uvicorn
    from prefect.server.api.server import create_app

    database, blank = home / "prefect.db", _blank_database()
    with contextlib.suppress(OSError):
        shutil.copyfile(blank, database)

    class Announcing(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            if self.started:
                _keep_copy(database, blank)
                (home / "ready").touch()

    config = uvicorn.Config(create_app(ephemeral=True, final=True), log_level="error", lifespan="on")
    Announcing(config).run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
