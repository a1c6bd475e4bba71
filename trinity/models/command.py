"""Any program as a model, or as the whole agent: one process for each call, with the request on standard input."""

import asyncio
import contextlib
import os
import shutil
import signal
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import IO

from trinity.config.model import ModelConfig
from trinity.core import lifeline
from trinity.core.data import compact, parse_json
from trinity.core.errors import BadInput
from trinity.core.model import ProviderError, Reply, Request
from trinity.core.secrets import without_keys, without_secrets
from trinity.core.text import clip, explain
from trinity.models import documents

_POLL_SECONDS = 0.2


def require_program(command: Sequence[str], folder: Path) -> None:
    if shutil.which(str(folder / command[0]) if "/" in command[0] else command[0]) is None:
        raise BadInput(
            f"The command's program {command[0]!r} is missing or not executable. Name one on PATH, or give its path "
            "from the project's folder."
        )


class CommandModel:
    def __init__(self, config: ModelConfig, folder: Path) -> None:
        assert config.command is not None
        self._config, self._command, self._folder = config, config.command, folder

    async def complete(self, request: Request) -> Reply:
        with tempfile.TemporaryDirectory(prefix="trinity-command-") as scratch:
            if self._config.plain:
                printed = await self._run(documents.as_text(request, partial(_place, Path(scratch))))
                return Reply.of(printed.decode(errors="replace").strip())
            printed = await self._run(compact(documents.as_json(request)) + "\n")
        try:
            return documents.ProgramReply.model_validate(parse_json(printed)).reply()
        except ValueError as error:
            raise _failure(f"did not print one reply in the protocol ({explain(error)})") from None

    async def close(self) -> None:
        pass

    async def _run(self, text: str) -> bytes:
        # Files, not pipes: the program may leave its input unread, or leave a child that holds its output open.
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as said:
            given.write(text.encode())
            given.seek(0)
            try:
                process = await asyncio.create_subprocess_exec(
                    *self._command, stdin=given, stdout=out, stderr=said, cwd=self._folder, start_new_session=True
                )
            except OSError as error:
                raise ProviderError("fatal", f"{self._command[0]} cannot be started: {error.strerror}") from None
            try:
                with lifeline.tied(process.pid):
                    await self._watch(process, out, said)
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
            if process.returncode:
                said.seek(0)
                last = said.read().decode(errors="replace").strip().splitlines()[-3:]
                raise _failure(f"ended with status {process.returncode}: {' '.join(last)}")
            out.seek(0)
            return without_keys(out.read())

    async def _watch(self, process: asyncio.subprocess.Process, *outputs: IO[bytes]) -> None:
        deadline = asyncio.get_running_loop().time() + self._config.timeout_seconds
        while process.returncode is None:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), _POLL_SECONDS)
            if any(os.fstat(output.fileno()).st_size > documents.MAX_REPLY_BYTES for output in outputs):
                raise _failure(f"printed more than {documents.MAX_REPLY_BYTES:,} bytes")
            if process.returncode is None and asyncio.get_running_loop().time() > deadline:
                raise _failure(f"did not end within timeout_seconds = {self._config.timeout_seconds:g}")


def _place(folder: Path, image: bytes) -> str:
    file = folder / documents.file_name(image)
    file.write_bytes(image)
    return str(file)


def _failure(problem: str) -> ProviderError:
    """Build the error. It counts as maybe billed, since the program may have paid a service before it failed."""
    return ProviderError("transient", f"the program {clip(without_secrets(problem), 500)}", maybe_billed=True)
