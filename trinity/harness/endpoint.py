"""The HTTP server that the user's own agent calls in place of its model, both in runs and in production.

It checks the key and the limits, reads each protocol's requests, and writes replies and errors in that protocol's form.
"""

import asyncio
import contextlib
import hmac
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

from aiohttp import web
from pydantic_core import to_json

from trinity.core.data import JsonObject, compact, parse_json
from trinity.core.driver import ModelAccess
from trinity.core.errors import BadInput, TrinityError
from trinity.core.model import Listener, ProviderError, Reply, Request
from trinity.core.secrets import without_secrets
from trinity.core.text import clip, explain, is_loopback
from trinity.models.wire import DIALECTS
from trinity.models.wire.chat import CHAT
from trinity.models.wire.content import Body
from trinity.models.wire.dialect import MISSHAPEN, Dialect, write_events
from trinity.models.wire.messages import MESSAGES

MAX_REQUEST_BYTES, MAX_ITEMS, _READ_SECONDS, _DRAIN_SECONDS = 32 << 20, 10_000, 60, 30
_PASSED_HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta")
_HEADER_CHARS = 4000
log = logging.getLogger("trinity")

#: Returns the reply, and any remarks to send beside it. If it is given a listener, it may stream the reply to that.
Answerer = Callable[[Request, Listener | None], Awaitable[tuple[Reply, JsonObject]]]


class Refusal(Exception):
    """Ends a request with an error that the agent should not retry."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def new_key() -> str:
    return f"trinity-{secrets.token_urlsafe(24)}"


@contextlib.asynccontextmanager
async def serving(
    answer: Answerer, model: str, key: str | None, host: str = "127.0.0.1", port: int = 0
) -> AsyncIterator[ModelAccess]:
    """Serve until the block ends, and then let requests in progress finish. Raises BadInput."""
    if not key and not is_loopback(host):
        raise BadInput(f"Whoever reaches this endpoint spends your money, so listening on {host!r} needs a key.")
    runner = web.ServerRunner(web.Server(_Routes(answer, model, key), access_log=None), shutdown_timeout=_DRAIN_SECONDS)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=1024).start()
        except (OSError, OverflowError) as error:
            raise BadInput(f"Cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}.") from None
        shown = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
        yield ModelAccess(f"http://{shown}:{runner.addresses[0][1]}/v1", key or "none", model)
    finally:
        await runner.cleanup()


@dataclass
class _Relay:
    """Passes a model's stream on to the agent."""

    http: web.BaseRequest
    response: web.StreamResponse | None = None

    async def __call__(self, chunk: bytes) -> None:
        try:
            if self.response is None:
                self.response = web.StreamResponse(headers={"content-type": "text/event-stream"})
                await self.response.prepare(self.http)
            await self.response.write(chunk)
        except ConnectionError:
            raise Refusal(499, "The agent hung up.") from None


@dataclass(frozen=True)
class _Routes:
    answer: Answerer
    model: str
    key: str | None = field(repr=False)

    async def __call__(self, http: web.BaseRequest) -> web.StreamResponse:
        # One SDK adds /v1 to its base URL, and the other expects it there.
        path = http.path.removeprefix("/v1").removeprefix("/v1").rstrip("/")
        routed = next((each for each in DIALECTS.values() if each.path == path), None)
        dialect, relay = routed or (MESSAGES if "anthropic-version" in http.headers else CHAT), _Relay(http)
        if path == "/health":
            return _json(200, {"status": "ok"})
        try:
            self._require_key(http)
            if path == "/models":
                listed = {"id": self.model, "object": "model", "type": "model", "created": 0, "owned_by": "trinity"}
                return _json(200, {"object": "list", "data": [listed], "has_more": False})
            if routed is None or http.method != "POST":
                routes = ", ".join(f"/v1{each.path}" for each in DIALECTS.values())
                raise Refusal(404 if routed is None else 405, f"This endpoint takes only POST {routes}.")
            return await self._complete(http, routed, relay)
        except Exception as error:
            status, message, headers = _describe_error(error)
            if relay.response is None:
                own = _upstream_error(error, dialect)
                return _json(status, own or dialect.error(status, message), headers)
            with contextlib.suppress(Refusal):
                await relay(b"\n\n" + write_events([dialect.error_event(status, message)]))
            return relay.response

    def _require_key(self, http: web.BaseRequest) -> None:
        if not self.key:
            if "origin" in http.headers:
                raise Refusal(403, "Without a key, this endpoint answers no web page.")
            return
        offered = [http.headers.get(name, "").removeprefix("Bearer ") for name in ("authorization", "x-api-key")]
        if not any(hmac.compare_digest(each.encode(errors="replace"), self.key.encode()) for each in offered):
            raise Refusal(401, "The API key is not this endpoint's. Use the key that came with its base URL.")

    async def _complete(self, http: web.BaseRequest, dialect: Dialect, relay: _Relay) -> web.StreamResponse:
        request = _read(dialect, await _body_of(http), http)
        assert request.wire is not None
        envelope = request.wire.envelope
        reply, remarks = await self.answer(request, relay if envelope.get("stream") else None)
        if relay.response is not None:
            return relay.response
        response = dialect.response_for(reply, self.model) | ({"trinity": remarks} if remarks else {})
        headers = {"x-trinity": _as_header(remarks)} if remarks else {}
        if envelope.get("stream"):
            stream = dialect.stream(response, envelope)
            return web.Response(body=stream, headers=headers, content_type="text/event-stream")
        return _json(200, response, headers)


