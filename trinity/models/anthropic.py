"""The Messages API, through the official SDK."""

import asyncio
from collections.abc import AsyncIterable
from typing import Any

import anthropic
import httpx2

from trinity.config.model import ModelConfig
from trinity.config.presets import api_key
from trinity.core.data import compact, legible, parse_json
from trinity.core.messages import Part, ProviderBlock, Text, ToolCall
from trinity.core.model import ProviderError, Reply, Request
from trinity.models.http import broken_reply, status_error, transport_error
from trinity.models.transport import Transport
from trinity.wire.dialect import THINKING_TYPES
from trinity.wire.messages import MESSAGES, read_usage, stop_in

_API_VERSION = "2023-06-01"
_CACHE = {"type": "ephemeral"}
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
        self._config = config
        self._key = api_key(config)
        key = self._key or "none"  # The SDK insists on one, even for a server that does not.
        bearer = config.auth == "bearer"
        root = (config.base_url or "https://api.anthropic.com").rstrip("/").removesuffix("/v1")
        # The SDK would drop or refuse what it does not know of an agent's request, and of the reply.
        self._transport = Transport(config, f"{root}/v1", self._key, bearer=bearer)
        self._client = anthropic.AsyncAnthropic(
            api_key=None if bearer else key,
            auth_token=key if bearer else None,
            base_url=root,
            default_headers={"anthropic-version": config.api_version} if config.api_version else None,
            timeout=config.timeout_seconds,
            max_retries=0,  # Every attempt has to pass the cap and reach the ledger.
        )

    async def complete(self, request: Request) -> Reply:
        if request.wire is not None:
            return await self._transport.relay(request, {"anthropic-version": self._config.api_version or _API_VERSION})
        try:
            async with self._client.messages.stream(**self._body(request)) as stream:
                # The SDK raises nothing for a stream that is closed early.
                if not await self._finishes(stream):
                    raise broken_reply("the stream ended before message_stop", self._key)
                reply = _reply(await stream.get_final_message(), searching=request.searches > 0)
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
        messages = [item for message in request.messages for item in MESSAGES.write_message(message)]
        body: dict[str, Any] = {"model": self._config.model, "max_tokens": request.max_tokens, "messages": messages}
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
        MESSAGES.write_schema(body, request.reply_schema)
        if request.sampling:
            body["extra_body"] = MESSAGES.write_sampling(request.sampling, has_tools=bool(request.tools))
        return body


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
    return Reply(
        parts=tuple(part for block in message.content for part in _parts(block, searching=searching)),
        stop="pause" if paused else stop_in({"stop_reason": message.stop_reason}),
        usage=read_usage(message.usage.model_dump(warnings=False)),
    )
