"""A Docker engine of the tests' own, with no network, and an image made from this Python. It needs root."""

import contextlib
import os
import re
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

import docker
import numpy
import PIL

from tests.support.processes import wait_until

IMAGE = "trinity-tests:1"
_UNUSED = {"site-packages", "dist-packages", "test", "tests", "idlelib", "ensurepip", "tkinter"}


def _pack(file):
    python, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    home = Path(numpy.__file__).parents[1]
    packages = [Path(PIL.__file__).parent, home / "numpy", *home.glob("numpy.libs"), *home.glob("pillow.libs")]
    binaries = [python, *(each for folder in [library / "lib-dynload", *packages] for each in folder.rglob("*.so*"))]
    linked = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout

    def wanted(member):
        name = Path(member.name).name
        return None if name in _UNUSED or name.startswith("config-") or ".opt-" in name else member

    with tarfile.open(file, "w", dereference=True) as tar:
        for path in {python, library, *map(Path, re.findall(r"(/\S+) \(0x", linked))}:
            if not path.is_relative_to(home):
                tar.add(path, filter=wanted)
        for package in packages:
            tar.add(package, f"packages/{package.name}", filter=wanted)
        link = tarfile.TarInfo("usr/local/sbin/python3")
        link.type, link.linkname = tarfile.SYMTYPE, str(python)
        tar.addfile(link)


@contextlib.contextmanager
def private_engine():
    """Gives its client, and the variables that lead Trinity to it."""
    with tempfile.TemporaryDirectory(prefix="engine-", ignore_cleanup_errors=True) as home:
        Path(home, "daemon.json").write_text("{}")
        host = f"unix://{home}/socket"
        own = ["--data-root", f"{home}/data", "--exec-root", f"{home}/run", "--pidfile", f"{home}/pid", "-H", host]
        own += ["--config-file", f"{home}/daemon.json"]
        offline = ["--iptables=false", "--ip6tables=false", "--ip-forward=false", "--bridge=none"]
        with Path(home, "log").open("w") as log, subprocess.Popen(["dockerd", *own, *offline], stderr=log) as daemon:
            try:
                _pack(f"{home}/image.tar")
                wait_until(lambda: os.access(f"{home}/socket", os.F_OK) or daemon.poll() is not None)
                assert daemon.poll() is None, Path(home, "log").read_text()[-1000:]
                client = docker.DockerClient(host)
                name, tag = IMAGE.split(":")
                client.api.import_image(f"{home}/image.tar", name, tag, changes=["ENV PYTHONPATH=/packages"])
                yield client, {"DOCKER_HOST": host, "TRINITY_SANDBOX_IMAGE": IMAGE}
            finally:
                daemon.terminate()
