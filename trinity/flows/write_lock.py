"""Makes Submit and Delete wait for Prefect's SQLite database, where they would fail with a 503.

For each, Prefect reads and then writes in one transaction that starts without the write lock. If another
connection writes in between, SQLite refuses the write at once, whatever its busy timeout is. A transaction that takes
the lock first does wait. Prefect's Python client repeats a 503, but its UI shows "Unknown error".
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any

from prefect.server.database.configurations import AioSqliteConfiguration
from prefect.server.database.dependencies import set_database_config
from prefect.settings import get_current_settings

from trinity.flows.guard import AsgiApp, AsgiMessage, AsgiReceive, AsgiSend

_locking = ContextVar("locking", default=False)


class _LockingDatabase(AioSqliteConfiguration):
    @asynccontextmanager
    async def begin_transaction(self, session: Any, with_for_update: bool = False) -> AsyncIterator[Any]:
        async with super().begin_transaction(session, with_for_update or _locking.get()) as transaction:
            yield transaction


def with_patient_writes(app: AsgiApp) -> AsgiApp:
    """Wrap Prefect's app, before it has opened its database."""
    url = get_current_settings().server.database.connection_url
    assert url is not None
    set_database_config(_LockingDatabase(connection_url=url.get_secret_value()))

    async def patient(scope: AsgiMessage, receive: AsgiReceive, send: AsgiSend) -> None:
        path = scope.get("path", "")
        token = _locking.set(scope.get("method") == "DELETE" or path.endswith(("/create_flow_run", "/bulk_delete")))
        try:
            await app(scope, receive, send)
        finally:
            _locking.reset(token)

    return patient
