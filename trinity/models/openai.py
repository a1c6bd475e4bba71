"""Any server that speaks chat completions: vLLM, llama.cpp, Ollama, OpenAI."""

from trinity.config.model import ModelConfig
from trinity.config.presets import api_key
from trinity.core.model import ProviderError, Reply, Request
from trinity.models.translation import without_wire
from trinity.models.transport import Transport
from trinity.wire.chat import CHAT
from trinity.wire.content import Body

_OPENAI = "https://api.openai.com/v1"
_NO_SUCH_ROUTE = (404, 405, 501)


class OpenAIModel:
    def __init__(self, config: ModelConfig) -> None:
        self._config, self._base_url = config, (config.base_url or _OPENAI).rstrip("/")
        self._transport = Transport(config, self._base_url, api_key(config), bearer=config.auth != "x-api-key")
        #: None until an agent's request has shown it.
        self._has_responses: bool | None = None

    async def complete(self, request: Request) -> Reply:
        if request.wire is None:
            return (await self._transport.post(CHAT, self._body(request)))[0]
        return await (self._respond if request.wire.protocol == "responses" else self._transport.relay)(request)

    async def close(self) -> None:
        await self._transport.close()

    async def _respond(self, request: Request) -> Reply:
        """Relay a request of the Responses API, or make it a chat completion for a server that lacks that route."""
        if self._has_responses is not False:
            try:
                reply = await self._transport.relay(request)
                self._has_responses = True
                return reply
            except ProviderError as error:
                if self._has_responses or error.status not in _NO_SUCH_ROUTE:
                    raise
        reply = await self.complete(without_wire(request))
        self._has_responses = False
        return reply

    def _body(self, request: Request) -> Body:
        system = [{"role": "system", "content": request.system}] if request.system else []
        body: Body = {
            "model": self._config.model,
            "messages": [*system, *(each for message in request.messages for each in CHAT.write_message(message))],
            # OpenAI's reasoning models refuse the older name, and some other servers ignore the newer one.
            "max_completion_tokens" if self._base_url == _OPENAI else "max_tokens": request.max_tokens,
        }
        if request.tools:
            body["tools"] = [CHAT.write_tool(tool, {}) for tool in request.tools]
        # Most servers would hold the whole reply to the schema, and so allow no tool call. An agent may ask for both.
        if not request.tools or request.sampling:
            CHAT.write_schema(body, request.reply_schema)
        if self._config.temperature is not None:
            body["temperature"] = self._config.temperature
        if self._config.effort:
            body["reasoning_effort"] = self._config.effort
        return body | (CHAT.write_sampling(request.sampling, has_tools=bool(request.tools)) if request.sampling else {})
