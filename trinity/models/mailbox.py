"""Each request is a file, and its reply a file beside it. A person or any outside agent may answer."""

import asyncio
import json
from collections.abc import Callable
from pathlib import Path

from trinity.config.model import ModelConfig
from trinity.core.data import digest
from trinity.core.errors import BadInput
from trinity.core.files import read_text_file, write_atomically
from trinity.core.model import ProviderError, Reply, Request
from trinity.models.command import as_json, as_text, save_image
from trinity.models.providers import ProviderContext

_REFUSAL = "refuse"
_POLL_SECONDS = 0.2


def open_mailbox(config: ModelConfig, context: ProviderContext) -> "MailboxModel":
    if (folder := context.folder / str(config.folder)).exists() and not folder.is_dir():
        raise BadInput(f"{folder} is not a folder, so it cannot be a mailbox. Name another as `folder`.")
    return MailboxModel(folder, context.say)


class MailboxModel:
    def __init__(self, folder: Path, say: Callable[[str], None]) -> None:
        self._folder, self._say = folder, say

    async def complete(self, request: Request) -> Reply:
        # The name comes from the address and the content, so a restart finds its reply, and no other request does.
        document = as_json(request)
        name = f"{request.address.partition('/')[0] or 'call'}-{digest(document)[:16]}"
        reply, problem = (self._folder / f"{name}.{kind}" for kind in ("reply.txt", "problem.txt"))
        try:
            write_atomically(self._folder / f"{name}.request.json", json.dumps(document, indent=1).encode())
            write_atomically(self._folder / f"{name}.request.md", as_text(request, self._place).encode())
            if not reply.exists():
                self._say(f"Waiting for {reply}")
            return await self._wait(request, reply, problem)
        except OSError as error:
            raise ProviderError("fatal", f"the mailbox {self._folder} cannot be used: {error.strerror}") from None

    async def close(self) -> None:
        pass

    def _place(self, image: bytes) -> str:
        return f"images/{save_image(self._folder / 'images', image).name}"

    async def _wait(self, request: Request, file: Path, problem: Path) -> Reply:
        """Poll for a valid reply. An invalid file may be half written or mistyped, so it is reported and not used."""
        last = checked = None
        while True:
            now = _version_of(file)
            if now is not None and now == last != checked:
                checked = now
                try:
                    reply = _read(request, file)
                    problem.unlink(missing_ok=True)
                    return reply
                except (ValueError, BadInput) as error:
                    text = f"{file.name} was not used: {error}. Fix it, or write just: {_REFUSAL}"
                    write_atomically(problem, f"{text}\n".encode())
                    self._say(text)
            last = now
            await asyncio.sleep(_POLL_SECONDS)


def _version_of(file: Path) -> tuple[int, int] | None:
    """Return a value that changes when the file does, or None if the file is missing or empty."""
    try:
        status = file.stat()
    except FileNotFoundError:
        return None
    return (status.st_mtime_ns, status.st_size) if status.st_size else None


def _read(request: Request, file: Path) -> Reply:
    text = read_text_file(file).strip()
    if text.lower() == _REFUSAL:
        return Reply(stop="refusal")
    reply = Reply.of(text)
    if request.reply_schema is not None:
        reply.read(request.reply_schema)
    return reply
