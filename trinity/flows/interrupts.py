"""Ctrl-C and SIGTERM. The first lets the calls in flight finish, since they are paid for; the second does not wait."""

import asyncio
import contextlib
import signal
from collections.abc import Iterator

from trinity.core.errors import Interrupted
from trinity.runtime.host import Host

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def interruptible(host: Host, *, always_drain: bool = False) -> Iterator[None]:
    """Stop the run on SIGINT or SIGTERM.

    With `always_drain`, a second signal also waits for the calls in flight. A launcher may send two signals for one
    stop, and it kills a process that takes too long.
    """
    loop, main = asyncio.get_running_loop(), asyncio.current_task()
    assert main is not None
    stopping: list[asyncio.Task[None]] = []

    async def stop(*, wait: bool) -> None:
        if host.budget is not None and wait:
            host.budget.stop(Interrupted())
            again = "" if always_drain else " Press Ctrl-C again to drop them."
            host.progress.say(f"Stopping once the calls in flight are recorded.{again}")
            await host.budget.drain()
        main.cancel()

    for number in _SIGNALS:
        loop.add_signal_handler(
            number, lambda: stopping.append(loop.create_task(stop(wait=always_drain or not stopping)))
        )
    try:
        yield
    except asyncio.CancelledError:
        raise Interrupted from None
    finally:
        for number in _SIGNALS:
            loop.remove_signal_handler(number)
        for task in stopping:
            task.cancel()
