"""`trinity proxy`: an export's harness between any agent and its model."""

import logging
import os
import signal
import threading
from pathlib import Path
from urllib.parse import urlsplit

from trinity.config.loading import load_project, model_from_variables
from trinity.config.model import SERVICES
from trinity.config.variables import url_of
from trinity.core.errors import BadInput
from trinity.core.network import is_loopback
from trinity.core.secrets import protect_keys
from trinity.core.text import printable
from trinity.harness.export import read_export
from trinity.harness.trained import load

_KEY, _LEAST_CHARS = "TRINITY_PROXY_KEY", 16


def serve_export(
    export: Path,
    task: str | None,
    model: str | None,
    project: Path | None,
    host: str,
    port: int,
    *,
    force: bool = False,
) -> None:
    if model and project:
        raise BadInput("Choose one of --model and --project.")
    key, stored = _key(host), read_export(export)
    loaded, folder = load_project(project, trains=False) if project else (None, Path.cwd())
    config = loaded.model_for("actor") if loaded else model_from_variables(model)
    if (problem := stored.untested_with(config.model)) and not (model or project or os.environ.get("TRINITY_MODEL")):
        raise BadInput(f"{problem} Name the model with --project, --model or the TRINITY_* variables.")
    url = urlsplit((config.provider in SERVICES and url_of(config)) or "")
    if url.port == port and is_loopback(url.hostname or ""):
        raise BadInput(
            "The model's address is this proxy's own. Set variables like OPENAI_BASE_URL only for the agent."
        )
    logging.basicConfig(format="%(asctime)s %(message)s")
    stopped = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopped.set())
    export = export.resolve()
    os.chdir(folder)  # The paths in a model's table start there.
    with (
        load(export, config.as_json(), force=force) as trained,
        trained.serve(task, host=host, port=port, api_key=key) as llm,
    ):
        keyed = f"The agent's API key is the value of {_KEY}" if key else "It accepts any API key"
        print(
            printable(f"Serving {llm.model} at {llm.base_url}\n{keyed}. Ctrl-C stops it."),
            flush=True,
        )
        stopped.wait()


def _key(host: str) -> str:
    protect_keys([_KEY])
    key = os.environ.get(_KEY, "").strip()
    if not key and not is_loopback(host):
        raise BadInput(f"Whoever reaches this proxy spends your money. To listen on {host!r}, set the variable {_KEY}.")
    if key and (len(key) < _LEAST_CHARS or not (key.isascii() and key.isprintable())):
        raise BadInput(f"The variable {_KEY} must hold at least {_LEAST_CHARS} characters, all printable ASCII.")
    return key
