"""The worker inside the sandbox. Trinity is not installed there, so this file imports nothing of it.

The worker forks one child for each cell, so no state passes from one cell to the next. The child answers calls on
standard input and output. The worker reports each child's end on standard error too, which no child can write to.
Whatever the worker can do once, without running untrusted code or seeing any input, it does before it forks.
"""

import ast
import base64
import contextlib
import ctypes
import functools
import gc
import importlib
import io
import json
import os
import re
import resource
import select
import signal
import struct
import sys
import traceback
import warnings
from collections.abc import Sequence
from types import CodeType
from typing import Any

VARIABLES = {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1", "LC_ALL": "C.UTF-8"}
#: The one writable folder. Only a worker that preloads packages has it, since they may want to write caches.
SCRATCH, SCRATCH_BYTES = "/tmp", 64 << 20
# The audit architecture, and the system calls that make processes or state that would outlive the child:
# clone, clone3, fork, vfork, execve, execveat, unshare, socket, io_uring_setup, memfd_create, shmget, msgget,
# semget, mq_open, add_key, keyctl, ptrace and process_vm_writev.
_DENIED = {
    "x86_64": (0xC000003E, (56, 435, 57, 58, 59, 322, 272, 41, 425, 319, 29, 68, 64, 240, 248, 250, 101, 311)),
    "aarch64": (0xC00000B7, (220, 435, 221, 281, 97, 198, 425, 279, 194, 186, 190, 180, 217, 219, 117, 271)),
}
_SET_DUMPABLE, _SET_SECCOMP, _SECCOMP_FILTER = 4, 22, 2
# The worker imports these once, so that no cell spends time on that.
_COMMON = ("collections", "fractions", "hashlib", "heapq", "itertools", "math", "pickle", "random", "string")
# It imports these only for a source that does, since each makes forking slower.
_ON_DEMAND = ("numpy", "dataclasses", "datetime", "difflib", "statistics", "textwrap", "unicodedata")
#: The worker's input begins with this many digits: the length of a line that lists the sources to compile.
LENGTH_DIGITS = 10
_ADDRESS = re.compile(r" at 0x[0-9A-Fa-f]+")
_libc = ctypes.CDLL(None)


def memory_bytes(preload: Sequence[str]) -> int:
    return 2 << 30 if preload else 1 << 30


def describe_error(error: BaseException, *files: str) -> tuple[str, tuple[int, str] | None]:
    """The error as text, and the last line and function that it passed through in code compiled as `files`."""
    frames = traceback.walk_tb(error.__traceback__)
    places = [(line, frame.f_code.co_name) for frame, line in frames if frame.f_code.co_filename in files]
    return without_addresses(f"{type(error).__name__}: {error}")[:400], places[-1] if places else None


def without_addresses(text: str) -> str:
    """Remove memory addresses, which would differ in a replay."""
    return _ADDRESS.sub("", text)


@functools.cache
def compiled(source: str) -> CodeType:
    return compile(source, "module", "exec")


def _precompile(source: str) -> None:
    """Compile a source and its literal patterns, which `re` caches, and import its libraries. None of it is run."""
    compiled(source)
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Call(ast.Attribute(ast.Name("re")), [ast.Constant(str(pattern)), *_]):
                with contextlib.suppress(re.error):
                    re.compile(pattern)
            case ast.alias(name=name) | ast.ImportFrom(module=name) if name in _ON_DEMAND:
                importlib.import_module(str(name))


def _read_exactly(count: int) -> bytes:
    """Read from standard input with no buffer, since all that follows is for a child."""
    data = b""
    while len(data) < count:
        data += os.read(0, count - len(data)) or sys.exit()
    return data


@functools.cache
def _system_call_filter() -> tuple[bytes, object] | None:
    """A seccomp program that fails the calls in `_DENIED`, and all of another architecture: its header and its code."""
    if os.uname().machine not in _DENIED:
        return None
    architecture, numbers = _DENIED[os.uname().machine]
    load, equal, at_least, give = 0x20, 0x15, 0x35, 0x06
    deny, allow = (give, 0, 0, 0x50001), (give, 0, 0, 0x7FFF0000)
    program = [(load, 0, 0, 4), (equal, 1, 0, architecture), deny, (load, 0, 0, 0), (at_least, 0, 1, 1 << 30), deny]
    for number in numbers:
        program += [(equal, 0, 1, number), deny]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in [*program, allow]))
    return struct.pack("HP", len(program) + 1, ctypes.addressof(code)), code


