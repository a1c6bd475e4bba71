"""What stands in front of Prefect's server, with a stand-in for Prefect behind it."""

import asyncio

import httpx2
import pytest
from starlette.requests import Request
from starlette.responses import Response

from trinity.flows.server_process import ServerFront


def send(method, path, statuses=(200,), **options):
    """The response, and the requests that reached a Prefect which answers with these statuses in turn."""
    reached = []

    async def prefect(scope, receive, send):
        reached.append((scope["path"], scope["query_string"], await Request(scope, receive).body()))
        await Response(b"done", status := statuses[len(reached) - 1])(scope, receive, send)
        if status == 503:
            raise RuntimeError("Starlette raises an error again once it has answered it.")

    async def request():
        transport = httpx2.ASGITransport(ServerFront(prefect, password=None))
        async with httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1:4200") as client:
            return await client.request(method, path, **options)

    return asyncio.run(request()), reached


@pytest.mark.parametrize("headers", [{"origin": "http://other.example"}, {"origin": "null"}, {"host": "a.example"}])
def test_without_a_password_other_origins_and_host_names_are_refused(headers):
    response, reached = send("POST", "/api/deployments/filter", headers=headers)
    assert (response.status_code, reached) == (403, [])


def test_its_own_page_gets_through_and_may_not_be_framed():
    response, _ = send("POST", "/api/deployments/filter", headers={"origin": "http://127.0.0.1:4200"})
    assert response.text == "done" and "frame-ancestors 'none'" in response.headers["content-security-policy"]


@pytest.mark.parametrize(("method", "path"), [("POST", "/api/deployments/1/create_flow_run"), ("DELETE", "/api/a b")])
def test_submit_and_delete_are_sent_again_while_the_database_is_busy(method, path):
    response, reached = send(method, f"{path}?a=1", (503, 503, 201), content=b"form")
    assert (response.status_code, response.text, reached) == (201, "done", [(path, b"a=1", b"form")] * 3)
