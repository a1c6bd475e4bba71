import asyncio

import httpx2
import pytest

from trinity.flows.patience import Patience


@pytest.mark.parametrize(("busy", "status", "tries"), [(2, 201, 3), (99, 503, 8)])
def test_a_submit_is_repeated_while_the_database_is_busy(busy, status, tries):
    bodies = []

    async def app(scope, receive, send):
        bodies.append((await receive())["body"])
        await send({"type": "http.response.start", "status": 503 if len(bodies) <= busy else 201, "headers": []})
        await send({"type": "http.response.body", "body": b"{}"})

    async def submit():
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(Patience(app))) as client:
            return await client.post("http://ui/api/deployments/1/create_flow_run", content=b"form")

    assert asyncio.run(submit()).status_code == status and bodies == [b"form"] * tries
