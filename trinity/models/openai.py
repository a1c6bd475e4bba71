"""OpenAI, and any server that speaks its API.

Services differ in the form of request that they take, and change that often. So a refusal of a form is answered with
the next form, which is remembered. A refused request costs nothing.
"""

import re
from dataclasses import dataclass, replace

from cachetools import LRUCache

from trinity.config.model import SERVICES, ModelConfig
from trinity.config.variables import api_key, url_of
from trinity.core.data import digest
from trinity.core.model import ProviderError, Reply, Request
from trinity.core.schemas import is_closed
from trinity.models.translation import stating_schema, without_wire
from trinity.models.transport import Transport
from trinity.models.wire.chat import CHAT
from trinity.models.wire.content import Body
from trinity.models.wire.responses import RESPONSES

_NO_SUCH_ROUTE = (404, 405, 501)
#: The ways to hold a reply to its schema, from the best down. In the last two the prompt states it.
_STRICT, _LOOSE, _ANY_JSON, _PROMPT = range(4)
_NO_VISIBLE_TOKEN = re.compile("could not finish the message|output limit was reached", re.I)
_WANTS_RESPONSES = re.compile(r"v1/responses|responses api", re.I)
_WANTS_NEW_LIMIT = re.compile(r"use \W*max_completion_tokens", re.I)
_ABOUT_FORMAT = re.compile(
    r"response_format|json.schema|json.object|json output|text\.format|structured output|grammar", re.I
)
_TOO_MANY_TOKENS = re.compile(
    r"max_\w*tokens.{0,80}(too large|at most|range|less than|cannot be greater|exceed)|in the completion|output tokens",
    re.I,
)
_BEYOND_CONTEXT = re.compile(r"context.(length|window|size|limit)|max_new_tokens|max_model_len", re.I)
_NEEDS_LIMIT = 'the cap in dollars needs a limit on tokens: set one in the agent, or set limits.max_usd = "unlimited"'


@dataclass(frozen=True)
class _Form:
    responses: bool
    #: The name of the limit in a chat completion.
    limit_key: str
    encrypted_reasoning: bool = True
    schema: int = _STRICT
    #: Without a limit the server takes the most that it can, which is less than the limit that it refused.
    limited: bool = True


