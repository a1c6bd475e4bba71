"""Posting a request to a model's server, and turning each way in which that can fail into a ProviderError.

It uses aiohttp, which needs a fraction of httpx's CPU time when there are many calls at once.
"""

import asyncio
import contextlib
import math
import re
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
from yarl import URL

from trinity.config.model import ModelConfig
from trinity.core.data import parse_json
from trinity.core.errors import TrinityError
from trinity.core.model import HttpReply, Listener, ProviderError, Reply, Request, RouteCall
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
#: Headers that belong to one connection or one encoding of the body, or that hold credentials or the caller's address.
_NOT_PASSED = re.compile(
    r"connection|keep-alive|te|trailer|transfer-encoding|upgrade|expect|host|date|server|via|alt-svc|origin|forwarded"
    r"|content-(length|encoding|md5)|accept-encoding|strict-transport-security|authorization|(x-|x-goog-)?api-key"
    r"|(set-)?cookie|x-real-ip|x-(original|rewrite)-url|(proxy|access-control|x-forwarded|x-http-method|x-amz-security).*"
)
_EVENT_ENDS = (b"\n\n", b"\r\n\r\n")
#: Finds the event after which an agent stops reading: a stream's end, or its error.
_LAST_EVENT = re.compile(
    rb'^data: ?(\[DONE\]|\{\s*"error"\s*:\s*[{"])|^event: ?error'
    rb'|"type":\s*"(message_stop|response\.(completed|incomplete|failed))"',
    re.MULTILINE,
)
_USAGE_EVENT = re.compile(rb'^data:(?=.*"choices":\s*\[\])(?=.*"usage":\s*\{).*\n\r?\n', re.MULTILINE)
#: How long to wait for a server to close a stream after its last event.
_LINGER_SECONDS = 2
_SECRET_CHARS = 16


class Transport:
    """The connections to one model's server."""

    def __init__(self, config: ModelConfig, base_url: str, key: str | None, *, bearer: bool) -> None:
        self._config, self._base_url, self._key, self._bearer = config, base_url, key, bearer
        self._root = str(URL(base_url)).rstrip("/")
        #: Whether the server takes the option that makes a stream count its tokens.
        self._counts_on_request = True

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
        headers = {**(headers or {}), **wire.headers}
        route = RouteCall(method="POST", path=dialect.path, query=wire.query, headers=headers, listener=wire.listener)
        if wire.is_metered and self._counts_on_request and (metered := dialect.metered(body)) != body:
            try:
                return await self._relay(dialect, metered, route, hide_usage=True)
            except ProviderError as error:
                if error.kind != "rejected" or not re.search("stream_options|include_usage", error.body):
                    raise
                self._counts_on_request = False  # The agent did not send what was refused, so it must not lose by it.
        return await self._relay(dialect, body, route)

    async def post(self, dialect: Dialect, body: Body, headers: Mapping[str, str] | None = None) -> tuple[Reply, Body]:
        """Make one attempt. Raises ProviderError."""
        route = RouteCall(method="POST", path=dialect.path, headers={**(headers or {})})
        return self._read(dialect, await self._exchange(route, *_payload(body), streams=bool(body.get("stream"))))

    async def forward(self, route: RouteCall) -> HttpReply:
        """Send a call as it came, and return the response, whatever its status. Raises ProviderError."""
        return await self._exchange(route, route.body, len(route.body), streams=True)

    async def _relay(self, dialect: Dialect, body: Body, route: RouteCall, *, hide_usage: bool = False) -> Reply:
        streams = bool(body.get("stream"))
        response = await self._exchange(route, *_payload(body), streams=streams, hide_usage=hide_usage)
        try:
            reply, origin = self._read(dialect, response)
        except ProviderError as error:
            error.response = response
            raise
        headers = {name: value for name, value in response.headers.items() if name != "content-type"}
        return reply.model_copy(update={"origin": origin, "headers": headers})

    def _read(self, dialect: Dialect, response: HttpReply) -> tuple[Reply, Body]:
        if response.status != 200:
            raise status_error(response.status, response.headers, response.body.decode(errors="replace"), self._key)
        streamed = response.headers.get("content-type", "").lower().startswith("text/event-stream")
        return reply_in(dialect, response.body, self._key, streamed=streamed)

    async def _exchange(
        self,
        route: RouteCall,
        payload: bytes | AsyncIterator[bytes],
        size: int,
        *,
        streams: bool,
        hide_usage: bool = False,
    ) -> HttpReply:
        seconds, data = self._config.timeout_seconds, bytearray()
        timeout = aiohttp.ClientTimeout(None if streams else seconds, connect=seconds / 2, sock_read=seconds)
        try:
            with route.listener.attempt() if route.listener else contextlib.nullcontext():
                async with self._session.request(
                    route.method,
                    URL(self._root + route.target, encoded=True),
                    data=payload or None,
                    headers=route.headers | ({"content-length": str(size)} if size else {}),
                    timeout=timeout,
                    allow_redirects=False,
                ) as response:
                    headers = passed_headers(response.headers, self._key)
                    chunks = _chunks(response, data, _MAX_STREAM_BYTES if streams else _MAX_REPLY_BYTES)
                    if route.listener and response.status == 200 and response.content_type == "text/event-stream":
                        await self._pass_on(chunks, route.listener, headers, hide_usage=hide_usage)
                    else:
                        async for _ in chunks:
                            pass
        except (aiohttp.ClientError, TimeoutError) as error:
            never_sent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
            raise transport_error(error, self._key, never_sent=never_sent) from None
        body = self._without_key(bytes(data))
        if response.status >= 400:
            body = _scrubbed(body.decode(errors="surrogateescape"), self._key).encode(errors="surrogateescape")
        return HttpReply(status=response.status, headers=headers, body=body, is_relayed=True)

    async def _pass_on(
        self, chunks: AsyncIterator[bytes], listener: Listener, headers: Mapping[str, str], *, hide_usage: bool
    ) -> None:
        """Give a listener each event as soon as it is whole."""

        def send(events: bytearray, *, are_last: bool = False) -> None:
            shown = self._without_key(bytes(events))
            listener.send(_USAGE_EVENT.sub(b"", shown) if hide_usage else shown, headers, are_last=are_last)

        unsent, last = bytearray(), None
        async for chunk in chunks:
            unsent += chunk
            whole = _end_of_events(unsent, len(unsent))
            if last := _LAST_EVENT.search(unsent, 0, whole):
                whole = _end_of_events(unsent, last.start())
            send(unsent[:whole])
            del unsent[:whole]
            if last:
                break
        with contextlib.suppress(TimeoutError, aiohttp.ClientError):
            async with asyncio.timeout(_LINGER_SECONDS):
                async for chunk in chunks:
                    unsent += chunk
        send(unsent, are_last=True)

    def _without_key(self, data: bytes) -> bytes:
        """A short key is a placeholder, such as "EMPTY", which may well be a word of the reply."""
        return data.replace(self._key.encode(), b"[key]") if self._key and len(self._key) >= _SECRET_CHARS else data

    async def close(self) -> None:
        if "_session" in vars(self):
            await self._session.close()


