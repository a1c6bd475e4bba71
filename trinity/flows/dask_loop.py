"""Calling a Dask client on its own event loop, which runs in another thread."""

import asyncio
from collections.abc import Callable
from typing import Any

from distributed import Client


async def on_loop_of(client: Client, call: Callable[[], Any]) -> Any:
    """Await `call` on the client's loop, where its blocking methods return awaitables and so block no thread."""

    async def there() -> Any:
        return await call()

    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(there(), client.loop.asyncio_loop))
