"""When a failed attempt is made again, and how long after."""

import asyncio
import random
from collections.abc import Awaitable, Callable

from trinity.core.model import ProviderError, Reply

_FIRST_WAIT, LONGEST_WAIT, LONGEST_RETRY_AFTER = 0.5, 30.0, 900.0


async def persist(
    attempt: Callable[[], Awaitable[Reply]],
    retries: int,
    waiting: Callable[[ProviderError, float], None],
    answered: Callable[[], int] = lambda: 0,
) -> Reply:
    """Raises the last ProviderError. `waiting` hears of each wait, with its seconds.

    `answered` counts the model's other replies. While it grows, a rate limit is only a queue, and uses up no retry.
    """
    retry, before = 0, answered()
    while True:
        try:
            return await attempt()
        except ProviderError as error:
            queued, before = error.kind == "throttled" and answered() > before, answered()
            hopeless = error.kind in ("rejected", "fatal") or (error.retry_after or 0) > LONGEST_RETRY_AFTER
            if hopeless or (retry >= retries and not queued):
                raise
            backoff = min(_FIRST_WAIT * 2**retry, LONGEST_WAIT) * random.uniform(0.5, 1)
            retry += not queued
            waiting(error, seconds := backoff if error.retry_after is None else error.retry_after + backoff / 8)
            await asyncio.sleep(seconds)
