"""Stopping a launch from outside: by Ctrl-C, by SIGTERM, or from Prefect."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Iterator

from trinity.core.errors import Interrupted
from trinity.runtime.host import Host

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stopper:
    """Stops a launch once its calls in flight are recorded, since they are paid for. A second signal does not wait.

    With `always_drain`, it does wait, since a launcher may send two signals for one stop.
    """

    def __init__(self, *, always_drain: bool = False) -> None:
        self._always_drain, self._signalled = always_drain, False
        self._asked = asyncio.Event()
        #: Set once no call is in flight, and none can start.
        self.drained = threading.Event()

    def stop(self) -> None:
        self._asked.set()

    @contextlib.contextmanager
    def guarding(self, host: Host) -> Iterator[None]:
        """Let signals and `stop` end this block, with Interrupted."""
        loop, main = asyncio.get_running_loop(), asyncio.current_task()
        assert main is not None

        async def stop_when_asked() -> None:
            await self._asked.wait()
            if host.budget is not None:
                host.budget.stop(Interrupted())
                again = "" if self._always_drain else f" Press Ctrl-C{' again' * self._signalled} to drop them."
                host.progress.say(f"Stopping once the calls in flight are recorded.{again}")
                await host.budget.drain()
            self.drained.set()
            main.cancel()

        def on_signal() -> None:
            if self._asked.is_set() and not self._always_drain:
                main.cancel()
            self._signalled = True
            self.stop()

        stopping = loop.create_task(stop_when_asked())
        for number in _SIGNALS:
            loop.add_signal_handler(number, on_signal)
        try:
            yield
        except asyncio.CancelledError:
            raise Interrupted from None
        finally:
            for number in _SIGNALS:
                loop.remove_signal_handler(number)
            stopping.cancel()
            self.drained.set()
