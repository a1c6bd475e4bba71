"""The Messages API, through the official SDK."""

import asyncio
import os
import re
from collections.abc import AsyncIterable
from typing import Any

import anthropic
import httpx2
from cachetools import LRUCache

from trinity.config.model import CLOUDS, SERVICES, ModelConfig
from trinity.config.variables import api_key, at_own_host, same_origin, url_of, uses_bearer
from trinity.core.data import compact, digest, legible, parse_json
from trinity.core.messages import Part, ProviderBlock, Text, ToolCall
from trinity.core.model import ProviderError, Reply, Request
from trinity.models.translation import stating_schema
from trinity.models.transport import Transport, broken_reply, failed_reply, redact, status_error, transport_error
from trinity.models.wire.dialect import THINKING_TYPES, FailedReply
from trinity.models.wire.messages import MESSAGES, anthropic_usage, stop_in, supported_schema

_API_VERSION = "2023-06-01"
_CACHE = {"type": "ephemeral"}
_MOST_TOKENS = re.compile(r"max_tokens: \d+ > (\d+)")
_ABOUT_THINKING = re.compile(r"signature|thinking\W+block", re.I)
_ABOUT_FORMAT = re.compile(r"output_config\.format|output.format|schema|grammar", re.I)
_UNREADABLE = (
    anthropic.AnthropicError,
    ValueError,
    LookupError,
    RuntimeError,
    TypeError,
    AttributeError,
    AssertionError,
)


class AnthropicModel:
    def __init__(self, config: ModelConfig) -> None:
        self._config, self._key = config, api_key(config)
        url = url_of(config) or ""
        # The SDK would drop or refuse what it does not know of an agent's request, and of the reply.
        self._transport = Transport(config, f"{url.removesuffix('/v1')}/v1", self._key, bearer=uses_bearer(config))
        self._client = client_for(config, self._key)
        #: What the service has refused: schemas, and thinking after a change of the prompt or tools before it.
        self._refused: LRUCache[str, bool] = LRUCache(100_000)
        self._most_tokens = 10**9

    async def complete(self, request: Request) -> Reply:
        """A refused request costs nothing, so one that can be put in another form is sent again at once."""
        if request.wire is not None:
            version = self._config.api_version or _API_VERSION
            return await self._transport.relay(request, "max_tokens", {"anthropic-version": version})
        while True:
            body = self._body(request)
            try:
                return await self._send(body, searching=request.searches > 0)
            except ProviderError as error:
                if error.kind != "rejected" or not self._learn(error.body, body, request):
                    raise

    def _learn(self, refusal: str, body: dict[str, Any], request: Request) -> bool:
        """Note what a refusal asks for, and return whether that changes this body."""
        if (most := _MOST_TOKENS.search(refusal)) and 0 < int(most[1]) < body["max_tokens"]:
            self._most_tokens = min(self._most_tokens, int(most[1]))
            return True
        if _ABOUT_THINKING.search(refusal) and (signed := _signed(body)):
            self._refused.update(dict.fromkeys(signed, True))
            return True
        if _ABOUT_FORMAT.search(refusal) and "format" in body.get("output_config", {}):
            self._refused[digest(request.reply_schema)] = True
            return True
        return False

    async def _send(self, body: dict[str, Any], *, searching: bool) -> Reply:
        try:
            async with self._client.messages.stream(**body) as stream:
                # The SDK raises nothing for a stream that is closed early.
                if not await self._finishes(stream):
                    raise broken_reply("the stream ended before message_stop", self._key)
                reply = _reply(await stream.get_final_message(), searching=searching)
                parse_json(compact(reply.as_json()))  # The SDK checks nothing, and this has to fit the ledger.
                return reply
        except anthropic.APIStatusError as error:
            if error.status_code == 200:
                raise broken_reply(f"error in mid-stream: {error.message}", self._key) from None
            raise status_error(error.status_code, error.response.headers, error.message, self._key) from None
        except (anthropic.APIConnectionError, httpx2.HTTPError, TimeoutError) as error:
            cause = error.__cause__ if isinstance(error, anthropic.APIConnectionError) and error.__cause__ else error
            never_sent = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.PoolTimeout)
            raise transport_error(cause, self._key, never_sent=never_sent) from None
        except credential_errors(self._config) as error:
            raise ProviderError("fatal", redact(f"no usable credentials: {error}", self._key)) from None
        except FailedReply as failure:
            raise failed_reply(failure, self._key) from None
        except _UNREADABLE as error:
            raise broken_reply(f"unreadable stream: {error!r}", self._key) from None

    async def close(self) -> None:
        await self._client.close()
        await self._transport.close()

    async def _finishes(self, stream: AsyncIterable[Any]) -> bool:
        """Read the stream, and return whether it ended properly. One that sends only pings times out as stalled."""
        finished, patience = False, self._config.timeout_seconds
        async with asyncio.timeout(patience) as deadline:
            async for event in stream:
                finished |= event.type == "message_stop"
                deadline.reschedule(asyncio.get_running_loop().time() + patience)
        return finished

    def _body(self, request: Request) -> dict[str, Any]:
        schema = request.reply_schema
        if schema is not None and (digest(schema) in self._refused or supported_schema(schema) is None):
            request, schema = stating_schema(request), None
        messages = [item for message in request.messages for item in MESSAGES.write_message(message)]
        limit = min(request.max_tokens, self._most_tokens)
        body: dict[str, Any] = {"model": self._config.model, "max_tokens": limit, "messages": messages}
        if request.searches:
            body["tools"] = [{"type": "web_search_20250305", "name": "web_search", "max_uses": request.searches}]
        else:
            # Two cache points: the system prompt serves every episode, the last turn this episode's next step.
            messages[-1]["content"][-1]["cache_control"] = _CACHE
        if request.tools:
            body["tools"] = [tool.as_json() for tool in request.tools]
        if request.system:
            body["system"] = [{"type": "text", "text": request.system, "cache_control": _CACHE}]
        if self._config.thinking is not None:
            body["thinking"] = {"type": "adaptive" if self._config.thinking else "disabled"}
        if self._config.effort:
            body["output_config"] = {"effort": self._config.effort}
        MESSAGES.write_schema(body, schema)
        for name, (blocks, block) in _signed(body).items():
            if name in self._refused:
                blocks.remove(block)
        if request.sampling:
            body["extra_body"] = MESSAGES.write_sampling(request.sampling, has_tools=bool(request.tools))
        return body


