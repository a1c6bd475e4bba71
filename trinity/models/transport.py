"""Posting JSON to a model's server, and relaying an agent's request in the agent's own protocol.

Such servers take many calls at once, and there aiohttp needs a fraction of httpx's CPU time.
"""

import secrets
from collections.abc import AsyncIterator, Mapping
from functools import cached_property
from itertools import zip_longest
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx2
from pydantic_core import to_json

from trinity.config.model import ModelConfig
from trinity.core.data import parse_json
from trinity.core.model import Listener, Reply, Request
from trinity.models.http import broken_reply, failed_reply, status_error, transport_error
from trinity.models.wire.content import Body, DataUrl
from trinity.models.wire.dialect import MISSHAPEN, Dialect, FailedReply
from trinity.models.wire.events import read_events
from trinity.models.wire.protocols import DIALECTS

#: A stream spends some 200 bytes on each token.
MAX_REPLY_BYTES, _MAX_STREAM_BYTES = 16_000_000, 64_000_000
#: Shorter than most servers keep an idle connection, since a call on one that was closed has an unknown outcome.
_IDLE_SECONDS = 4
#: Holds an image's place in a body's JSON. No text can guess it.
_MARK = secrets.token_hex(16)


class Transport:
    def __init__(self, config: ModelConfig, base_url: str, key: str | None, *, bearer: bool) -> None:
        self._config, self._base_url, self._key, self._bearer = config, base_url, key, bearer

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        headers, url = {"content-type": "application/json"}, urlsplit(self._base_url)
        if self._key:
            headers |= {"authorization": f"Bearer {self._key}"} if self._bearer else {"x-api-key": self._key}
        proxies = {} if proxy_bypass(url.netloc) else getproxies()
        trust = httpx2.create_ssl_context() if url.scheme == "https" else True
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS, ssl=trust),
            headers=headers,
            proxy=proxies.get(url.scheme, proxies.get("all")),
        )

    async def relay(self, request: Request, limit_key: str | None, headers: Mapping[str, str] | None = None) -> Reply:
        """Send an agent's request as it came, but for a harness's changes. The reply keeps the whole response.

        A limit that the cap added goes in the field `limit_key`, or is left out if that is None.
        """
        wire = request.wire
        assert wire is not None
        dialect = DIALECTS[wire.protocol]
        body = dialect.write(request, self._config.model)
        body |= {limit_key: wire.added_limit} if limit_key and wire.added_limit else {}
        reply, response = await self.post(dialect, body, {**(headers or {}), **wire.headers}, wire.listener)
        return reply.model_copy(update={"origin": response})

    async def post(
        self, dialect: Dialect, body: Body, headers: Mapping[str, str] | None = None, listener: Listener | None = None
    ) -> tuple[Reply, Body]:
        """Make one attempt. `listener` gets a stream's bytes as they come. Raises ProviderError."""
        seconds, data = self._config.timeout_seconds, bytearray()
        timeout = aiohttp.ClientTimeout(None if body.get("stream") else seconds, connect=seconds / 2, sock_read=seconds)
        payload, size = _payload(body)
        try:
            async with self._session.post(
                self._base_url + dialect.path,
                data=payload,
                headers={**(headers or {}), "content-length": str(size)},
                timeout=timeout,
                allow_redirects=False,
            ) as response:
                streams = response.status == 200 and response.content_type == "text/event-stream"
                async for chunk in response.content.iter_any():
                    data += chunk
                    if len(data) > (most := _MAX_STREAM_BYTES if streams else MAX_REPLY_BYTES):
                        raise broken_reply(f"the reply is longer than {most:,} bytes", self._key)
                    if streams and listener:
                        await listener(chunk)
        except (aiohttp.ClientError, TimeoutError) as error:
            never_sent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
            raise transport_error(error, self._key, never_sent=never_sent) from None
        if response.status != 200:
            raise status_error(response.status, response.headers, data.decode(errors="replace"), self._key)
        return reply_in(dialect, bytes(data), self._key, streamed=streams)

    async def close(self) -> None:
        if "_session" in vars(self):
            await self._session.close()


def _payload(body: Body) -> tuple[bytes | AsyncIterator[bytes], int]:
    """A body's JSON and its size. Its images are encoded one at a time."""
    urls: list[DataUrl] = []

    def mark(url: DataUrl) -> str:
        urls.append(url)
        return _MARK

    async def pieces() -> AsyncIterator[bytes]:
        for text, url in zip_longest(data.split(_MARK.encode()), urls):
            yield text + url.encoded() if url else text

    data = to_json(body, fallback=mark)
    return pieces() if urls else data, len(data) + sum(len(url) - len(_MARK) for url in urls)


def reply_in(dialect: Dialect, data: bytes, key: str | None, *, streamed: bool = False) -> tuple[Reply, Body]:
    """Read a reply, and the response that it stands in. Raises ProviderError."""
    try:
        response = dialect.assemble(read_events(data)) if streamed else parse_json(data)
        return dialect.read_reply(response), response
    except FailedReply as failure:
        raise failed_reply(failure, key) from None
    except MISSHAPEN:
        what = "the stream broke off, or is unreadable" if streamed else f"not {dialect.reply_name}"
        raise broken_reply(f"{what}: {data.decode(errors='replace')}", key) from None
