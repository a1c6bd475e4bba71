"""OpenAI, and any server that speaks its API.

Servers differ in the form of request that they take, and a model's name does not say which server is behind an
address. So when a server refuses a form, the next one is tried, and is remembered. A refused request costs nothing.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache

from cachetools import LRUCache

from trinity.config.model import SERVICES, ModelConfig
from trinity.config.variables import api_key, url_of
from trinity.core.data import digest, legible, parse_json
from trinity.core.messages import ToolCall
from trinity.core.model import ProviderError, Reply, Request
from trinity.core.schemas import is_closed
from trinity.models.providers import ProviderContext
from trinity.models.translation import SCHEMA_IN_PROMPT, RefusedSettings, for_agent, with_schema_in_prompt, without_wire
from trinity.models.transport import Transport
from trinity.models.wire.chat import CHAT
from trinity.models.wire.content import Body
from trinity.models.wire.dialect import MISSHAPEN
from trinity.models.wire.ids import MODULE_CALL
from trinity.models.wire.responses import RESPONSES

_NO_SUCH_ROUTE = (404, 405, 501)
#: The Responses API takes no lower limit.
_MIN_OUTPUT_TOKENS = 16
_NO_VISIBLE_TOKEN = re.compile("could not finish the message|output limit was reached", re.I)
_WANTS_RESPONSES = re.compile(r"v1/responses|responses api", re.I)
_WANTS_NEW_LIMIT = re.compile(r"use \W*max_completion_tokens", re.I)
_ABOUT_SCHEMA = re.compile(
    r"response_format|json.schema|json.object|json output|text\.format|structured output|grammar", re.I
)
_TOO_MANY_TOKENS = re.compile(
    r"max_\w*tokens.{0,80}(too large|at most|range|less than|cannot be greater|exceed)|in the completion|output tokens",
    re.I,
)
_BEYOND_CONTEXT = re.compile(r"context.(length|window|size|limit)|max_new_tokens|max_model_len", re.I)
#: Services with rules of their own for earlier tool calls, each with the words by which it refuses.
_CALL_RULES = {
    "mistral": re.compile(r"length of 9|role 'user' after role 'tool'"),
    "gemini": re.compile(r"thought.signature"),
    "deepseek": re.compile(r"reasoning_content\W.*passed back|missing \W*reasoning_content", re.I),
}
#: Google's documented signature for a call that its model did not make.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_NEEDS_LIMIT = 'the cap in dollars needs a limit on tokens: set one in the agent, or set limits.max_usd = "unlimited"'


class _SchemaMode(IntEnum):
    """The ways to hold a reply to its schema, from the best down. In the last two, the prompt states the schema."""

    STRICT = 0
    LOOSE = 1
    ANY_JSON = 2
    PROMPT_ONLY = 3


@dataclass(frozen=True)
class _Form:
    """How a request is put to a server."""

    #: Whether it goes to the Responses API, and not to chat completions.
    responses: bool
    #: The name of the limit on tokens in a chat completion.
    limit_key: str
    schema: _SchemaMode = _SchemaMode.STRICT
    #: Without a limit the server takes the most that it can, which is less than the limit that it refused.
    limited: bool = True


class OpenAIModel:
    def __init__(self, config: ModelConfig, context: ProviderContext) -> None:
        self._config, url = config, str(url_of(config))
        self._transport = Transport(config, url, api_key(config), bearer=config.auth != "x-api-key")
        self._at_openai = url == SERVICES["openai"].url
        # Some other servers ignore the newer name of the limit.
        limit_key = "max_completion_tokens" if self._at_openai or config.provider == "azure" else "max_tokens"
        self._form = _Form(responses=self._at_openai, limit_key=limit_key)
        self._knows_strict = self._at_openai or config.provider != "openai" or config.base_url is None
        #: The mode that worked for each schema, by its hash.
        self._schema_modes: LRUCache[str, _SchemaMode] = LRUCache(1024)
        #: Whether the server has the Responses API. None until an agent's request has shown it.
        self._has_responses: bool | None = None
        #: The service whose rules for earlier tool calls the server has.
        self._rules = config.provider
        self._settings = RefusedSettings()

    async def complete(self, request: Request) -> Reply:
        rules = self._rules
        try:
            return await self._complete(request)
        except ProviderError as error:
            refusing = next((name for name, words in _CALL_RULES.items() if words.search(error.body)), rules)
            if error.kind != "rejected" or refusing == rules or (request.wire and not _has_module_call(request)):
                raise
        self._rules = refusing
        return await self._complete(request)

    async def close(self) -> None:
        await self._transport.close()

    async def _complete(self, request: Request) -> Reply:
        if request.wire is None:
            return await self._settings.complete(self._send_own, request)
        if request.wire.protocol == "responses":
            return await self._relay_or_translate(request)
        if self._rules in _CALL_RULES and _has_module_call(request):
            fitted = (_fitted(CHAT.items_of(each), self._rules, only=MODULE_CALL) for each in request.messages)
            messages = (each.model_copy(update={"origin": next(fitted)}) for each in request.messages)
            request = request.model_copy(update={"messages": tuple(messages)})
        try:
            return await self._relay(request)
        except ProviderError as error:
            assert request.wire is not None
            if request.wire.envelope.get("tools") or not (request.tools and _WANTS_RESPONSES.search(error.body)):
                raise
        # The only tools are the harness's, and this model takes tools only in the Responses API.
        return (await self._translate(request)).noting("used the Responses API, as the model needs it for tool modules")

    async def _translate(self, request: Request) -> Reply:
        assert request.wire is not None
        plain = without_wire(request)
        plain = plain.with_added_limit(limit) if (limit := request.wire.added_limit) else plain
        assert plain.translation is not None
        reply = await self._settings.complete(self._send_own, plain)
        return for_agent(reply, request).noting(*plain.translation.adapted)

    async def _relay(self, request: Request) -> Reply:
        """Relay an agent's request. A limit that the cap added must not be why it is refused, which would be a loss."""
        assert request.wire is not None
        key: str | None = self._form.limit_key if request.wire.protocol == "chat" else RESPONSES.limit_keys[0]
        while True:
            try:
                return await self._transport.relay(request, key)
            except ProviderError as error:
                if error.kind != "rejected" or not (key and request.wire.added_limit):
                    raise
                if _NO_VISIBLE_TOKEN.search(error.body):
                    error.kind = "starved"
                    raise
                if key == "max_tokens" and _WANTS_NEW_LIMIT.search(error.body):
                    self._form = replace(self._form, limit_key=(key := "max_completion_tokens"))
                elif _TOO_MANY_TOKENS.search(error.body) or _BEYOND_CONTEXT.search(error.body):
                    key = None  # The server's own maximum is lower than the limit, so the bound holds without it.
                elif key in error.body:
                    raise ProviderError("fatal", f"{error} ({_NEEDS_LIMIT})") from None
                else:
                    raise

    async def _relay_or_translate(self, request: Request) -> Reply:
        """Relay a request of the Responses API, or make it a chat completion for a server that lacks that route."""
        if self._has_responses is not False:
            try:
                reply = await self._relay(request)
                self._has_responses = True
                return reply
            except ProviderError as error:
                if self._has_responses or error.status not in _NO_SUCH_ROUTE:
                    raise
        reply = await self._translate(request)
        self._has_responses = False
        return reply

    async def _send_own(self, request: Request) -> Reply:
        """Send a request that Trinity writes itself, in the first form that the server takes."""
        name = digest(request.reply_schema)
        best = _SchemaMode.STRICT if self._knows_strict and is_closed(request.reply_schema) else _SchemaMode.LOOSE
        form = replace(self._form, schema=self._schema_modes.get(name, best))
        if (translation := request.translation) and translation.is_unlimited:
            form = replace(form, limited=translation.added_limit is not None)
            request = request.model_copy(update={"max_tokens": translation.added_limit or request.max_tokens})
        if request.sampling and request.sampling.stop:
            form = replace(form, responses=False)  # That API has no stop sequences.
        while True:
            try:
                reply, _ = await self._transport.post(RESPONSES if form.responses else CHAT, self._body(request, form))
            except ProviderError as error:
                if error.kind == "rejected" and _NO_VISIBLE_TOKEN.search(error.body):
                    error.kind = "starved"
                if call := _failed_call(error):
                    return Reply(parts=(call,))
                if (other := _next_form(form, request, error)) is None:
                    raise
                form = other
            else:
                self._form = replace(form, limited=True, responses=form.responses or self._form.responses)
                self._schema_modes[name] = form.schema
                return reply.noting(*_adapted(request, form))

    def _body(self, request: Request, form: _Form) -> Body:
        config = self._config
        # Most servers would hold the whole reply to the schema, and so allow no tool call. An agent may ask for both.
        if request.tools and not request.sampling:
            request = request.model_copy(update={"reply_schema": None})
        any_json = request.reply_schema is not None and form.schema == _SchemaMode.ANY_JSON
        if form.schema >= _SchemaMode.ANY_JSON:
            request = with_schema_in_prompt(request)
        dialect = RESPONSES if form.responses else CHAT
        body = dialect.compose(request, config.model, config.effort, strict=form.schema == _SchemaMode.STRICT)
        if config.temperature is not None:
            body.setdefault("temperature", config.temperature)
        if not form.responses:
            body["messages"] = _fitted(body["messages"], self._rules)
            body |= {"response_format": {"type": "json_object"}} if any_json else {}
            return body | ({form.limit_key: request.max_tokens} if form.limited else {})
        # Nothing is stored at the service, so reasoning can be sent back only if it comes encrypted. Another server
        # gets this API only after asking for it, which it does for a model that reasons.
        if not self._at_openai or _encrypts_reasoning(config.model):
            body["include"] = ["reasoning.encrypted_content"]
        limit = {"max_output_tokens": max(request.max_tokens, _MIN_OUTPUT_TOKENS)} if form.limited else {}
        return body | limit | {"store": False}


