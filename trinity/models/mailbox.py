"""Each request is a file, and its reply a file beside it. A person or any outside agent may answer."""

import asyncio
import json
from collections.abc import Callable
from pathlib import Path

from trinity.core.data import digest
from trinity.core.errors import BadInput
from trinity.core.files import read_text_file, write_atomically
from trinity.core.model import ProviderError, Reply, Request
from trinity.models import command as documents

REFUSAL = "refuse"
_POLL_SECONDS = 0.2


class MailboxModel:
    def __init__(self, folder: Path, say: Callable[[str], None]) -> None:
        self._folder, self._say = folder, say

    async def complete(self, request: Request) -> Reply:
        # Named by address and content: a restart finds its reply, and no reply serves another request.
        document = documents.as_json(request)
        name = f"{request.address.partition('/')[0] or 'call'}-{digest(document)[:16]}"
        reply, problem = (self._folder / f"{name}.{kind}" for kind in ("reply.txt", "problem.txt"))
        try:
            write_atomically(self._folder / f"{name}.request.json", json.dumps(document, indent=1).encode())
            write_atomically(self._folder / f"{name}.request.md", documents.as_text(request, self._place).encode())
            if not reply.exists():
                self._say(f"Waiting for {reply}")
            return await self._wait(request, reply, problem)
        except OSError as error:
            raise ProviderError("fatal", f"the mailbox {self._folder} cannot be used: {error.strerror}") from None

    async def close(self) -> None:
        pass

    def _place(self, image: bytes) -> str:
        name = f"images/{documents.file_name(image)}"
        write_atomically(self._folder / name, image)
        return name

    async def _wait(self, request: Request, file: Path, problem: Path) -> Reply:
        """Poll for a valid reply. An invalid file may be half written or mistyped, so it is reported and not used."""
        last = judged = None
        while True:
            now = _stamp(file)
            if now is not None and now == last != judged:
                judged = now
                try:
                    reply = _read(request, file)
                    problem.unlink(missing_ok=True)
                    return reply
                except (ValueError, BadInput) as error:
                    text = f"{file.name} was not used: {error}. Mend it, or write just: {REFUSAL}"
                    write_atomically(problem, f"{text}\n".encode())
                    self._say(text)
            last = now
            await asyncio.sleep(_POLL_SECONDS)


def _stamp(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except FileNotFoundError:
        return None
    return (status.st_mtime_ns, status.st_size) if status.st_size else None


def _read(request: Request, file: Path) -> Reply:
    text = read_text_file(file).strip()
    if text.lower() == REFUSAL:
        return Reply(stop="refusal")
    reply = Reply.of(text)
    if request.reply_schema is not None:
        reply.read(request.reply_schema)
    return reply
