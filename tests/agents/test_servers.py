"""Exports inside the user's servers."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import trinity

NUMBER = {"type": "integer"}


def module(hook):
    source = "def run(inputs, carry):\n    return 'No.', None"
    return {"id": "no", "kind": "loop", "hook": hook, "description": "", "source": source}


FORKING = """
import os, sys, trinity

def act(episode):
    return episode.act("?", {"type": "integer"}), episode.notes

with trinity.load(sys.argv[1], lambda request: {"action": 1}) as trained:
    act(earlier := trained.start("shop"))
    if os.fork() == 0:
        print("child", act(trained.start("shop")))
        try:
            act(earlier)
        except trinity.TrinityError as error:
            sys.exit(print(error))
    os.wait()
    print("parent", act(earlier), act(trained.start("shop")))
"""


def test_an_export_works_in_a_forked_process_and_goes_on_in_its_parent(exporting):
    command = [sys.executable, "-c", FORKING, exporting(modules=[module("advise")])]
    assert subprocess.check_output(command, text=True, timeout=120).splitlines() == [
        "child (1, ['No.'])",
        "This was started before the process forked. Start it again in this process.",
        "parent (1, ['No.']) (1, ['No.'])",
    ]


def test_a_function_gets_as_many_calls_at_once_as_there_are_threads(exporting):
    everyone = threading.Barrier(32, timeout=60)
    with trinity.load(exporting(), lambda _: {"action": everyone.wait()}) as trained, ThreadPoolExecutor(32) as threads:
        assert sorted(threads.map(lambda _: trained.start("shop").act("?", NUMBER), range(32))) == [*range(32)]


def test_an_async_function_is_a_model(exporting):
    async def model(request):
        return {"action": 5}

    with trinity.load(exporting(), model) as trained:
        assert trained.start("shop").act("?", NUMBER) == 5


def test_the_death_of_an_idle_sandbox_costs_no_episode(exporting):
    with trinity.load(exporting(modules=[module("advise")]), lambda _: {"action": 1}) as trained:
        with trained.serve():
            [worker] = trained._here.sandbox._idle
        os.kill(worker._process.pid, signal.SIGKILL)
        while worker._process.returncode is None:
            time.sleep(0.01)
        episode = trained.start("shop")
        assert (episode.act("?", NUMBER), episode.notes) == (1, ["No."])


def test_an_action_that_stands_against_a_veto_says_so(exporting):
    with trinity.load(exporting(modules=[module("veto")]), lambda _: {"action": 1}) as trained:
        episode = trained.start("shop")
        assert (episode.act("?", NUMBER), episode.overruled, episode.notes) == (1, ["No."], ["Overruled: No."])
