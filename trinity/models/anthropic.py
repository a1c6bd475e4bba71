"""Claude, at Anthropic, on Bedrock and on Vertex, and any server that speaks the Messages API."""

import asyncio
import math
import os
import re
from collections.abc import AsyncIterable, Iterator
from functools import cache
from typing import Any, cast

import anthropic
import httpx2
from cachetools import LRUCache
from pydantic_core import to_json

from trinity.config.model import CLOUDS, SERVICES, ModelConfig
from trinity.config.variables import api_key, at_own_host, same_origin, url_of, uses_bearer
from trinity.core.data import compact, digest, parse_json
from trinity.core.errors import BadInput, require_extra
from trinity.core.messages import Message, Part, ProviderBlock
from trinity.core.model import ProviderError, Reply, Request, Translation
from trinity.models.providers import ProviderContext
from trinity.models.translation import SCHEMA_IN_PROMPT, RefusedSettings, with_schema_in_prompt
from trinity.models.transport import Transport, broken_reply, failed_reply, redact, status_error, transport_error
from trinity.models.wire.content import Body
from trinity.models.wire.dialect import MISSHAPEN, THINKING_TYPES, FailedReply, blocks_of_type
from trinity.models.wire.ids import MODULE_CALL
from trinity.models.wire.messages import MESSAGES, supported_schema

_API_VERSION = "2023-06-01"
_CACHE_POINT = {"type": "ephemeral"}
_ABOUT_THINKING = re.compile(r"signature|thinking\W+block", re.I)
_ABOUT_SCHEMA = re.compile(r"output_config\.format|output.format|schema|grammar", re.I)
_LACKS_THINKING = re.compile(r"expected \W*thinking|start with a thinking block", re.I)
_BELOW_LOW = ("none", "minimal")
#: For an agent that sets no limit on tokens: what a model of unknown maximum is asked for first, and the least.
_UNKNOWN_MAXIMUM, _LEAST_MAXIMUM = 128_000, 1024


