"""A process that relays between the host and one container, and removes the container when either ends."""

import contextlib
import io
import os
import signal
import sys
import threading
import uuid
from collections.abc import Sequence
from importlib.metadata import packages_distributions, version
from pathlib import Path
from typing import Any

import docker
from docker.errors import DockerException, ImageNotFound
from docker.utils.socket import STDOUT, frames_iter

from trinity.core import lifeline
from trinity.core.data import digest
from trinity.core.text import clip, one_line
from trinity.sandbox import guest

LABEL = "trinity.sandbox.host"
#: What Trinity's own scorers preload. Any other name comes from model-written code, and on the package index it may
#: belong to someone other than the author of the package that the user installed.
_OWN_PACKAGES = {"numpy", "PIL", "math_verify", "pytest", "reasoning_gym"}
_NOBODY, _MAX_PROCESSES, _WORKER_BYTES = "65534:65534", 16, 256 << 20


def recipe(preload: Sequence[str]) -> str:
    """Return the Dockerfile. It pins the host's versions, so that a module gives the same output in either sandbox."""
    if others := sorted({*preload} - _OWN_PACKAGES):
        raise DockerException(f"set TRINITY_SANDBOX_IMAGE to an image that has {', '.join(others)}")
    names = ["numpy", "pillow", *(packages_distributions()[module][0] for module in preload)]
    pins = " ".join(f"{name}=={version(name)}" for name in names)
    return (
        f"FROM python:{sys.version_info.major}.{sys.version_info.minor}-slim\nRUN pip install --no-cache-dir {pins}\n"
    )


def _image(client: Any, preload: Sequence[str]) -> str:
    if own := os.environ.get("TRINITY_SANDBOX_IMAGE"):
        return own
    tag = f"trinity-sandbox:{digest(text := recipe(preload))[:12]}"
    try:
        client.images.get(tag)
    except ImageNotFound:
        client.images.build(fileobj=io.BytesIO(text.encode()), tag=tag, rm=True, forcerm=True)
    return tag


def _create(client: Any, name: str, host: str, preload: Sequence[str]) -> Any:
    memory = guest.memory_bytes(preload) + _WORKER_BYTES
    confinement = client.api.create_host_config(
        network_mode="none",
        ipc_mode="none",
        read_only=True,
        tmpfs={guest.SCRATCH: f"size={guest.SCRATCH_BYTES},mode=1777"} if preload else {},
        cap_drop=["ALL"],
        security_opt=["no-new-privileges"],
        mem_limit=memory,
        memswap_limit=memory,
        pids_limit=_MAX_PROCESSES,
        init=False,
        auto_remove=True,
        log_config={"type": "none"},
    )
    # Not detached, so that its input closes with this process, however that ends.
    return client.api.create_container(
        _image(client, preload),
        entrypoint=["python3", "-B", "-c", Path(guest.__file__).read_text()],
        command=["", *preload],
        name=name,
        labels={LABEL: host},
        user=_NOBODY,
        working_dir="/",
        environment=guest.VARIABLES,
        use_config_proxy=False,
        healthcheck={"test": ["NONE"]},
        stdin_open=True,
        host_config=confinement,
    )


def _relay(client: Any, name: str) -> None:
    stream = client.api.attach_socket(name, params={"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1})
    connection = getattr(stream, "_sock", stream)
    connection.settimeout(None)
    client.api.start(name)

    def send() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(0, 1 << 20):
                connection.sendall(data)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=send, daemon=True).start()
    for source, data in frames_iter(stream, tty=False):  # type: ignore[no-untyped-call]
        target = sys.stdout.buffer if source == STDOUT else sys.stderr.buffer
        target.write(data)
        target.flush()


def main(host: str, *preload: str) -> None:
    name, creating = f"trinity-{uuid.uuid4().hex[:12]}", threading.Lock()

    def remove() -> None:
        # This needs a client of its own, since the main one may be in the middle of a request.
        with contextlib.suppress(DockerException, OSError):
            docker.from_env().api.remove_container(name, force=True, v=True)

    def end_when_told() -> None:
        signal.sigwait({signal.SIGTERM})
        end()

    def end() -> None:
        creating.acquire(timeout=10)  # A container that is still being created cannot be removed yet.
        remove()
        lifeline.end_process_group()

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=end_when_told, daemon=True).start()
    lifeline.follow(int(host), end)
    try:
        client = docker.from_env()
        with creating:
            _create(client, name, host, preload)
        _relay(client, name)
    except (DockerException, OSError) as error:
        with contextlib.suppress(OSError):
            print(clip(one_line(str(error)), 400), file=sys.stderr, flush=True)
    finally:
        end()


if __name__ == "__main__":
    main(*sys.argv[1:])
