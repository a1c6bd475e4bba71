"""How many calls one model is sent at once. It follows the server's refusals, as TCP follows lost packets."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator

from trinity.core.model import ProviderError

_SHRINK, LONGEST_RETRY_AFTER = 0.7, 900.0
#: The gap between two starts, as a share of an even spread, and in seconds at most.
_SPREAD, _LONGEST_GAP = 0.9, 0.005


class AdaptiveLimiter:
    def __init__(self, most: int) -> None:
        self._most, self._window = most, float(most)
        self._flying = 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._shrunk_at = self._closed_until = self._last_start = self._latency = 0.0
        #: How many calls the model has answered.
        self.answered = 0

    @property
    def width(self) -> int:
        return int(self._window)

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Wait for a free place, and hold it for one attempt."""
        await self._enter()
        try:
            while (wait := self._closed_until - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            began = time.monotonic()
            yield
            self._latency += (time.monotonic() - began - self._latency) / 8
            self.answered += 1
            self._window = min(self._window + 1 / self._window, self._most)
        except ProviderError as error:
            if error.kind == "throttled":
                self._slow_down(began, error.retry_after or 0)
            raise
        finally:
            self._leave()

    async def pace(self) -> None:
        """Spread the calls' starts, just before each is sent. Replies that come in a burst wait for each other."""
        gap = min(_SPREAD * self._latency / self._window, _LONGEST_GAP)
        self._last_start = max(now := time.monotonic(), self._last_start + gap)
        if self._last_start > now:
            await asyncio.sleep(self._last_start - now)

    def _slow_down(self, began: float, retry_after: float) -> None:
        """The calls that were already on their way count as one refusal."""
        now = time.monotonic()
        if began >= self._shrunk_at:
            self._shrunk_at, self._window = now, max(min(self._window, self._flying) * _SHRINK, 1)
        if retry_after <= LONGEST_RETRY_AFTER:
            self._closed_until = max(self._closed_until, now + retry_after)

    async def _enter(self) -> None:
        if self._flying < self.width and not self._waiting:
            self._flying += 1
            return
        self._waiting.append(place := asyncio.Future[None]())
        try:
            await place
        except asyncio.CancelledError:
            if not place.cancelled():
                self._leave()
            raise

    def _leave(self) -> None:
        self._flying -= 1
        while self._waiting and self._flying < self.width:
            if not (place := self._waiting.popleft()).done():
                self._flying += 1
                place.set_result(None)