class AnthropicModel:
    """Trinity's own requests go through the official SDK.

    An agent's requests are relayed without it, since the SDK would drop or refuse fields that it does not know.
    """

    def __init__(self, config: ModelConfig, context: ProviderContext) -> None:
        if config.provider in CLOUDS:
            require_extra(f"The {config.provider} provider", config.provider)
        url, self._config, self._key = url_of(config) or "", config, api_key(config)
        self._transport = Transport(config, f"{url.removesuffix('/v1')}/v1", self._key, bearer=uses_bearer(config))
        try:
            self._client = _sdk_client(config, self._key)
        except ValueError as error:  # Such as Bedrock without a region.
            raise BadInput(f"The model {config.model} cannot be used: {error}") from None
        #: The hashes of the schemas and the thinking blocks that the service has refused.
        self._refused: LRUCache[str, bool] = LRUCache(100_000)
        self._settings = RefusedSettings()

    async def complete(self, request: Request) -> Reply:
        return await (self._relay(request) if request.wire else self._settings.complete(self._send_own, request))

    async def close(self) -> None:
        await self._client.close()
        await self._transport.close()

    async def _relay(self, request: Request) -> Reply:
        """With a budget for thinking, a turn must begin with thinking. One that a module wrote or trimmed has none."""
        wire, headers = request.wire, {"anthropic-version": self._config.api_version or _API_VERSION}
        assert wire is not None
        try:
            return await self._transport.relay(request, "max_tokens", headers)
        except ProviderError as error:
            has_budget = b'"budget_tokens"' in to_json(wire.envelope.get("thinking"))
            if not (has_budget and _LACKS_THINKING.search(error.body) and any(map(_lost_thinking, request.messages))):
                raise
        envelope = {key: value for key, value in wire.envelope.items() if key != "thinking"}
        messages = tuple(
            each.unsigned() if blocks_of_type(each, *THINKING_TYPES) else each for each in request.messages
        )
        changes = {"wire": wire.model_copy(update={"envelope": envelope}), "messages": messages}
        reply = await self._transport.relay(request.model_copy(update=changes), "max_tokens", headers)
        return reply.noting("left out the field thinking, as a module changed this turn")

    async def _send_own(self, request: Request) -> Reply:
        """A refused request costs nothing, so it is sent again at once, without what was refused."""
        translation = request.translation or Translation()
        most = _max_output_tokens(self._config.model) or (_UNKNOWN_MAXIMUM if translation.is_unlimited else math.inf)
        limit = int(min((translation.added_limit or most) if translation.is_unlimited else request.max_tokens, most))
        while True:
            body = self._body(request) | {"max_tokens": limit}
            try:
                reply = await self._send(body, searching=request.searches > 0)
                return reply.noting(*_adapted(request, body))
            except ProviderError as error:
                if error.kind != "rejected":
                    raise
                if refused := _what_was_refused(error.body, body, request):
                    self._refused.update(dict.fromkeys(refused, True))
                elif translation.is_unlimited and "max_tokens" in error.body and limit // 2 >= _LEAST_MAXIMUM:
                    limit //= 2
                else:
                    raise

    def _body(self, request: Request) -> Body:
        config, schema = self._config, request.reply_schema
        if schema is not None and (digest(schema) in self._refused or supported_schema(schema) is None):
            request = with_schema_in_prompt(request)
        body = MESSAGES.compose(request, config.model, config.effort)
        if body.get("output_config", {}).get("effort") in _BELOW_LOW:
            body["output_config"]["effort"] = "low"
        if config.thinking is not None:
            body["thinking"] = {"type": "adaptive" if config.thinking else "disabled"}
        # There are two cache points. The system prompt serves every episode, and the last turn the next step.
        if request.system:
            body["system"] = [{"type": "text", "text": request.system, "cache_control": _CACHE_POINT}]
        if request.searches:
            search = {"type": "web_search_20250305", "name": "web_search", "max_uses": request.searches}
            body.setdefault("tools", [search])
        else:
            body["messages"][-1]["content"][-1]["cache_control"] = _CACHE_POINT
        for name, (content, block) in _thinking_blocks(body).items():
            if name in self._refused:
                content.remove(block)
        # The SDK has no arguments for these two, which older models and other servers still take.
        body["extra_body"] = {key: body.pop(key) for key in ("temperature", "top_p") if key in body}
        return body

    async def _send(self, body: Body, *, searching: bool) -> Reply:
        try:
            async with self._client.messages.stream(**body) as stream:
                await self._read_to_end(stream)
                message = (await stream.get_final_message()).model_dump(mode="json", exclude_none=True, warnings=False)
            return _reply_in(parse_json(compact(message)), searching=searching)  # The SDK validates nothing.
        except anthropic.APIStatusError as error:
            if error.status_code == 200:
                raise broken_reply(f"error in mid-stream: {error.message}", self._key) from None
            raise status_error(error.status_code, error.response.headers, error.message, self._key) from None
        except (anthropic.APIConnectionError, httpx2.HTTPError, TimeoutError) as error:
            cause = error.__cause__ if isinstance(error, anthropic.APIConnectionError) and error.__cause__ else error
            never_sent = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.PoolTimeout)
            raise transport_error(cause, self._key, never_sent=never_sent) from None
        except _credential_errors(self._config) as error:
            raise ProviderError("fatal", redact(f"no usable credentials: {error}", self._key)) from None
        except FailedReply as failure:
            raise failed_reply(failure, self._key) from None
        except (anthropic.AnthropicError, RuntimeError, AssertionError, *MISSHAPEN) as error:
            raise broken_reply(f"unreadable stream: {error!r}", self._key) from None

    async def _read_to_end(self, stream: AsyncIterable[Any]) -> None:
        """The SDK raises nothing for a stream that is closed early, or that sends only pings. This does."""
        finished, seconds = False, self._config.timeout_seconds
        async with asyncio.timeout(seconds) as deadline:
            async for event in stream:
                finished |= event.type == "message_stop"
                deadline.reschedule(asyncio.get_running_loop().time() + seconds)
        if not finished:
            raise broken_reply("the stream ended before message_stop", self._key)


@cache
def _max_output_tokens(model: str) -> int | None:
    """Look up a Claude model's highest `max_tokens` in pydantic-ai's profiles, which take a second to import."""
    if (start := model.find("claude-")) < 0:
        return None
    from pydantic_ai.profiles.anthropic import AnthropicModelProfile, anthropic_model_profile

    # On Bedrock a region and a maker stand before the name.
    return cast(AnthropicModelProfile, anthropic_model_profile(model[start:])).get("anthropic_max_output_tokens")


def _adapted(request: Request, body: Body) -> Iterator[str]:
    """Say how a body differs from the agent's request that it was translated from."""
    if (translation := request.translation) is None:
        return
    if translation.is_unlimited and not translation.added_limit:
        yield f"set max_tokens to {body['max_tokens']:,}, the most that the model takes, as it needs a limit"
    elif not translation.is_unlimited and body["max_tokens"] < request.max_tokens:
        yield f"lowered max_tokens to {body['max_tokens']:,}, the most that the model takes"
    if request.reply_schema is not None and MESSAGES.read_schema(body) is None:
        yield SCHEMA_IN_PROMPT
    if request.sampling and request.sampling.effort in _BELOW_LOW:
        yield "raised the effort to low, the least that the model takes"


