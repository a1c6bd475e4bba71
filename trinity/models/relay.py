"""Relaying an agent's calls to its model's other routes, such as embeddings, and bounding what they cost."""

import contextlib
import math
import re

from trinity.config.model import ModelConfig
from trinity.config.prices import is_paid, price_of, rates_of
from trinity.config.variables import api_key, url_of, uses_bearer
from trinity.core.data import parse_json, sha256
from trinity.core.messages import Message
from trinity.core.model import Reply, Request, RouteCall, Usage
from trinity.models.bounds import Bound
from trinity.models.transport import Transport, read_events, status_error
from trinity.models.wire.chat import openai_usage
from trinity.models.wire.content import Body
from trinity.models.wire.dialect import MISSHAPEN

COUNTING_PATHS = ("/messages/count_tokens", "/responses/input_tokens")
_BILLED_BY_TOKENS = ("/embeddings", "/completions")
#: These change nothing at the service, so two harnesses may share a reply.
_STATELESS = (*COUNTING_PATHS, *_BILLED_BY_TOKENS, "/moderations", "/models")
_FREE = re.compile(r"/(moderations|(de)?tokenize|files|conversations(/.*)?|.*/cancel)")
#: The special tokens that a server may add to each input, and the default limit of a text completion.
_ADDED_TOKENS, _COMPLETION_TOKENS = 16, 16
#: Statuses that are about the service or the key, and not an answer to this request.
_NO_ANSWER = (401, 408, 429)


def request_for(route: RouteCall) -> Request:
    """Wrap a route as a request, so that pools, the journal and the cap treat it like any other.

    Its one message is what the ledger records, and what tells it from other requests.
    """
    body = route.body
    if boundary := re.search(r'boundary="?([^";]+)', route.headers.get("content-type", "")):
        body = body.replace(boundary[1].encode(), b"boundary")  # It is random, and a resume has to match.
    try:
        text = body.decode()
    except UnicodeDecodeError:
        text = f"({len(body):,} bytes, with the SHA-256 hash {sha256(body)})"
    message = Message.user(f"{route.method} {route.target}\n{text}")
    return Request(system="", messages=(message,), max_tokens=0, fixed_limit=True, route=route)


def is_stateless(route: RouteCall) -> bool:
    return route.path in _STATELESS


def fields_of(body: bytes) -> Body:
    """The fields of a body, or none if it is not a JSON object."""
    with contextlib.suppress(ValueError):
        if isinstance(fields := parse_json(body), dict):
            return fields
    return {}


class RouteRelay:
    """A `Model` for requests that have a `route`. A reply's `origin` is the service's `HttpReply`, as JSON."""

    def __init__(self, config: ModelConfig) -> None:
        url, self._key, bearer = str(url_of(config)), api_key(config), config.auth != "x-api-key"
        if config.api == "anthropic":
            url, bearer = f"{url.removesuffix('/v1')}/v1", uses_bearer(config)
        self._transport = Transport(config, url, self._key, bearer=bearer)

    async def complete(self, request: Request) -> Reply:
        assert request.route is not None
        response = await self._transport.forward(route := request.route)
        if response.status in _NO_ANSWER or (response.status >= 500 and response.status != 501):
            error = status_error(response.status, response.headers, response.body.decode(errors="replace"), self._key)
            error.response = response
            raise error
        failed = response.status >= 400
        usage = Usage(input_tokens=0, output_tokens=0) if failed or _is_free(route) else _usage_in(response.body, route)
        # A halted run asks again for the replies that did not end well.
        return Reply(origin=response.as_json(), usage=usage, stop="refusal" if failed else "end")

    async def close(self) -> None:
        await self._transport.close()


def priced_as(route: RouteCall, config: ModelConfig) -> ModelConfig:
    """The model that a route names, at its list price. One that is not listed gets the price of `config`."""
    name = fields_of(route.body).get("model")
    if _is_free(route) or not name or not isinstance(name, str) or name == config.model:
        return config
    named = config.model_copy(update={"model": name, "usd_per_mtok": None})
    return named if price_of(named) else named.model_copy(update={"usd_per_mtok": price_of(config)})


def bound_of_route(route: RouteCall, config: ModelConfig) -> Bound:
    if _is_free(route) or not is_paid(config):
        return Bound(0)
    fields = fields_of(route.body)
    inputs = fields.get("input", fields.get("prompt"))
    count = len(inputs) if isinstance(inputs, list) else 1
    read, written = len(route.body) + _ADDED_TOKENS * count, 0
    if route.path not in _BILLED_BY_TOKENS or (rates := rates_of(config, read)) is None:
        return Bound(math.inf, f"the agent calls {route.path}, whose price is unknown. Leave that call out")
    if route.path == "/completions":
        sizes = fields.get("max_tokens", _COMPLETION_TOKENS), fields.get("best_of") or fields.get("n") or 1
        if not all(type(size) is int and 0 <= size < 10**9 for size in sizes):
            return Bound(math.inf, "a text completion has no limit on tokens. Set its max_tokens")
        written = count * math.prod(sizes)
    return Bound((read * rates.input + written * rates.output) / 1e6)


def _is_free(route: RouteCall) -> bool:
    return (
        route.method in ("GET", "HEAD", "DELETE") or route.path in COUNTING_PATHS or bool(_FREE.fullmatch(route.path))
    )


def _usage_in(body: bytes, route: RouteCall) -> Usage | None:
    """Other routes may count tokens too, but images and audio are not billed at the rates of text."""
    with contextlib.suppress(*MISSHAPEN):
        if route.path in _BILLED_BY_TOKENS:
            usage = (fields_of(body) or read_events(body)[-1])["usage"]
            return openai_usage({"usage": {"prompt_tokens": usage.get("total_tokens"), "completion_tokens": 0} | usage})
    return None
