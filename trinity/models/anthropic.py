"""The Messages API, through the official SDK."""

import asyncio
import base64
import json
from collections.abc import AsyncIterable
from typing import Any

import anthropic
import httpx2

from trinity.config.model import ModelConfig
from trinity.config.presets import api_key
from trinity.core.data import JsonObject, compact, legible, parse_json
from trinity.core.driver import media_type
from trinity.core.messages import Image, Message, Part, ProviderBlock, Text, ToolCall, ToolResult
from trinity.core.model import ProviderError, Reply, Request, Usage
from trinity.models.http import broken_reply, status_error, transport_error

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
_THINKING = ("thinking", "redacted_thinking")
_STOPS = {
    "pause_turn": "pause",
    "max_tokens": "max_tokens",
    "model_context_window_exceeded": "max_tokens",
    "refusal": "refusal",
}


class AnthropicModel:
    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self._key = api_key(config)
        key = self._key or "none"  # The SDK insists on one, even for a server that does not.
        bearer = config.auth == "bearer"
        self._client = anthropic.AsyncAnthropic(
            api_key=None if bearer else key,
            auth_token=key if bearer else None,
            base_url=(config.base_url or "https://api.anthropic.com").rstrip("/").removesuffix("/v1"),
            default_headers={"anthropic-version": config.api_version} if config.api_version else None,
            timeout=config.timeout_seconds,
            max_retries=0,  # Every attempt has to pass the cap and reach the ledger.
        )

    async def complete(self, request: Request) -> Reply:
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

    async def _finishes(self, stream: AsyncIterable[Any]) -> bool:
        """Read the stream, and return whether it ended properly. One that sends only pings times out as stalled."""
        finished, patience = False, self._config.timeout_seconds
        async with asyncio.timeout(patience) as deadline:
            async for event in stream:
                finished |= event.type == "message_stop"
                deadline.reschedule(asyncio.get_running_loop().time() + patience)
        return finished

    def _body(self, request: Request) -> dict[str, Any]:
        messages: list[Any] = [{"role": message.role, "content": _content(message)} for message in request.messages]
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
        if schema := _supported(request.reply_schema):
            body.setdefault("output_config", {})["format"] = {"type": "json_schema", "schema": schema}
        return body


def _supported(schema: JsonObject | None) -> dict[str, Any] | None:
    """The schema in the subset that structured output takes. Without one, the prompt alone states the format."""
    if schema is None or _has_open_object(schema):
        return None
    try:
        return anthropic.transform_schema(schema)
    except (ValueError, TypeError, AssertionError):
        return None


def _has_open_object(schema: object) -> bool:
    """Structured output would force an object without listed properties to be empty."""
    if isinstance(schema, list):
        return any(map(_has_open_object, schema))
    if not isinstance(schema, dict):
        return False
    return (schema.get("type") == "object" and "properties" not in schema) or _has_open_object([*schema.values()])


def _content(message: Message) -> list[dict[str, Any]]:
    if any(block["type"] not in _THINKING for block in message.thinking):
        return [*message.thinking]  # A whole turn, which has to go back as it came.
    # The API refuses a blank text block, and a turn that says nothing.
    parts = [part for part in message.parts if not isinstance(part, Text) or part.text.strip()]
    silent = all(isinstance(part, ProviderBlock | Image) for part in parts)
    return [*map(_block, parts + [Text(text="")] * silent)]


def _block(part: Part) -> dict[str, Any]:
    match part:
        case Text():
            return {"type": "text", "text": part.text if part.text.strip() else "(empty)"}
        case Image():
            data = base64.b64encode(part.data).decode()
            return {"type": "image", "source": {"type": "base64", "media_type": media_type(part.data), "data": data}}
        case ToolCall():
            return {"type": "tool_use", "id": part.id, "name": part.name, "input": json.loads(part.arguments)}
        case ToolResult():
            content = [*map(_block, Message.user(part.text, part.images).parts)]
            return {"type": "tool_result", "tool_use_id": part.call_id, "content": content}
        case ProviderBlock():
            return part.block


def _parts(block: anthropic.types.ContentBlock, *, searching: bool) -> list[Part]:
    """Convert a content block to parts. A turn with searches must be sent back whole, so there all blocks are kept."""
    kept = searching or block.type in _THINKING
    parts: list[Part] = [ProviderBlock(block=block.model_dump(mode="json", exclude_none=True))] if kept else []
    if block.type == "tool_use":
        parts.append(ToolCall(id=block.id, name=block.name, arguments=legible(block.input)))
    return [*parts, Text(text=block.text)] if block.type == "text" and block.text else parts


def _reply(message: anthropic.types.Message, *, searching: bool) -> Reply:
    if message.stop_reason == "pause_turn" and not searching:
        raise ProviderError("transient", "the server paused a turn that uses no server tool", maybe_billed=True)
    usage = message.usage
    read, written = usage.cache_read_input_tokens or 0, usage.cache_creation_input_tokens or 0
    return Reply.model_validate(
        {
            "parts": [part for block in message.content for part in _parts(block, searching=searching)],
            "stop": _STOPS.get(message.stop_reason or "", "end"),
            "usage": Usage(
                input_tokens=usage.input_tokens + read + written,
                output_tokens=usage.output_tokens,
                cache_read_tokens=read,
                cache_write_tokens=written,
                thinking_tokens=usage.output_tokens_details.thinking_tokens if usage.output_tokens_details else 0,
                searches=usage.server_tool_use.web_search_requests if usage.server_tool_use else 0,
            ),
        }
    )
