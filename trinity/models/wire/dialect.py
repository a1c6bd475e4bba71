"""What the protocols have in common: reading and writing requests, replies and streams."""

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from trinity.core.data import JsonObject, compact, digest, legible
from trinity.core.messages import Content, Message, ProviderBlock
from trinity.core.model import Reply, Request, Sampling, Translation, Usage, Wire, WireProtocol
from trinity.core.tools import Tool
from trinity.models.wire.content import Body, Located, TextField, write_across

#: Stands for an agent's `max_tokens` where it gives none. Only a model that cannot do without a limit is sent it.
ASSUMED_MAX_TOKENS = 4096
#: Fields that decide no reply. Some differ each time that an agent runs.
BOOKKEEPING = ("metadata", "user", "safety_identifier", "prompt_cache_key", "prompt_cache_retention", "store")
#: Stands for a turn that says nothing, which services refuse.
EMPTY = "(empty)"
#: The names of the ordinary tier of service.
STANDARD_TIERS = (None, "auto", "default", "standard", "standard_only", "on_demand", "scale")
THINKING_TYPES = ("thinking", "redacted_thinking", "reasoning")
#: What reading a body of the wrong shape raises.
MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError)


class FailedReply(ValueError):
    """A response that says it failed, although its HTTP status is 200."""

    def __init__(self, problem: object, usage: Usage | None = None) -> None:
        codes = [problem.get("code"), problem.get("status_code")] if isinstance(problem, dict) else []
        self.status, self.usage = next((code for code in codes if type(code) is int and code >= 400), None), usage
        super().__init__(legible({"error": problem} if self.status else problem))


