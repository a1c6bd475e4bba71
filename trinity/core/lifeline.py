"""Making sure that child processes end with the host, even when it is killed outright."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator


def end_process_group() -> None:
    """Kill this process and all that it started. It must be the leader of its process group."""
    os.killpg(os.getpid(), signal.SIGKILL)


@contextlib.contextmanager
def tied(group: int) -> Iterator[None]:
    """Kill the process group of a third-party program if the host dies inside this block."""
    watch = ["/bin/sh", "-c", 'read _; kill -9 "-$0"', str(group)]
    with subprocess.Popen(watch, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True) as watcher:
        try:
            yield
        finally:
            watcher.kill()


def follow(host: int, clean_up: Callable[[], None] = lambda: None) -> None:
    """When the parent process `host` dies, run `clean_up` and end this process group."""

    def end() -> None:
        clean_up()
        end_process_group()

    when_orphaned(host, end)


def when_orphaned(parent: int, act: Callable[[], None]) -> None:
    """Call `act` from a background thread as soon as the process `parent` has died."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        act()

    threading.Thread(target=watch, daemon=True).start()
