"""A Dask client has an event loop of its own, in another thread."""

import asyncio
from collections.abc import Callable
from typing import Any

from distributed import Client


async def on_loop_of(client: Client, call: Callable[[], Any]) -> Any:
    """On that loop the client's blocking methods give awaitables, so no thread has to wait."""

    async def there() -> Any:
        return await call()

    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(there(), client.loop.asyncio_loop))