class Dialect(ABC):
    """One protocol. An *item* is an entry of its list of messages, and the *envelope* is a body without those."""

    name: ClassVar[WireProtocol]
    #: From the API's root, which ends in /v1.
    path: ClassVar[str]
    #: What its replies are called, in messages to the user.
    reply_name: ClassVar[str]
    items_key: ClassVar[str] = "messages"
    #: The names of its limit on a reply's tokens. The first is the one to use if the agent used none.
    limit_keys: ClassVar[tuple[str, ...]]
    #: Its own fields that translation to another protocol carries.
    translatable: ClassVar[tuple[str, ...]]
    #: The field that says how hard to think. A dot leads into an object.
    effort_key: ClassVar[str]
    #: The types of its blocks of thinking, which an agent sends back.
    thinking_types: ClassVar[tuple[str, ...]] = ()

    def read(self, body: Body, headers: Mapping[str, str]) -> Request:
        """Read an agent's request. Raises one of MISSHAPEN."""
        envelope, items = self.split(body)
        messages = tuple(
            Message(role=role, parts=tuple(part for part, _ in self._walk_all(own)), origin=own)
            for role, group in itertools.groupby(items, self.role_of)
            if (own := [*group])
        )
        for message in messages:
            message.written[self.name] = message.origin, message.origin
        tools = [*map(self.read_tool, body.get("tools") or ())]
        limit = next((body[key] for key in self.limit_keys if body.get(key) is not None), ASSUMED_MAX_TOKENS)
        if type(limit) is not int or not 0 < limit < 10**9:
            raise ValueError("the limit on tokens must be a whole number above 0")
        return Request(
            system=self._system(envelope),
            messages=messages,
            reply_schema=self.read_schema(body),
            max_tokens=limit,
            fixed_limit=True,
            tools=tuple(filter(None, tools)),
            sampling=self.read_sampling(body),
            wire=Wire(
                protocol=self.name,
                envelope=envelope,
                headers=dict(headers),
                is_chained=bool(body.get("previous_response_id")),
            ),
        )

    def write(self, request: Request, model: str) -> Body:
        """Return the body that an agent's request was read from, with `model` and with a harness's changes."""
        assert request.wire is not None
        body: Body = request.wire.envelope | {"model": model}
        self._write_system(body, request.system)
        self._write_tools(body, request.tools)
        if request.reply_schema != self.read_schema(body):
            # Most servers would hold the whole reply to the schema, and so allow no tool call.
            self.write_schema(body, None if request.tools and self.name == "chat" else request.reply_schema)
        key = next((key for key in self.limit_keys if body.get(key) is not None), self.limit_keys[0])
        if request.max_tokens != (body.get(key) or ASSUMED_MAX_TOKENS):
            body[key] = request.max_tokens + (body.get("thinking") or {}).get("budget_tokens", 0)
        return self.join(body, [item for message in request.messages for item in self.items_of(message)])

    def compose(self, request: Request, model: str, effort: str | None, *, strict: bool = False) -> Body:
        """Return the body for a request that did not come in this protocol. The provider adds the limit on tokens."""
        translation = request.translation or Translation()
        effort = (request.sampling and request.sampling.effort) or effort
        body: Body = {"model": model, self.items_key: []} | self.write_settings(request, effort)
        if request.system:
            self.replace_system(body, request.system)
        self._write_tools(body, request.tools)
        for tool, written in zip(request.tools, body.get("tools", ()), strict=False):
            if tool.name in translation.strict_tools:
                written.get("function", written)["strict"] = True
        if request.reply_schema is not None:
            self.write_schema(body, request.reply_schema, strict=strict)
        messages = [*request.messages]
        for place, blocks in translation.reasoning.items():
            thought = (ProviderBlock(block=block) for block in blocks)
            messages[place] = messages[place].with_parts([*thought, *messages[place].parts])
        return self.join(body, [item for message in messages for item in self.write_message(message)])

    def response_for(self, reply: Reply, model: str, request: Request) -> Body:
        """Return the body that answers an agent's request: the model's own, if it is unchanged and in this protocol."""
        # A resumed agent must see the same ids, since it may send them back.
        return reply.origin or self.write_reply(reply, model, digest(reply.as_json())[:24])

    def items_of(self, message: Message) -> list[Body]:
        """Return the items that a message came as, with its texts as they are now. They must not be modified."""
        if message.origin is None:
            return self.write_message(message)
        origin, items = message.written.get(self.name, (None, []))
        if origin is not message.origin:
            message.written[self.name] = message.origin, (items := self._edited_items(message))
        return items

    def _edited_items(self, message: Message) -> list[Body]:
        own = copy.deepcopy(self.items_in(message.origin) if isinstance(message.origin, dict) else message.origin)
        # If the message has lost its thinking, that was signed for another history and must not be sent.
        items: list[Body] = own if message.thinking else self.without_thinking(own)
        fields = [field for _, field in self._walk_all(items) if field]
        changed = [(field, text) for field, text in zip(fields, message.texts, strict=False) if text != field.text]
        for field, text in sorted(changed, key=lambda each: not each[0].takes_text):
            if field.takes_text:
                field.write(text)
            elif added := text.removeprefix(field.text).strip():
                self.add_text(items, added)
        return items

    def add_text(self, items: list[Body], text: str) -> None:
        """Add a text after the items of a user's turn."""
        items += self.write_message(Message.user(text))

    def state_of(self, reply: Reply) -> list[ProviderBlock]:
        """Return what a reply has to keep when a module replaces its text and tool calls."""
        return reply.only(ProviderBlock)

    def why_opaque(self, response: Body) -> str | None:
        """Say why a response is not one finished turn of text and function calls, which is all that modules read."""
        return None

    def with_functions(self, request: Request) -> tuple[Request, list[Body]]:
        """Express as functions all the tools that the agent runs itself. Also return every tool's definition."""
        assert request.wire is not None
        return request, request.wire.envelope.get("tools") or []

    def split(self, body: Body) -> tuple[Body, list[Body]]:
        """Return the envelope, which keeps any leading system items, and the other items."""
        if not isinstance(items := body.get(self.items_key), list) or not items:
            raise ValueError(f"{self.items_key} must be a list that is not empty")
        system = [*itertools.takewhile(lambda item: item.get("role") in ("system", "developer"), items)]
        return body | {self.items_key: system}, items[len(system) :]

    def join(self, envelope: Body, items: list[Body]) -> Body:
        return envelope | {self.items_key: [*envelope[self.items_key], *items]}

    def metered(self, envelope: Body) -> Body:
        """Return the envelope, changed if need be so that the reply counts its tokens."""
        return envelope

    def role_of(self, item: Body) -> Any:
        if item["role"] not in ("system", "developer", "user", "tool", "function", "assistant"):
            raise ValueError("a message has an unknown role")
        return "assistant" if item["role"] == "assistant" else "user"

    def read_sampling(self, body: Body) -> Sampling:
        choice, stop = body.get("tool_choice"), body.get("stop") or ()
        forced = choice.get("function", choice).get("name") if isinstance(choice, dict) else None
        return Sampling(
            temperature=body.get("temperature"),
            top_p=body.get("top_p"),
            stop=(stop,) if isinstance(stop, str) else stop,
            tool_choice="required" if forced else choice if choice in ("required", "none") else "auto",
            tool=forced,
            parallel_calls=body.get("parallel_tool_calls") is not False,
        )

    def error(self, status: int, message: str) -> Body:
        kind = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}.get(status)
        kind = kind or ("api_error" if status >= 500 else "invalid_request_error")
        return {"error": {"message": message, "type": kind, "param": None, "code": None}}

    def error_event(self, status: int, message: str) -> Body:
        return self.error(status, message)

    def without_thinking(self, items: list[Body]) -> list[Body]:
        return items

    @abstractmethod
    def walk(self, item: Body) -> Iterator[Located]:
        """Yield the parts of one item in order, each with the field that holds its text."""

    @abstractmethod
    def write_message(self, message: Message) -> list[Body]:
        """Return the items for a message that did not come in this protocol."""

    @abstractmethod
    def write_settings(self, request: Request, effort: str | None) -> Body:
        """Return the fields for a request's sampling and a model's effort."""

    @abstractmethod
    def system_fields(self, envelope: Body) -> list[TextField]: ...

    @abstractmethod
    def replace_system(self, envelope: Body, text: str) -> None: ...

    @abstractmethod
    def read_tool(self, tool: Body) -> Tool | None:
        """Return None for a tool that is not one of the agent's functions."""

    @abstractmethod
    def write_tool(self, tool: Tool, earlier: Body) -> Body:
        """Write a tool over its `earlier` definition, which may be empty."""

    @abstractmethod
    def read_schema(self, body: Body) -> JsonObject | None: ...

    @abstractmethod
    def write_schema(self, body: Body, schema: JsonObject | None, *, strict: bool = False) -> None: ...

    @abstractmethod
    def read_reply(self, response: Body) -> Reply:
        """Read a model's response. Raises one of MISSHAPEN, which include FailedReply."""

    @abstractmethod
    def write_reply(self, reply: Reply, model: str, name: str) -> Body:
        """Return a response that holds `reply`. Its ids are made from `name`."""

    @abstractmethod
    def items_in(self, response: Body) -> list[Body]:
        """Return a response as the items that continue its conversation, in the form that a request may hold."""

    @abstractmethod
    def assemble(self, events: list[Body], *, is_done: bool = False) -> Body:
        """Return the response that a stream adds up to. Raises one of MISSHAPEN, also if it broke off.

        `is_done` says that the stream ended with [DONE], which is the only ending that some services send.
        """

    @abstractmethod
    def stream(self, response: Body, envelope: Body) -> bytes:
        """Return a response as the stream that the request with this envelope expects."""

    def _walk_all(self, items: Sequence[Body]) -> Iterator[Located]:
        return itertools.chain.from_iterable(map(self.walk, items))

    def _system(self, envelope: Body) -> str:
        return "\n\n".join(field.text for field in self.system_fields(envelope))

    def _write_system(self, body: Body, text: str) -> None:
        """Set the system prompt. Each change goes into the block that it falls in, so roles and cache points stay."""
        if text.strip() == (old := self._system(body).strip()):
            return
        body |= copy.deepcopy({key: body[key] for key in (self.items_key, "system") if key in body})
        if not text.strip() or not old:
            self.replace_system(body, text)
            return
        write_across(fields := [each for each in self.system_fields(body) if each.takes_text], text)
        for field in (each for each in fields if not each.text):
            if field.item is body:
                del body[field.key]
            else:
                body[self.items_key] = [item for item in body[self.items_key] if item is not field.item]

    def _write_tools(self, body: Body, tools: Sequence[Tool]) -> None:
        earlier = [(each, self.read_tool(each)) for each in body.get("tools") or ()]
        if [tool for _, tool in earlier if tool] == [*tools]:
            return
        if not tools:
            for key in ("tools", "tool_choice", "parallel_tool_calls"):
                body.pop(key, None)
            return
        new = {tool.name: tool for tool in tools}
        body["tools"] = [
            each if tool is None or (now := new.pop(tool.name, tool)) == tool else self.write_tool(now, each)
            for each, tool in earlier
        ]
        body["tools"] += [self.write_tool(tool, {}) for tool in new.values()]


def blocks_of_type(content: Content, *types: str) -> list[Body]:
    return [block for block in content.thinking if block.get("type") in types]


def without_nulls(fields: Body) -> Body:
    return {key: value for key, value in fields.items() if value is not None}


def write_events(events: Iterable[Body]) -> bytes:
    """Write a stream of server-sent events. An event that has a `type` is named by it."""
    stream = ""
    for event in events:
        stream += f"event: {event['type']}\n" if "type" in event else ""
        stream += f"data: {compact(event)}\n\n"
    return stream.encode()
