"""The one way to reach a model, in runs and in exports: behind an adaptive limiter, and with retries."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable

from trinity.core.model import Model, ProviderError, Reply, Request
from trinity.core.text import counted
from trinity.models.limiter import LONGEST_RETRY_AFTER, AdaptiveLimiter

_FIRST_WAIT, LONGEST_WAIT = 0.5, 30.0


async def send_at(model: Model, request: Request, start: float) -> Reply:
    """Make one attempt, not before `start` on the monotonic clock."""
    if (wait := start - time.monotonic()) > 0:
        await asyncio.sleep(wait)
    return await model.complete(request)


class ModelClient:
    def __init__(self, retries: int, most_at_once: int, say: Callable[[str], None] = lambda text: None) -> None:
        """`say` is told about waits, at most once in LONGEST_WAIT seconds."""
        self._retries, self._limiter = retries, AdaptiveLimiter(most_at_once)
        self._say, self._quiet_until = say, 0.0

    async def complete(self, attempt: Callable[[float], Awaitable[Reply]]) -> Reply:
        """Retry `attempt`, which takes the time for `send_at`, until it answers. Raises its last ProviderError.

        While the model answers other requests, a rate limit is only a queue, and uses up no retry.
        """
        used, before = 0, self._limiter.answered
        while True:
            try:
                async with self._limiter.turn() as start:
                    return await attempt(start)
            except ProviderError as error:
                if error.kind == "starved":
                    continue  # Its room for thinking has grown, which it does only so often.
                queued, before = error.kind == "throttled" and self._limiter.answered > before, self._limiter.answered
                hopeless = error.kind in ("rejected", "fatal") or (error.retry_after or 0) > LONGEST_RETRY_AFTER
                if hopeless or (used >= self._retries and not queued):
                    raise
                backoff = min(_FIRST_WAIT * 2**used, LONGEST_WAIT) * random.uniform(0.5, 1)
                used += not queued
                await self._wait(error, backoff if error.retry_after is None else error.retry_after + backoff / 8)

    async def _wait(self, error: ProviderError, seconds: float) -> None:
        if time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + LONGEST_WAIT
            slower = f", with {counted(self._limiter.width, 'call')} at once" * (error.kind == "throttled")
            self._say(f"{error}; trying again in {seconds:.1f} s{slower}")
        await asyncio.sleep(seconds)