def _confine(memory: int) -> None:
    limits = {resource.RLIMIT_AS: memory, resource.RLIMIT_NOFILE: 64, resource.RLIMIT_NPROC: 0, resource.RLIMIT_CORE: 0}
    for limit, value in (limits | {resource.RLIMIT_MSGQUEUE: 0}).items():
        resource.setrlimit(limit, (value, value))
    if (program := _system_call_filter()) and _libc.prctl(_SET_SECCOMP, _SECCOMP_FILTER, program[0], 0, 0):
        raise OSError("the kernel refused the system call filter")


def _call(request: dict[str, Any]) -> str:
    try:
        # A new namespace for every call: the carry is the only memory that a module has.
        namespace: dict[str, Any] = {"__name__": "module"}
        exec(compiled(request["source"]), namespace)
        inputs = request["inputs"]
        if "images" in inputs:
            inputs["images"] = [_open_image(text) for text in inputs["images"]]
        result = namespace["run"](inputs, request["carry"])
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("run must return a pair: the output and the carry")
        return json.dumps({"output": result[0], "carry": result[1]}, allow_nan=False, default=_plain)
    except BaseException as error:
        text, place = describe_error(error, "module")
        return json.dumps({"error": f"{text} (line {place[0]})" if place else text})


def _open_image(text: str) -> object:
    from PIL import Image

    return Image.open(io.BytesIO(base64.b64decode(text))).convert("RGB")


def _plain(value: Any) -> Any:
    """Convert numpy's numbers and arrays for JSON."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not JSON")


def _serve_cell(memory: int) -> None:
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)
    _confine(memory)
    for line in requests:
        request = json.loads(line)
        if request is None:
            os._exit(0)
        replies.write(_call(request).encode() + b"\n")
        replies.flush()


def _wait(child: int) -> int:
    """Wait for the child's exit status, or exit if the host closes standard input.

    This is the sandbox's first process, so its exit also ends a child that is stuck in a loop.
    """
    woken, alarm = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(alarm)
    watch = select.poll()
    watch.register(0, 0)
    watch.register(woken, select.POLLIN)
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if 0 in dict(watch.poll()):
            os._exit(0)
        os.read(woken, 4096)
    signal.set_wakeup_fd(-1)
    os.close(woken)
    os.close(alarm)
    return ended[1]


def main(search_path: str, *preload: str) -> None:
    os.environ.clear()
    os.environ.update(VARIABLES | ({"HOME": SCRATCH} if preload else {}))
    sys.path += filter(None, search_path.split(":"))
    # Trinity's own code in a cell imports this file by the name that it has on the host.
    sys.modules["trinity.sandbox.guest"] = sys.modules[__name__]
    for name in [*_COMMON, *preload]:
        with contextlib.redirect_stdout(None), contextlib.redirect_stderr(None):
            importlib.import_module(name)
    for source in json.loads(_read_exactly(int(_read_exactly(LENGTH_DIGITS)))):
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):  # A cell reports it.
            _precompile(source)
    _system_call_filter()
    gc.freeze()  # Otherwise a collection in a child would write to, and so copy, every page of objects.
    _libc.prctl(_SET_DUMPABLE, 0, 0, 0, 0)  # Keeps children out of this process's memory.
    signal.signal(signal.SIGCHLD, lambda *_: None)
    status = 0
    while status == 0:
        child = os.fork()
        if child == 0:
            try:
                _serve_cell(memory_bytes(preload))
            finally:
                os._exit(1)
        status = _wait(child)
        os.write(1, b'{"ended": %d}\n' % status)
        os.write(2, b"ended\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
