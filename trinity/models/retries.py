"""When a failed attempt is made again, and how long after."""

import asyncio
import random
from collections.abc import Awaitable, Callable

from trinity.core.model import ProviderError, Reply

_FIRST_WAIT, LONGEST_WAIT, _LONGEST_RETRY_AFTER = 0.5, 30.0, 900.0


async def persist(
    attempt: Callable[[], Awaitable[Reply]], retries: int, waiting: Callable[[ProviderError, float], None]
) -> Reply:
    """Raises the last ProviderError. `waiting` hears of each wait, with its seconds."""
    for retry in range(retries):
        try:
            return await attempt()
        except ProviderError as error:
            if error.kind in ("rejected", "fatal") or (error.retry_after or 0) > _LONGEST_RETRY_AFTER:
                raise
            backoff = min(_FIRST_WAIT * 2**retry, LONGEST_WAIT) * random.uniform(0.5, 1)
            waiting(error, seconds := backoff if error.retry_after is None else error.retry_after + backoff / 8)
            await asyncio.sleep(seconds)
    return await attempt()
