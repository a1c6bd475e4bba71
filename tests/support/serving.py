"""`trinity serve` on a free port."""

import contextlib
import os
import re
import signal
import subprocess

from tests.support.processes import wait_until
from tests.support.projects import command


@contextlib.contextmanager
def serving(folder, *arguments, **variables):
    """Its process, with `url` added."""
    log, environment = folder / "serve.log", os.environ | {"MARK": str(folder)} | variables
    with (
        log.open("w") as file,
        subprocess.Popen(
            command("serve", *arguments), cwd=folder, env=environment, stdout=file, stderr=file
        ) as process,
    ):
        try:
            wait_until(lambda: "Launch from" in log.read_text() or process.poll() is not None, 200)
            assert process.poll() is None, log.read_text()
            process.url = next(iter(re.findall(r"Launch from (http://[^/]+)", log.read_text())), None)
            yield process
        finally:
            process.send_signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()
