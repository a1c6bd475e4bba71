"""Any server that speaks chat completions: vLLM, llama.cpp, Ollama, OpenAI.

Such servers take many calls at once, and there aiohttp needs a fraction of httpx's CPU time.
"""

import base64
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx2
from pydantic_core import to_json

from trinity.config.model import ModelConfig
from trinity.config.presets import api_key
from trinity.core.data import legible, parse_json
from trinity.core.driver import media_type
from trinity.core.messages import Message, Text, ToolCall, ToolResult
from trinity.core.model import Reply, Request, Usage
from trinity.core.tools import Tool
from trinity.models.http import broken_reply, status_error, transport_error

_OPENAI = "https://api.openai.com/v1"
MAX_REPLY_BYTES = 16_000_000
#: Shorter than most servers keep an idle connection, since a call on one that was closed has an unknown outcome.
_IDLE_SECONDS = 4


class OpenAIModel:
    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self._key = api_key(config)
        self._base_url = (config.base_url or _OPENAI).rstrip("/")

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        headers, url = {"content-type": "application/json"}, urlsplit(self._base_url)
        if self._key:
            plain = self._config.auth == "x-api-key"
            headers |= {"x-api-key": self._key} if plain else {"authorization": f"Bearer {self._key}"}
        proxies = {} if proxy_bypass(url.netloc) else getproxies()
        trust = httpx2.create_ssl_context() if url.scheme == "https" else True
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS, ssl=trust),
            headers=headers,
            proxy=proxies.get(url.scheme, proxies.get("all")),
            timeout=aiohttp.ClientTimeout(total=self._config.timeout_seconds, connect=self._config.timeout_seconds / 2),
        )

    async def complete(self, request: Request) -> Reply:
        url, body = f"{self._base_url}/chat/completions", bytearray()
        try:
            async with self._session.post(url, data=to_json(self._body(request)), allow_redirects=False) as response:
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > MAX_REPLY_BYTES:
                        raise broken_reply(f"the reply is longer than {MAX_REPLY_BYTES:,} bytes", self._key)
        except (aiohttp.ClientError, TimeoutError) as error:
            never_sent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
            raise transport_error(error, self._key, never_sent=never_sent) from None
        if response.status != 200:
            raise status_error(response.status, response.headers, body.decode(errors="replace"), self._key)
        return reply_in(bytes(body), self._key)

    async def close(self) -> None:
        await self._session.close()

    def _body(self, request: Request) -> dict[str, Any]:
        system = [{"role": "system", "content": request.system}] if request.system else []
        body: dict[str, Any] = {
            "model": self._config.model,
            "messages": [*system, *(each for message in request.messages for each in _messages(message))],
            # OpenAI's reasoning models refuse the older name, and some other servers ignore the newer one.
            "max_completion_tokens" if self._base_url == _OPENAI else "max_tokens": request.max_tokens,
        }
        if request.tools:
            body["tools"] = [*map(_function, request.tools)]
        # Most servers would hold the whole reply to the schema, and so allow no tool call.
        elif request.reply_schema is not None:
            schema = {"name": "reply", "schema": request.reply_schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        if self._config.temperature is not None:
            body["temperature"] = self._config.temperature
        if self._config.effort:
            body["reasoning_effort"] = self._config.effort
        return body


def reply_in(body: bytes, key: str | None) -> Reply:
    try:
        return _reply(parse_json(body))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise broken_reply(f"not a chat completion: {body.decode(errors='replace')}", key) from None


def _function(tool: Tool) -> dict[str, Any]:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": fields}


def _messages(message: Message) -> list[dict[str, Any]]:
    if message.is_plain:
        return [{"role": message.role, "content": message.text}]
    urls = [f"data:{media_type(image)};base64,{base64.b64encode(image).decode()}" for image in message.images]
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    if results := message.only(ToolResult):
        # A tool's result can hold no image.
        turns = [{"role": "tool", "tool_call_id": result.call_id, "content": result.text} for result in results]
        rest = images + [{"type": "text", "text": part.text} for part in message.only(Text)]
        return [*turns, {"role": "user", "content": rest}] if rest else [*turns]
    if message.tool_calls:
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
        return [{"role": message.role, "content": message.text, "tool_calls": calls}]
    return [
        {"role": message.role, "content": [*images, {"type": "text", "text": message.text}] if images else message.text}
    ]


def _tool_call(number: int, call: dict[str, Any]) -> ToolCall:
    """Parse a tool call. Some servers give no id, or give the arguments as an object."""
    name, arguments = call["function"]["name"], call["function"].get("arguments") or "{}"
    return ToolCall(
        id=call.get("id") or f"call{number if number > 1 else ''}",
        name=name,
        arguments=arguments if isinstance(arguments, str) else legible(arguments),
    )


def _reply(completion: dict[str, Any]) -> Reply:
    choice = completion["choices"][0]
    message, reason = choice["message"], choice.get("finish_reason")
    refused = reason == "content_filter" or message.get("refusal")
    text = message.get("content") or message.get("refusal")
    calls = [_tool_call(number, call) for number, call in enumerate(message.get("tool_calls") or (), 1)]
    return Reply(
        parts=(Text(text=text), *calls) if text else (*calls,),
        stop="refusal" if refused else "max_tokens" if reason == "length" else "end",
        usage=_usage(completion.get("usage") or {}),
    )


def _usage(usage: dict[str, Any]) -> Usage | None:
    """Parse the usage, adding any billed reasoning that shows only in the total or the details."""
    read, written = usage.get("prompt_tokens"), usage.get("completion_tokens")
    if read is None or written is None:
        return None
    thinking = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
    total = usage.get("total_tokens") or 0
    besides = max(total - read - written, thinking if thinking > written else 0)
    return Usage(
        input_tokens=read,
        output_tokens=written + besides,
        cache_read_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        thinking_tokens=max(thinking, besides),
    )
