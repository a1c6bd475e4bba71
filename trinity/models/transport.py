"""Posting a request to a model's server, and turning each way in which that can fail into a ProviderError.

It uses aiohttp, which needs a fraction of httpx's CPU time when there are many calls at once.
"""

import math
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from email.utils import parsedate_to_datetime
from functools import cached_property
from itertools import zip_longest
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx2
from pydantic_core import to_json

from trinity.config.model import ModelConfig
from trinity.core.data import parse_json
from trinity.core.errors import TrinityError
from trinity.core.model import Listener, ProviderError, Reply, Request
from trinity.core.secrets import without_secrets
from trinity.core.text import clip, one_line
from trinity.models.wire import DIALECTS
from trinity.models.wire.content import Body, DataUrl
from trinity.models.wire.dialect import MISSHAPEN, Dialect, FailedReply

#: A stream spends some 200 bytes on each token.
_MAX_REPLY_BYTES, _MAX_STREAM_BYTES = 16_000_000, 64_000_000
#: Shorter than most servers keep an idle connection, since a call on one that was closed has an unknown outcome.
_IDLE_SECONDS = 4
#: Holds an image's place in a body's JSON. No text can guess it.
_IMAGE_PLACEHOLDER = secrets.token_hex(16)


class Transport:
    """The connections to one model's server."""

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
                    if len(data) > (most := _MAX_STREAM_BYTES if streams else _MAX_REPLY_BYTES):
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
    """Return a body's JSON and its size. Images are encoded one at a time as they are sent, to save memory."""
    urls: list[DataUrl] = []

    def mark(url: DataUrl) -> str:
        urls.append(url)
        return _IMAGE_PLACEHOLDER

    async def pieces() -> AsyncIterator[bytes]:
        for text, url in zip_longest(data.split(_IMAGE_PLACEHOLDER.encode()), urls):
            yield text + url.encoded() if url else text

    data = to_json(body, fallback=mark)
    return pieces() if urls else data, len(data) + sum(len(url) - len(_IMAGE_PLACEHOLDER) for url in urls)


def reply_in(dialect: Dialect, data: bytes, key: str | None, *, streamed: bool = False) -> tuple[Reply, Body]:
    """Return the reply in the bytes that a server sent, and the whole response as JSON. Raises ProviderError."""
    try:
        response = dialect.assemble(read_events(data)) if streamed else parse_json(data)
        return dialect.read_reply(response), response
    except FailedReply as failure:
        raise failed_reply(failure, key) from None
    except MISSHAPEN:
        what = "the stream broke off, or is unreadable" if streamed else f"not {dialect.reply_name}"
        raise broken_reply(f"{what}: {data.decode(errors='replace')}", key) from None


def redact(text: str, key: str | None) -> str:
    """Make a server's message safe to log, since some servers echo the key that they refuse."""
    return clip(one_line(without_secrets(text.replace(key, "[key]") if key else text)), 400)


def status_error(status: int, headers: Mapping[str, str], body: str, key: str | None) -> ProviderError:
    error = _error_for_status(status, headers, body, key)
    error.status, error.body = status, without_secrets(body.replace(key, "[key]") if key else body)
    return error


def _error_for_status(status: int, headers: Mapping[str, str], body: str, key: str | None) -> ProviderError:
    message = f"HTTP {status}: {redact(body, key)}"
    if status == 429 and "insufficient_quota" in body:
        return ProviderError("fatal", f"{message} (the account's quota is used up, and waiting will not fix that)")
    if status in (429, 529):
        return ProviderError("throttled", message, retry_after=retry_after(headers))
    if status in (408, 409) or status >= 500:
        # A gateway that gave up waiting does not know what the model behind it did.
        return ProviderError("transient", message, retry_after=retry_after(headers), maybe_billed=status == 504)
    if status in (401, 403) and key is None:
        message += (
            " (no API key was sent: a server at an address of your own gets only the key that the model's api_key_env "
            "names, or TRINITY_API_KEY if its address is TRINITY_BASE_URL)"
        )
    if status == 404:
        message += " (check the model's name, and the path of base_url: for chat completions it mostly ends in /v1)"
    return ProviderError("rejected" if status in (400, 413, 422) else "fatal", message)


def transport_error(error: BaseException, key: str | None, *, never_sent: bool) -> ProviderError:
    said = str(error) or ("no answer within timeout_seconds" if isinstance(error, TimeoutError) else "no detail")
    return ProviderError("transient", redact(f"{type(error).__name__}: {said}", key), maybe_billed=not never_sent)


def broken_reply(problem: str, key: str | None) -> ProviderError:
    """Return the error for a reply that was cut off or cannot be read."""
    return ProviderError("transient", redact(problem, key), maybe_billed=True)


def failed_reply(failure: FailedReply, key: str | None) -> ProviderError:
    """Return the error for a failure inside a 200. It counts as the status that it names, and its tokens are billed."""
    if failure.status:
        error = status_error(failure.status, {}, str(failure), key)
    else:
        error = broken_reply(f"the service gave up on its reply: {failure}", key)
    error.usage, error.maybe_billed = failure.usage, error.maybe_billed or failure.usage is not None
    return error


def require_reachable(url: str, setting: str = "base_url") -> None:
    """Raise unless the URL gives any response. The request carries no key and asks for no work."""
    try:
        httpx2.head(url, timeout=10)
    except httpx2.HTTPError as error:
        raise TrinityError(f"{url} does not answer ({error}). Start the server, or fix {setting}.") from None


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the seconds to wait. The header holds either a number of seconds or a date."""
    value = headers.get("retry-after", "")
    try:
        seconds = float(value)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(value).timestamp() - time.time()
        except ValueError:
            return None
    return max(seconds, 0) if math.isfinite(seconds) else None


def read_events(stream: bytes) -> list[Body]:
    """Return the JSON objects in a whole stream of server-sent events. Raises ValueError."""
    # Some servers leave out the blank line that ends the last event.
    headers, content = {"content-type": "text/event-stream"}, stream + b"\n\n"
    response = httpx2.Response(200, headers=headers, content=content, request=httpx2.Request("POST", "/"))
    events = httpx2.EventSource(response, max_event_size=None)
    return [parse_json(event.data) for event in events if event.data.strip() not in ("", "[DONE]")]
