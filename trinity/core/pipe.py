"""A child process that exchanges one JSON value per line. Driver workers and sandbox workers both use it."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Mapping, Sequence
from typing import Any, Self

from trinity.core.data import compact, parse_json
from trinity.core.secrets import without_keys


class PipeBroken(Exception):
    """The child died, timed out or sent invalid output. It has been killed."""

    def __init__(self, problem: str, *, overdue: bool) -> None:
        super().__init__(problem)
        self.overdue = overdue


class Pipe:
    def __init__(self, process: asyncio.subprocess.Process, max_line: int, ending: signal.Signals) -> None:
        assert process.stdin and process.stdout and process.stderr
        self._process, self._max_line, self._ending = process, max_line, ending
        self._stdin, self._stdout, self.stderr = process.stdin, process.stdout, process.stderr
        self.alive = True

    @classmethod
    async def start(
        cls,
        command: Sequence[str],
        environment: Mapping[str, str],
        max_line: int,
        ending: signal.Signals = signal.SIGKILL,
    ) -> Self:
        """Start the child. `max_line` limits its answers, in bytes. `ending` is the signal that `kill` sends it."""
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, limit=max_line, start_new_session=True
        )
        return cls(process, max_line, ending)

    @property
    def running(self) -> bool:
        """Unlike `alive`, this notices a child that died while nobody was talking to it."""
        return self.alive and self._process.returncode is None

    async def exchange(self, message: object, seconds: float) -> dict[str, Any]:
        """Send one value and read one object back."""
        self.send(compact(message))
        return await self.receive(seconds)

    def send(self, line: str) -> None:
        """Write one line. If the child is gone or does not read, the next `receive` raises."""
        if self.alive:
            self._stdin.write(line.encode() + b"\n")

    async def receive(self, seconds: float | None) -> dict[str, Any]:
        """Read one object, with API keys redacted. Raises PipeBroken."""
        overdue = False
        try:
            if not self.alive:
                raise ConnectionError
            async with asyncio.timeout(seconds):
                answer = parse_json(without_keys(await self._stdout.readuntil()))
            if isinstance(answer, dict):
                return answer
            problem = "sent something that is not a JSON object"
        except TimeoutError:
            problem, overdue = f"gave no answer within {seconds:g} s", True
        except (asyncio.IncompleteReadError, ConnectionError):
            problem = "died"
        except asyncio.LimitOverrunError:
            problem = f"sent more than {self._max_line} bytes at once"
        except ValueError as error:
            problem = f"sent unusable JSON ({error})"
        except asyncio.CancelledError:
            self.kill()  # Otherwise its late answer would be read as the answer to the next message.
            raise
        self.kill()
        raise PipeBroken(problem, overdue=overdue)

    def kill(self) -> None:
        """End the child and all that it started."""
        if self.alive:
            self.alive = False
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, self._ending)
            self._stdin.close()

    async def close(self) -> None:
        self.kill()
        # A grandchild in a process group of its own may hold the pipes open for ever.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2 if self._ending == signal.SIGKILL else 30):
                await self._stdout.read()
                await self._process.wait()
        # asyncio has no public way to close the transport, and warns if it outlives the event loop.
        self._process._transport.close()  # type: ignore[attr-defined]
