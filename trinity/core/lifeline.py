"""Child processes do not outlive the host, even when it is killed outright."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator


def end_process_group() -> None:
    """End this process, which leads its own group, and all that it started."""
    os.killpg(os.getpid(), signal.SIGKILL)


@contextlib.contextmanager
def tied(group: int) -> Iterator[None]:
    """For the host, around a program that is not ours: its process group ends when the host does."""
    watch = ["/bin/sh", "-c", 'read _; kill -9 "-$0"', str(group)]
    with subprocess.Popen(watch, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True) as watcher:
        try:
            yield
        finally:
            watcher.kill()


def follow(host: int, last_act: Callable[[], None] = lambda: None) -> None:
    def end() -> None:
        last_act()
        end_process_group()

    when_orphaned(host, end)


def when_orphaned(parent: int, act: Callable[[], None]) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        act()

    threading.Thread(target=watch, daemon=True).start()