def _lost_thinking(message: Message) -> bool:
    """Whether a module made the message's tool call, or a harness took its thinking away."""
    if message.role != "assistant" or blocks_of_type(message, *THINKING_TYPES):
        return False
    return any(call.id.startswith(MODULE_CALL) for call in message.tool_calls) or b'thinking"' in to_json(
        message.origin
    )


def _what_was_refused(refusal: str, body: Body, request: Request) -> list[str]:
    """Return the hashes of the thinking blocks or the schema that a refusal is about, if the body has any."""
    if _ABOUT_THINKING.search(refusal) and (blocks := _thinking_blocks(body)):
        return [*blocks]
    if _ABOUT_SCHEMA.search(refusal) and MESSAGES.read_schema(body) is not None:
        return [digest(request.reply_schema)]
    return []


def _thinking_blocks(body: Body) -> dict[str, tuple[list[Body], Body]]:
    """Return each thinking block with the list that holds it, by its hash.

    A block's signature holds only for one system prompt and one set of tools, so the hash covers those too.
    """
    contents = [message["content"] for message in body["messages"]]
    found = [(content, block) for content in contents for block in content if block["type"] in THINKING_TYPES]
    signed_for = found and digest([body.get("system"), body.get("tools")])
    return {digest([signed_for, block]): (content, block) for content, block in found}


def _reply_in(response: Body, *, searching: bool) -> Reply:
    """Read a response so that it can be sent back from its parts alone: in order, and whole if it has searches."""

    def parts() -> Iterator[Part]:
        for block in response["content"]:
            if searching or block["type"] in THINKING_TYPES:
                yield ProviderBlock(block=block)
            read = MESSAGES.walk({"role": "assistant", "content": [block]})
            yield from (part for part, _ in read if not isinstance(part, ProviderBlock))

    if (paused := response.get("stop_reason") == "pause_turn") and not searching:
        raise ProviderError("transient", "the server paused a turn that uses no server tool", maybe_billed=True)
    reply = MESSAGES.read_reply(response)
    return Reply(parts=tuple(parts()), stop="pause" if paused else reply.stop, usage=reply.usage)


def _sdk_client(
    config: ModelConfig, key: str | None
) -> anthropic.AsyncAnthropic | anthropic.AsyncAnthropicBedrock | anthropic.AsyncAnthropicVertex:
    url, bearer = url_of(config), uses_bearer(config) or config.provider in CLOUDS
    if key is None and not (config.provider in CLOUDS and at_own_host(config)):
        key = "none"  # Without a key, the SDK would look for the user's credentials and send those.
    headers = _without_custom_headers(config)
    if key and headers:
        headers |= {"authorization": f"Bearer {key}"} if bearer else {"x-api-key": key}
    common: dict[str, Any] = {
        "base_url": url.removesuffix("/v1") if url and config.provider not in CLOUDS else url,
        "timeout": config.timeout_seconds,
        "max_retries": 0,  # Every attempt has to pass the cap and reach the ledger.
        "http_client": anthropic.DefaultAsyncHttpxClient(follow_redirects=False),  # A redirect takes x-api-key along.
        "default_headers": headers | ({"anthropic-version": config.api_version} if config.api_version else {}),
    }
    if config.provider == "bedrock":
        return anthropic.AsyncAnthropicBedrock(api_key=key, **common)
    if config.provider == "vertex":
        region = os.environ.get("CLOUD_ML_REGION") or "global"
        return anthropic.AsyncAnthropicVertex(region=region, access_token=key, **common)
    return anthropic.AsyncAnthropic(api_key=None if bearer else key, auth_token=key if bearer else None, **common)


def _without_custom_headers(config: ModelConfig) -> dict[str, str | anthropic.Omit]:
    """The SDK adds ANTHROPIC_CUSTOM_HEADERS, which often hold a key. Omit them for a host that only the table names."""
    from_variable = os.environ.get(SERVICES[config.provider].url_variable or "")
    if at_own_host(config) or same_origin(url_of(config), from_variable):
        return {}
    lines = os.environ.get("ANTHROPIC_CUSTOM_HEADERS", "").split("\n")
    return {line.partition(":")[0].strip().lower(): anthropic.omit for line in lines if ":" in line}


def _credential_errors(config: ModelConfig) -> tuple[type[Exception], ...]:
    """Return what a cloud's own library raises when it cannot sign a request."""
    if config.provider == "bedrock":
        from botocore.exceptions import BotoCoreError

        return (BotoCoreError,)
    if config.provider == "vertex":
        from google.auth.exceptions import GoogleAuthError

        return (GoogleAuthError,)
    return ()
