"""The endpoint's limit on a request whose length is not declared."""

import asyncio

import aiohttp
import pytest

from trinity.core.model import Reply
from trinity.harness.endpoint import serving


@pytest.mark.parametrize(("padding", "status"), [(0, 200), (2000, 413)])
def test_a_body_that_comes_in_chunks_is_held_to_the_limit(monkeypatch, padding, status):
    monkeypatch.setattr("trinity.harness.endpoint.MAX_REQUEST_BYTES", 1000)

    async def answer(request, listener):
        return Reply.of("Hello."), {}

    async def chunks():
        yield b'{"model": "m", "messages": [{"role": "user", "content": "Hi."}]'
        yield b" " * padding + b"}"

    async def post():
        async with (
            serving(answer, "m", None) as access,
            aiohttp.ClientSession() as session,
            session.post(f"{access.base_url}/chat/completions", data=chunks()) as response,
        ):
            return response.status

    assert asyncio.run(post()) == status