class OpenAIModel:
    def __init__(self, config: ModelConfig) -> None:
        self._config, url = config, str(url_of(config))
        self._transport = Transport(config, url, api_key(config), bearer=config.auth != "x-api-key")
        at_openai = url == SERVICES["openai"].url
        # Some other servers ignore the newer name.
        newer = at_openai or config.provider == "azure"
        self._form = _Form(responses=at_openai, limit_key="max_completion_tokens" if newer else "max_tokens")
        self._binds_if_strict = at_openai or config.provider != "openai" or config.base_url is None
        self._schemas: LRUCache[str, int] = LRUCache(1024)
        #: None until an agent's request has shown it.
        self._has_responses: bool | None = None

    async def complete(self, request: Request) -> Reply:
        if request.wire is None:
            return await self._in_a_form(request)
        return await (self._respond if request.wire.protocol == "responses" else self._relay)(request)

    async def close(self) -> None:
        await self._transport.close()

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
                    key = None  # The server's own most is lower than the limit, so the bound holds without it.
                elif key in error.body:
                    raise ProviderError("fatal", f"{error} ({_NEEDS_LIMIT})") from None
                else:
                    raise

    async def _respond(self, request: Request) -> Reply:
        """Relay a request of the Responses API, or make it a chat completion for a server that lacks that route."""
        if self._has_responses is not False:
            try:
                reply = await self._relay(request)
                self._has_responses = True
                return reply
            except ProviderError as error:
                if self._has_responses or error.status not in _NO_SUCH_ROUTE:
                    raise
        assert request.wire is not None
        limit = request.wire.added_limit or request.max_tokens
        reply = await self.complete(without_wire(request).model_copy(update={"max_tokens": limit}))
        self._has_responses = False
        return reply

    async def _in_a_form(self, request: Request) -> Reply:
        name = digest(request.reply_schema)
        best = _STRICT if self._binds_if_strict and is_closed(request.reply_schema) else _LOOSE
        form = replace(self._form, schema=self._schemas.get(name, best))
        if request.sampling and request.sampling.stop:
            form = replace(form, responses=False)  # That API has no stop sequences.
        while True:
            dialect, body = (RESPONSES, self._response) if form.responses else (CHAT, self._chat)
            try:
                reply, _ = await self._transport.post(dialect, body(_for_form(request, form), form))
            except ProviderError as error:
                if error.kind == "rejected" and _NO_VISIBLE_TOKEN.search(error.body):
                    error.kind = "starved"
                if (other := _next_form(form, request, error)) is None:
                    raise
                form = other
            else:
                self._form = replace(form, limited=True, responses=form.responses or self._form.responses)
                self._schemas[name] = form.schema
                return reply

    def _chat(self, request: Request, form: _Form) -> Body:
        system = [{"role": "system", "content": request.system}] if request.system else []
        messages = [*system, *(each for message in request.messages for each in CHAT.write_message(message))]
        body: Body = {"model": self._config.model, "messages": messages}
        body |= {form.limit_key: request.max_tokens} if form.limited else {}
        body |= {"tools": [CHAT.write_tool(tool, {}) for tool in request.tools]} if request.tools else {}
        if request.reply_schema is not None and form.schema <= _LOOSE:
            CHAT.write_schema(body, request.reply_schema)
            body["response_format"]["json_schema"] |= {"strict": True} if form.schema == _STRICT else {}
        elif request.reply_schema is not None and form.schema == _ANY_JSON:
            body["response_format"] = {"type": "json_object"}
        body |= {"temperature": self._config.temperature} if self._config.temperature is not None else {}
        body |= {"reasoning_effort": self._config.effort} if self._config.effort else {}
        return body | (CHAT.write_sampling(request.sampling, has_tools=bool(request.tools)) if request.sampling else {})

    def _response(self, request: Request, form: _Form) -> Body:
        items = [each for message in request.messages for each in RESPONSES.write_message(message)]
        body: Body = {"model": self._config.model, "input": items, "store": False}
        body |= {"instructions": request.system} if request.system else {}
        body |= {"include": ["reasoning.encrypted_content"]} if form.encrypted_reasoning else {}
        body |= {"max_output_tokens": max(request.max_tokens, 16)} if form.limited else {}  # It takes no less.
        if request.tools:
            body["tools"] = [RESPONSES.write_tool(tool, {"strict": False}) for tool in request.tools]
        if request.reply_schema is not None and form.schema <= _LOOSE:
            RESPONSES.write_schema(body, request.reply_schema)
            body["text"]["format"]["strict"] = form.schema == _STRICT
        body |= {"temperature": self._config.temperature} if self._config.temperature is not None else {}
        body |= {"reasoning": {"effort": self._config.effort}} if self._config.effort else {}
        return body | (
            RESPONSES.write_sampling(request.sampling, has_tools=bool(request.tools)) if request.sampling else {}
        )


def _for_form(request: Request, form: _Form) -> Request:
    # Most servers would hold the whole reply to the schema, and so allow no tool call. An agent may ask for both.
    if request.tools and not request.sampling:
        return request.model_copy(update={"reply_schema": None})
    return stating_schema(request) if form.schema >= _ANY_JSON else request


def _next_form(form: _Form, request: Request, error: ProviderError) -> _Form | None:
    """The form to try after this refusal, or None if it is not about the form. Each change is made once at most."""
    said = error.body if error.kind == "rejected" or error.status == 404 else ""
    if not form.responses and _WANTS_RESPONSES.search(said):
        return replace(form, responses=True)
    if form.limit_key == "max_tokens" and _WANTS_NEW_LIMIT.search(said):
        return replace(form, limit_key="max_completion_tokens")
    if form.responses and form.encrypted_reasoning and "encrypted content is not supported" in said.lower():
        return replace(form, encrypted_reasoning=False)
    if request.reply_schema is not None and form.schema < _PROMPT and _ABOUT_FORMAT.search(said):
        return replace(form, schema=form.schema + 1)
    if form.limited and _TOO_MANY_TOKENS.search(said):
        return replace(form, limited=False)
    return None
