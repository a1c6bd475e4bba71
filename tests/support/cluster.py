"""A real Dask scheduler and worker processes on loopback, each in an empty folder of its own."""

import json
import subprocess
import sys

from tests.support.processes import wait_until


class Cluster:
    def __init__(self, folder, environment=None):
        self._folder, self._environment, self.workers = folder, environment, []
        file = folder / "scheduler.json"
        self.scheduler = self._start(
            "scheduler", "scheduler", "--port", "0", "--no-dashboard", "--no-jupyter", "--scheduler-file", file
        )
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        self.address = json.loads(file.read_text())["address"]

    def add_worker(self, **variables):
        name = f"worker-{len(self.workers)}"
        arguments = ["worker", self.address, "--nthreads", "1", "--no-nanny", "--no-dashboard"]
        self.workers.append(self._start(name, *arguments, WORKER=name, **variables))
        return self._folder / name

    def wait_for_workers(self):
        log = self._folder / "scheduler.log"
        wait_until(lambda: log.read_text().count("Starting worker compute stream") >= len(self.workers))

    def _start(self, name, *arguments, **variables):
        (home := self._folder / name).mkdir(parents=True)
        command = [
            sys.executable,
            "-m",
            "dask",
            *arguments,
            "--host",
            "127.0.0.1",
            "--dashboard-address",
            "127.0.0.1:0",
        ]
        with (self._folder / f"{name}.log").open("w") as log:
            environment = self._environment | {"TMPDIR": str(home)} | variables
            return subprocess.Popen(command, cwd=home, env=environment, stdout=log, stderr=log)

    def close(self):
        for process in [*self.workers, self.scheduler]:
            process.kill()
            process.wait()