async def _body_of(http: web.BaseRequest) -> bytes:
    too_large = Refusal(413, f"The request is larger than the limit of {MAX_REQUEST_BYTES >> 20} MB.")
    if (http.content_length or 0) > MAX_REQUEST_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(_READ_SECONDS):
            return await http.clone(client_max_size=MAX_REQUEST_BYTES).read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except (TimeoutError, ConnectionError, web.RequestPayloadError):
        raise Refusal(400, f"The request's body did not arrive whole within {_READ_SECONDS} s.") from None


def _read(dialect: Dialect, data: bytes, http: web.BaseRequest) -> Request:
    try:
        if not isinstance(body := parse_json(data), dict):
            raise ValueError("it is not a JSON object")
        if isinstance(items := body.get(dialect.items_key), list) and len(items) > MAX_ITEMS:
            raise Refusal(413, f"The request has more than the limit of {MAX_ITEMS:,} messages.")
        if body.get("background"):
            raise ValueError("a harness cannot be applied with background = true")
        return dialect.read(body, {name: http.headers[name] for name in _PASSED_HEADERS if name in http.headers})
    except MISSHAPEN as error:
        plain = isinstance(error, ValueError)
        why = explain(error).partition(": ")[2] if plain else "a message or a tool is not of this protocol's shape"
        why = f"a message or a tool lacks the field {error}" if isinstance(error, KeyError) else why
        raise Refusal(400, f"The request is not valid: {clip(why, 300)}.") from None


def _describe_error(error: Exception) -> tuple[int, str, dict[str, str]]:
    """Return the status, the message and the headers with which to report an error."""
    if isinstance(error, Refusal):
        return error.status, str(error), {"x-should-retry": "false"}
    if isinstance(error, ProviderError):
        wait = {} if error.retry_after is None else {"retry-after": f"{error.retry_after:.0f}"}
        status = error.status if error.status and error.status >= 400 else 400 if error.kind == "rejected" else 502
        return status, str(error), wait
    log.error("A request failed: %s", message := without_secrets(explain(error)))
    return 502 if isinstance(error, TrinityError) else 500, message, {}


def _upstream_error(error: Exception, dialect: Dialect) -> Body | None:
    """Return the body of the model's own error, if it has the form that this protocol uses."""
    with contextlib.suppress(ValueError):
        body = parse_json(error.body) if isinstance(error, ProviderError) else None
        if isinstance(body, dict) and "error" in body and (body.get("type") == "error") == (dialect is MESSAGES):
            return body
    return None


def _as_header(remarks: JsonObject) -> str:
    """Return the remarks as ASCII JSON. If they are too long for a header, list only their keys."""
    return text if len(text := compact(remarks)) <= _HEADER_CHARS else compact(dict.fromkeys(remarks, True))


def _json(status: int, body: Body, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(status=status, body=to_json(body), headers=headers, content_type="application/json")
