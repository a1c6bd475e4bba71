"""`trinity serve`."""

import asyncio
import contextlib
import os
import sys
from functools import partial
from pathlib import Path
from uuid import UUID

from trinity.config.loading import load_project
from trinity.core.errors import BadInput
from trinity.core.files import locked_folder
from trinity.core.network import is_loopback
from trinity.flows.server import Server, UiConfig, prefect_server

HOME = ".trinity-serve"
_PASSWORD, _LEAST_CHARS = "TRINITY_PASSWORD", 12


def serve(project: Path | None, host: str | None, port: int | None) -> None:
    folder = load_project(project, trains=False)[1] if project else Path.cwd()
    external_server = bool(os.environ.get("PREFECT_API_URL"))
    if external_server and (host is not None or port is not None):
        raise BadInput("PREFECT_API_URL names a server already. Unset it, or leave out --host and --port.")
    host = "127.0.0.1" if host is None else host
    ui = UiConfig(host, 4200 if port is None else port, _password(host), folder.resolve() / HOME)

    async def run(server: Server | None) -> None:
        from trinity.flows.deployments import serve_forms

        if server is not None:
            await server.ready()
        await serve_forms(project, partial(_announce, server))

    with contextlib.ExitStack() as stack:
        if not external_server:
            if any(ui.home.glob("*")) and not (ui.home / ".lock").exists():
                raise BadInput(f"{ui.home} was not written by `trinity serve`, which needs that name. Move it.")
            stack.enter_context(
                locked_folder(ui.home, f"Another `trinity serve` is running for {folder}. Use that one.")
            )
            ui.home.chmod(0o700)
            (ui.home / ".gitignore").write_text("*\n")
        print("Starting Prefect", file=sys.stderr)
        asyncio.run(run(stack.enter_context(prefect_server(ui))))


def _announce(server: Server | None, first: UUID) -> None:
    where = f"{server.url}/v2/deployments" if server else "the UI of the server at PREFECT_API_URL"
    form = f": {where}/deployment/{first}/run" if server else "."
    print(
        f"Launch from {where}\nStart with the `run` form, which does every stage{form}\nCtrl-C stops it, and its runs.",
        flush=True,
    )


def _password(host: str) -> str | None:
    password = os.environ.get(_PASSWORD) or None
    if password is None and not is_loopback(host):
        raise BadInput(
            f"Whoever reaches this server can run code and spend money as you. To listen on {host or 'every address'}, "
            f"set the variable {_PASSWORD}."
        )
    if password and (len(password) < _LEAST_CHARS or not (password.isascii() and password.isprintable())):
        raise BadInput(f"The variable {_PASSWORD} must hold at least {_LEAST_CHARS} characters, all printable ASCII.")
    return password
