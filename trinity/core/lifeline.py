"""For child processes: do not outlive the host, even when it is killed outright."""

import os
import signal
import threading
import time
from collections.abc import Callable


def end_process_group() -> None:
    """End this process, which leads its own group, and all that it started."""
    os.killpg(os.getpid(), signal.SIGKILL)


def follow(host: int, last_act: Callable[[], None] = lambda: None) -> None:
    def watch() -> None:
        while os.getppid() == host:
            time.sleep(0.2)
        last_act()
        end_process_group()

    threading.Thread(target=watch, daemon=True).start()
