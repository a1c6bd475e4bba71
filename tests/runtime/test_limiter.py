import asyncio
import threading
import time

import pytest

from tests.support.projects import TASKS, rows, run, write_project
from tests.support.server import Refusal, follower
from trinity.core.model import ProviderError
from trinity.models import pool
from trinity.models.pool import AdaptiveLimiter
from trinity.reports.metrics import measure


async def call(limiter, error=None):
    async with limiter.turn():
        await asyncio.sleep(0)
        if error:
            raise error


def test_one_burst_of_refusals_narrows_the_pace_once_and_replies_widen_it_again():
    async def go():
        limiter = AdaptiveLimiter(10)
        await asyncio.gather(
            *(call(limiter, ProviderError("throttled", "")) for _ in range(10)), return_exceptions=True
        )
        narrowed = limiter.width
        await asyncio.gather(*(call(limiter) for _ in range(100)))
        return narrowed, limiter.width

    assert asyncio.run(go()) == (7, 10)


def test_retry_after_holds_back_the_other_calls_too():
    async def go():
        limiter, began = AdaptiveLimiter(10), time.monotonic()
        with pytest.raises(ProviderError):
            await call(limiter, ProviderError("throttled", "", retry_after=0.2))
        await call(limiter)
        return time.monotonic() - began

    assert asyncio.run(go()) >= 0.2


def test_a_burst_of_calls_starts_spread_out_once_the_model_is_known_to_be_slow():
    async def go():
        limiter, starts = AdaptiveLimiter(10), []

        async def slow():
            async with limiter.turn():
                await limiter.pace()
                starts.append(time.monotonic())
                await asyncio.sleep(0.1)

        for _ in range(2):
            await asyncio.gather(*(slow() for _ in range(10)))
        return starts[-1] - starts[-10]

    assert asyncio.run(go()) > 0.01


def test_a_server_that_takes_four_calls_at_once_refuses_few_and_fails_none(server, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_FIRST_WAIT", 0.1)
    seats = threading.Semaphore(4)

    def policy(body):
        if not seats.acquire(blocking=False):
            raise Refusal(429)
        time.sleep(0.04)
        seats.release()
        return follower(body)

    server.policy = policy
    tables = {"limits": {"concurrency": 32}, "exploration": {"episodes": 200}, "model": {"retries": 1}}
    out = run(
        write_project(tmp_path / "p", server.url, tasks=TASKS[:1], **tables), tmp_path / "run", ["discover", "explore"]
    )
    assert rows(out, "SELECT count(*) FROM episodes WHERE outcome <> 'failed'") == [(200,)]
    assert 0 < measure([out]).model_usage.refused_calls < 150


def test_the_episodes_of_a_race_overlap(reference):
    order = rows(reference.run, "SELECT kind, payload->>'address' FROM events WHERE stage = 'train' ORDER BY seq")
    flying, most = set(), 0
    for kind, address in order:
        if kind in ("call", "reply") and "/case=" in address:
            flying ^= {address}
            most = max(most, len(flying))
    assert most > 2
