"""The process of a Prefect server. It ends with the command that started it."""

import contextlib
import os
import shutil
import socket
import sqlite3
import sys
from importlib.metadata import version
from pathlib import Path

from trinity.core import lifeline
from trinity.flows.guard import Guard
from trinity.flows.patience import Patience


def _blank_database() -> Path:
    """Return the path of the cached empty database for this Prefect version. Migrations take half of start-up."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 (must not raise)
    return cache / "trinity" / f"prefect-{version('prefect')}.db"


def _cache_blank_database(database: Path, blank: Path) -> None:
    with contextlib.suppress(OSError, sqlite3.Error):
        if not blank.exists():
            blank.parent.mkdir(parents=True, exist_ok=True)
            partial = blank.with_suffix(f".{os.getpid()}.partial")
            with contextlib.closing(sqlite3.connect(database)) as connection:
                connection.execute("VACUUM INTO ?", [str(partial)])
            partial.replace(blank)


def _serve(descriptor: int, host: int) -> None:
    home, private = Path(os.environ["PREFECT_HOME"]), os.environ["PREFECT_UI_ENABLED"] == "false"
    lifeline.follow(host, lambda: shutil.rmtree(home, ignore_errors=True) if private else None)

    import uvicorn
    from prefect.server.api.server import create_app

    database, blank = home / "prefect.db", _blank_database()
    if new := not database.exists():
        with contextlib.suppress(OSError):
            shutil.copyfile(blank, partial := home / "partial.db")
            partial.replace(database)

    class SignalsWhenReady(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            if self.started:
                if new:
                    _cache_blank_database(database, blank)
                (home / "ready").touch()

    patient = Patience(create_app(ephemeral=private, final=True))
    app = Guard(patient, has_password="PREFECT_SERVER_API_AUTH_STRING" in os.environ)
    SignalsWhenReady(uvicorn.Config(app, log_level="error", lifespan="on")).run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