@cache
def _encrypts_reasoning(model: str) -> bool:
    """Look up one of OpenAI's models in pydantic-ai's profiles, which take a second to import."""
    from pydantic_ai.profiles.openai import openai_model_profile

    return bool(openai_model_profile(model).get("openai_supports_encrypted_reasoning_content"))


def _adapted(request: Request, form: _Form) -> Iterator[str]:
    """Say how a form differs from the agent's request that was translated to it."""
    if request.translation and request.reply_schema is not None and form.schema >= _SchemaMode.ANY_JSON:
        yield SCHEMA_IN_PROMPT
    if request.translation and not (form.limited or request.translation.is_unlimited):
        yield "left out the limit on tokens, which is above the most that the model takes"


def _has_module_call(request: Request) -> bool:
    return any(call.id.startswith(MODULE_CALL) for message in request.messages for call in message.tool_calls)


def _fitted(items: list[Body], service: str, only: str = "") -> list[Body]:
    """Return chat messages whose tool calls keep the service's rules. It touches calls whose ids begin with `only`.

    A call that a module or another model made lacks what a service's own calls have. Gemini wants a thought signature,
    DeepSeek wants `reasoning_content`, and Mistral wants ids of nine characters.
    """

    def short(name: str) -> str:
        return name if re.fullmatch("[a-zA-Z0-9]{9}", name) or not name.startswith(only) else digest(name)[:9]

    fitted: list[Body] = []
    for item in items:
        calls = item.get("tool_calls") or []
        is_ours = calls and str(calls[0].get("id")).startswith(only)
        if service == "gemini" and is_ours:
            item = item | {"tool_calls": [{"extra_content": _UNSIGNED} | calls[0], *calls[1:]]}
        elif service == "deepseek" and is_ours:
            item = {"reasoning_content": ""} | item
        elif service == "mistral" and calls:
            item = item | {"tool_calls": [call | {"id": short(call.get("id") or "")} for call in calls]}
        elif service == "mistral" and item["role"] == "tool":
            item = item | {"tool_call_id": short(item["tool_call_id"])}
        elif service == "mistral" and item["role"] == "user" and fitted and fitted[-1]["role"] == "tool":
            fitted.append({"role": "assistant", "content": "OK"})
        fitted.append(item)
    return fitted