def _signed(body: dict[str, Any]) -> dict[str, tuple[list[Any], Any]]:
    """Each block of thinking and the list that holds it, named by it and by the prompt and tools that it must fit."""
    contents = [message["content"] for message in body["messages"]]
    found = [(blocks, block) for blocks in contents for block in blocks if block["type"] in THINKING_TYPES]
    bound_to = found and digest([body.get("system"), body.get("tools")])
    return {digest([bound_to, block]): (blocks, block) for blocks, block in found}


def _parts(block: anthropic.types.ContentBlock, *, searching: bool) -> list[Part]:
    """Convert a content block to parts. A turn with searches must be sent back whole, so there all blocks are kept."""
    kept = searching or block.type in THINKING_TYPES
    parts: list[Part] = [ProviderBlock(block=block.model_dump(mode="json", exclude_none=True))] if kept else []
    if block.type == "tool_use":
        parts.append(ToolCall(id=block.id, name=block.name, arguments=legible(block.input)))
    return [*parts, Text(text=block.text)] if block.type == "text" and block.text else parts


def _reply(message: anthropic.types.Message, *, searching: bool) -> Reply:
    if (paused := message.stop_reason == "pause_turn") and not searching:
        raise ProviderError("transient", "the server paused a turn that uses no server tool", maybe_billed=True)
    ending = {"stop_reason": message.stop_reason, "usage": message.usage.model_dump(warnings=False)}
    return Reply(
        parts=tuple(part for block in message.content for part in _parts(block, searching=searching)),
        stop="pause" if paused else stop_in(ending),
        usage=anthropic_usage(ending),
    )


ClaudeClient = anthropic.AsyncAnthropic | anthropic.AsyncAnthropicBedrock | anthropic.AsyncAnthropicVertex


def client_for(config: ModelConfig, key: str | None) -> ClaudeClient:
    url, bearer = url_of(config), uses_bearer(config) or config.provider in CLOUDS
    if key is None and not (config.provider in CLOUDS and at_own_host(config)):
        key = "none"  # Without a key, the SDK would look for the user's credentials and send those.
    headers = _without_custom_headers(config)
    if key and headers:
        headers |= {"authorization": f"Bearer {key}"} if bearer else {"x-api-key": key}
    common: dict[str, Any] = {
        "timeout": config.timeout_seconds,
        "max_retries": 0,  # Every attempt has to pass the cap and reach the ledger.
        "http_client": anthropic.DefaultAsyncHttpxClient(follow_redirects=False),  # A redirect takes x-api-key along.
        "default_headers": headers | ({"anthropic-version": config.api_version} if config.api_version else {}),
    }
    if config.provider == "bedrock":
        return anthropic.AsyncAnthropicBedrock(api_key=key, base_url=url, **common)
    if config.provider == "vertex":
        region = os.environ.get("CLOUD_ML_REGION") or "global"
        return anthropic.AsyncAnthropicVertex(region=region, access_token=key, base_url=url, **common)
    return anthropic.AsyncAnthropic(
        api_key=None if bearer else key,
        auth_token=key if bearer else None,
        base_url=str(url).removesuffix("/v1"),
        **common,
    )


def _without_custom_headers(config: ModelConfig) -> dict[str, str | anthropic.Omit]:
    """The SDK adds ANTHROPIC_CUSTOM_HEADERS, which often hold a key. Omit them for a host of the table's own."""
    chosen = os.environ.get(SERVICES[config.provider].url_variable or "")
    if at_own_host(config) or same_origin(url_of(config), chosen):
        return {}
    lines = os.environ.get("ANTHROPIC_CUSTOM_HEADERS", "").split("\n")
    return {line.partition(":")[0].strip().lower(): anthropic.omit for line in lines if ":" in line}


def credential_errors(config: ModelConfig) -> tuple[type[Exception], ...]:
    """What a cloud's own library raises when it cannot sign a request."""
    if config.provider == "bedrock":
        from botocore.exceptions import BotoCoreError

        return (BotoCoreError,)
    if config.provider == "vertex":
        from google.auth.exceptions import GoogleAuthError

        return (GoogleAuthError,)
    return ()