def passed_headers(headers: Mapping[str, str], key: str | None) -> dict[str, str]:
    """Return the headers of a request or a response that a proxy passes on. None of them holds `key`."""
    of_connection = {name.strip() for name in headers.get("connection", "").lower().split(",")}
    passed: dict[str, str] = {}
    for spelt, value in headers.items():
        name, holds_key = spelt.lower(), key and (key in value if len(key) >= _SECRET_CHARS else key in value.split())
        if not (holds_key or name in of_connection or _NOT_PASSED.fullmatch(name)) and value.isprintable():
            passed[name] = f"{passed[name]}, {value}" if name in passed else value
    return passed


async def _chunks(response: aiohttp.ClientResponse, data: bytearray, most: int) -> AsyncIterator[bytes]:
    """Yield a body as it comes, and gather it in `data`."""
    async for chunk in response.content.iter_any():
        data += chunk
        if len(data) > most:
            raise broken_reply(f"the reply is longer than {most:,} bytes", None)
        yield chunk


def _end_of_events(stream: bytearray, before: int) -> int:
    """Return where the last whole event before this place ends."""
    return max((at + len(end) for end in _EVENT_ENDS if (at := stream.rfind(end, 0, before)) >= 0), default=0)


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
        is_done = data[-32:].rstrip().endswith(b"[DONE]")
        response = dialect.assemble(read_events(data), is_done=is_done) if streamed else parse_json(data)
        return dialect.read_reply(response), response
    except FailedReply as failure:
        raise failed_reply(failure, key) from None
    except MISSHAPEN:
        what = "the stream broke off, or is unreadable" if streamed else f"not {dialect.reply_name}"
        raise broken_reply(f"{what}: {data.decode(errors='replace')}", key) from None


def redact(text: str, key: str | None) -> str:
    """Make a server's message safe to log, since some servers echo the key that they refuse."""
    return clip(one_line(_scrubbed(text, key)), 400)


def _scrubbed(text: str, key: str | None) -> str:
    return without_secrets(text.replace(key, "[key]") if key else text)


def status_error(status: int, headers: Mapping[str, str], body: str, key: str | None) -> ProviderError:
    error = _error_for_status(status, headers, body, key)
    error.status, error.body = status, _scrubbed(body, key)
    error.response = HttpReply(status=status, headers=passed_headers(headers, key), body=error.body.encode())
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