def _failed_call(error: ProviderError) -> ToolCall | None:
    """Groq answers 400 when the model's tool call does not fit its schema. That is a reply, to be told as invalid."""
    if "tool_use_failed" not in error.body:
        return None
    try:
        call = parse_json(parse_json(error.body)["error"]["failed_generation"])
        return ToolCall(id=f"failed_{digest(call)[:16]}", name=call["name"], arguments=legible(call["arguments"]))
    except MISSHAPEN:
        raise ProviderError("transient", str(error), maybe_billed=True) from None


def _next_form(form: _Form, request: Request, error: ProviderError) -> _Form | None:
    """Return the form to try after this refusal, or None if it is not about the form. No change is made twice."""
    refusal = error.body if error.kind == "rejected" or error.status == 404 else ""
    if not form.responses and _WANTS_RESPONSES.search(refusal):
        return replace(form, responses=True)
    if form.limit_key == "max_tokens" and _WANTS_NEW_LIMIT.search(refusal):
        return replace(form, limit_key="max_completion_tokens")
    if request.reply_schema is not None and form.schema < _SchemaMode.PROMPT_ONLY and _ABOUT_SCHEMA.search(refusal):
        return replace(form, schema=_SchemaMode(form.schema + 1))
    if form.limited and _TOO_MANY_TOKENS.search(refusal):
        return replace(form, limited=False)
    return None
