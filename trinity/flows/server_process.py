"""The process of a Prefect server. It ends with the command that started it."""

import contextlib
import os
import re
import shutil
import socket
import sqlite3
import sys
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

from trinity.core import lifeline
from trinity.flows.guard import Guard
from trinity.flows.report_pages import ReportPages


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


def _add_style(index: Path) -> None:
    """Put our stylesheet into the copy of the UI that Prefect has made, in place of any that an earlier start put."""
    style = files("trinity.flows").joinpath("ui.css").read_text("utf-8")
    with contextlib.suppress(OSError):
        plain = re.sub('(?s)<style id="trinity">.*?</style>', "", index.read_text("utf-8"))
        index.write_text(plain.replace("</head>", f'<style id="trinity">{style}</style></head>'), "utf-8")


def _serve(descriptor: int, host: int) -> None:
    home, private = Path(os.environ["PREFECT_HOME"]), os.environ["PREFECT_UI_ENABLED"] == "false"
    lifeline.follow(host, lambda: shutil.rmtree(home, ignore_errors=True) if private else None)

    import uvicorn
    from prefect.server.api.server import create_app

    from trinity.flows.write_lock import with_patient_writes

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

    password = os.environ.get("PREFECT_SERVER_API_AUTH_STRING")
    prefect = with_patient_writes(create_app(ephemeral=private, final=True))
    app = Guard(ReportPages(prefect, password), has_password=password is not None)
    if not private:
        _add_style(Path(os.environ["PREFECT_UI_STATIC_DIRECTORY"], "v2", "index.html"))
    SignalsWhenReady(uvicorn.Config(app, log_level="error", lifespan="on")).run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
