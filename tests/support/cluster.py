"""A real Dask cluster in which each worker has a network namespace and an empty folder of its own.

The scheduler shares this process's namespace, and a veth pair links each worker to it. So this process has to be in
a new namespace too, as under `unshare --map-root-user --net`. Namespaces and links end with their processes.
"""

import os
import socket
import subprocess
import sys

from tests.support.processes import wait_until

_SCHEDULER = "10.0.0.1"
#: Debian leaves the folder of `ip` off the PATH of all but root.
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
#: Runs in a worker's new namespace. $1 names its link, $2 is its subnet, and the rest is its command.
_LINK_AND_RUN = """
set -e
ip link add name uplink type veth peer name $1 netns $PPID
nsenter --target $PPID --net sh -ec "ip address add $2.1/24 dev $1; ip link set $1 up"
ip address add $2.2/24 dev uplink
ip link set uplink up
ip link set lo up
ip route add default via $2.1
shift 2
exec "$@"
"""


def _ip(*arguments):
    subprocess.run(["ip", *arguments], env={"PATH": _PATH}, check=True)


def bring_up_own_network():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this would change the machine's own network"
    _ip("link", "set", "lo", "up")
    _ip("address", "add", f"{_SCHEDULER}/32", "dev", "lo")


class Cluster:
    address = f"tcp://{_SCHEDULER}:8786"

    def __init__(self, folder, environment):
        self._folder, self._environment, self.workers = folder, environment | {"PATH": _PATH}, []
        self.scheduler = self._start("scheduler", [], "scheduler", "--no-jupyter", "--host", _SCHEDULER)
        wait_until(lambda: "Scheduler at" in self._log())

    def add_worker(self):
        name, subnet = f"worker-{len(self.workers)}", f"10.0.{len(self.workers) + 1}"
        apart = ["unshare", "--net", "sh", "-c", _LINK_AND_RUN, "sh", name, subnet]
        arguments = ["worker", self.address, "--nthreads", "1", "--no-nanny", "--host", f"{subnet}.2"]
        self.workers.append(self._start(name, apart, *arguments))
        return self._folder / name

    def cut_link(self, worker):
        """Drop all its packets from now on. Neither end is told."""
        _ip("link", "set", f"worker-{worker}", "down")

    def wait_for_workers(self):
        wait_until(lambda: self._log().count("Starting worker compute stream") >= len(self.workers))

    def _log(self):
        return (self._folder / "scheduler.log").read_text()

    def _start(self, name, wrapper, *arguments):
        (home := self._folder / name).mkdir(parents=True)
        command = [*wrapper, sys.executable, "-m", "dask", *arguments, "--no-dashboard"]
        with (self._folder / f"{name}.log").open("w") as log:
            environment = self._environment | {"TMPDIR": str(home), "WORKER": name}
            return subprocess.Popen(command, cwd=home, env=environment, stdout=log, stderr=log)

    def close(self):
        for process in [*self.workers, self.scheduler]:
            process.kill()
            process.wait()
