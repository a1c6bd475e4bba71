"""Acting on a run while its calls are in flight."""

import collections
import json
import threading

from tests.support.server import follower
from trinity.reports.metrics import measure


class HeldModel:
    """Makes a model server keep its replies back."""

    def __init__(self, server):
        self._server, self._released = server, threading.Event()
        self.release()

    def hold(self, when=lambda: True):
        """Answer the calls that are held, and hold each later one that comes while `when()` is true."""
        earlier, reached, released = self._released, threading.Event(), threading.Event()

        def policy(body):
            if when():
                reached.set()
                released.wait(600)
            return follower(body)

        self._server.policy, self._reached, self._released = policy, reached, released
        earlier.set()

    def wait_for_a_call(self):
        assert self._reached.wait(200), "no call came"

    def release(self):
        self.hold(when=lambda: False)


def tally(requests):
    return collections.Counter(map(json.dumps, requests))


def assert_every_call_is_recorded(run, server):
    usage = measure([run]).model_usage
    assert (usage.calls, usage.unknown_calls) == (len(server.requests), 0)
