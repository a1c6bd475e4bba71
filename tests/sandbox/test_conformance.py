"""One suite, for both sandboxes."""

import asyncio
import os
import socket
from unittest import mock

import pytest

from tests.support.cells import in_cells
from trinity.sandbox.cells import LocalSandbox, SandboxFault


@pytest.fixture(autouse=True, scope="module", params=["bubblewrap", "docker"])
def back_end(request):
    variables = request.getfixturevalue("running_engine")[1] if request.param == "docker" else {}
    with mock.patch.dict(os.environ, variables, TRINITY_SANDBOX=request.param):
        yield


def test_a_module_has_numpy_and_pillow_and_may_print():
    body = "import numpy, PIL.Image\nprint('noise')\nreturn numpy.asarray(PIL.Image.new('L', (inputs['n'], 3))).size, 0"
    assert in_cells(body) == [6]


FAULTS = {
    "raise KeyError('x')": "KeyError",
    "return len(bytearray(2 << 30)), 0": "MemoryError",
    "import os\nreturn os.fork(), 0": "PermissionError|BlockingIOError",
    "return 'x' * 2_000_000, 0": "more than 1000000 bytes",
    "return float('nan'), 0": "ValueError",
    "import os\nos._exit(0)": "died",
    "import ctypes\nctypes.string_at(0)": "died",
    "open('/left-behind', 'w')": "Read-only|PermissionError",
    "open('/dev/shm/left-behind', 'w')": "FileNotFoundError|PermissionError",
    "open('/dev/mqueue/left-behind', 'w')": "Error",
    f"open({__file__!r})": "FileNotFoundError",
    "import trinity": "ModuleNotFoundError",
    "import minigrid": "ModuleNotFoundError",
}


@pytest.fixture(scope="module")
def outcomes(back_end):
    """For each faulty module, its outcome and that of a sound module which ran next in the same sandbox."""
    results = in_cells(*(body for faulty in FAULTS for body in (faulty, "return 1, 0")))
    return dict(zip(FAULTS, zip(results[::2], results[1::2], strict=True), strict=True))


@pytest.mark.parametrize("body", FAULTS, ids=lambda body: body[:24])
def test_a_module_that_breaks_a_limit_is_a_fault_and_the_next_one_runs(outcomes, body):
    broken, sound = outcomes[body]
    with pytest.raises(SandboxFault, match=FAULTS[body]):
        raise broken
    assert sound == 1


def test_a_module_that_loops_is_stopped():
    [fault] = in_cells("while True: pass", seconds=0.5)
    assert "no answer within 0.5 s" in str(fault)


def test_a_module_reaches_no_listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        [fault] = in_cells(f"import socket\nsocket.create_connection({listener.getsockname()})")
        listener.setblocking(False)
        assert isinstance(fault, SandboxFault)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_module_sees_no_variable_of_the_hosts(monkeypatch):
    monkeypatch.setenv("MY_KEY", "secret")
    [names] = in_cells("import os\nreturn sorted(os.environ), 0")
    assert names == ["LC_ALL", "OPENBLAS_NUM_THREADS", "PYTHONHASHSEED"]


def test_a_worker_stays_warm_and_keeps_nothing_between_cells():
    body = "import os, sys\nseen = hasattr(sys, 'mark')\nsys.mark = 1\nreturn [seen, os.getpid()], 0"
    (first_seen, first_child), (second_seen, second_child) = in_cells(body, body)
    assert (first_seen, second_seen, second_child) == (False, False, first_child + 1)


def test_a_precompiled_source_runs_only_in_cells_and_shares_nothing_between_them():
    source = """import re, sys, numpy
sys.loads = getattr(sys, "loads", 0) + 1
def run(inputs, carry):
    numpy.seen = [*getattr(numpy, "seen", []), re.sub("a", "b", inputs["text"])]
    return [sys.loads, numpy.seen], None"""

    async def outputs():
        sandbox, found = LocalSandbox(20), []
        sandbox.precompiled |= {source, "not Python (", "import re; re.compile('(')", "while True: pass"}
        for text in ("a1", "a2"):
            async with sandbox.cell() as cell:
                found.append((await cell.run(source, {"text": text}, None))[0])
        await sandbox.close()
        return found

    assert asyncio.run(outputs()) == [[1, ["b1"]], [1, ["b2"]]]
