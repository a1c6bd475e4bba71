"""A message is a list of parts: text, images, thinking, tool calls and their results."""

from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from trinity.core.data import JsonObject, Record

T = TypeVar("T")
_FLAT_FIELDS = ("text", "images", "thinking", "tool_call", "result_of")
_FLAT_ORDER = ("tool_result", "provider", "image", "text", "tool_call")


class Text(Record):
    type: Literal["text"] = "text"
    text: str


class Image(Record):
    type: Literal["image"] = "image"
    data: bytes


class ProviderBlock(Record):
    """Thinking, or other provider-specific content that must be sent back unchanged."""

    type: Literal["provider"] = "provider"
    block: JsonObject


class ToolCall(Record):
    type: Literal["tool_call"] = "tool_call"
    id: str
    name: str
    #: JSON text, which a model may have got wrong.
    arguments: str


class ToolResult(Record):
    type: Literal["tool_result"] = "tool_result"
    call_id: str
    text: str
    images: tuple[bytes, ...] = ()


Part = Text | Image | ProviderBlock | ToolCall | ToolResult


class Content(Record):
    """What a message and a reply have in common.

    As JSON it has the flat fields `text`, `images`, `thinking`, `tool_call` and `result_of`, which SQL views and the
    hashes of recorded requests rest on. `parts` stands beside them only when they would lose something.
    """

    parts: tuple[Annotated[Part, Field(discriminator="type")], ...] = ()
    #: The JSON that it came as over HTTP, which has fields that the parts lack: an agent's items, or a response.
    origin: Any = Field(default=None, exclude_if=lambda origin: origin is None, repr=False)

    @cached_property
    def text(self) -> str:
        """All of its text, tool results first."""
        own = "".join(part.text for part in self.only(Text))
        return "\n\n".join([*(result.text for result in self.only(ToolResult)), *[own] * bool(own)])

    @cached_property
    def images(self) -> tuple[bytes, ...]:
        shown = (image for result in self.only(ToolResult) for image in result.images)
        return (*shown, *(part.data for part in self.only(Image)))

    @cached_property
    def thinking(self) -> tuple[JsonObject, ...]:
        return tuple(part.block for part in self.only(ProviderBlock))

    @cached_property
    def tool_calls(self) -> list[ToolCall]:
        return self.only(ToolCall)

    @cached_property
    def is_plain(self) -> bool:
        """Whether it is a single text part, as most are. Cached, since each step resends all earlier messages."""
        return len(self.parts) == 1 and type(self.parts[0]) is Text

    def only(self, kind: type[T]) -> list[T]:
        """Return its parts of one kind."""
        return [part for part in self.parts if type(part) is kind]

    def with_parts(self, parts: Iterable[Part]) -> Self:
        """Return a copy with other parts. Do not use `model_copy`, which would keep the cached text."""
        return type(self)(**{name: getattr(self, name) for name in type(self).model_fields} | {"parts": tuple(parts)})

    @property
    def texts(self) -> list[str]:
        """The text of each part that has one."""
        return [part.text for part in self.parts if isinstance(part, Text | ToolResult)]

    def with_texts(self, texts: Iterable[str]) -> Self:
        """Return a copy in which each part that has a text takes the next of `texts`."""
        new = iter(texts)
        return self.with_parts(
            part.model_copy(update={"text": next(new)}) if isinstance(part, Text | ToolResult) else part
            for part in self.parts
        )

    def unsigned(self) -> Self:
        """Return a copy without signed thinking, which is valid only after an unchanged history."""
        return self.with_parts(
            each for each in self.parts if not (isinstance(each, ProviderBlock) and "type" in each.block)
        )

    @model_validator(mode="before")
    @classmethod
    def _read_flat_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict) or "text" not in data:
            return data
        own = {name: value for name, value in data.items() if name not in _FLAT_FIELDS}
        return own if "parts" in own else own | {"parts": _parts_in(data)}

    @model_serializer(mode="wrap")
    def _write_flat_fields(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields: dict[str, Any] = serialize(self)
        parts = fields.pop("parts")
        calls, results = ([part for part in parts if part["type"] == kind] for kind in ("tool_call", "tool_result"))
        flat: dict[str, Any] = {"text": self.text, "thinking": [*self.thinking]}
        if "role" in fields:
            shown = [image for result in results for image in result["images"]]
            flat["images"] = shown + [part["data"] for part in parts if part["type"] == "image"]
        flat |= {"tool_call": {name: calls[0][name] for name in ("id", "name", "arguments")}} if calls else {}
        flat |= {"result_of": results[0]["call_id"]} if results else {}
        order = [_FLAT_ORDER.index(part["type"]) for part in parts]
        lossless = (
            order == sorted(order) and max(len(calls), len(self.only(Text))) < 2 and not (results and len(parts) > 1)
        )
        return fields | flat | ({} if lossless else {"parts": parts})


def _parts_in(flat: dict[str, Any]) -> list[dict[str, Any]]:
    text, images = flat["text"], flat.get("images", ())
    if flat.get("result_of") is not None:
        return [{"type": "tool_result", "call_id": flat["result_of"], "text": text, "images": tuple(images)}]
    parts = [{"type": "provider", "block": block} for block in flat.get("thinking", ())]
    parts += [{"type": "image", "data": image} for image in images]
    parts += [{"type": "text", "text": text}] if text else []
    return parts + ([{"type": "tool_call", **dict(call)}] if (call := flat.get("tool_call")) else [])


class Message(Content):
    role: Literal["user", "assistant"]

    @cached_property
    def written(self) -> dict[str, tuple[Any, list[dict[str, Any]]]]:
        """By protocol: its origin, and the JSON that was written from that. Each turn resends all earlier messages."""
        return {}

    @classmethod
    def user(cls, text: str, images: Iterable[bytes] = ()) -> Self:
        return cls(role="user", parts=(*(Image(data=image) for image in images), Text(text=text)))

    @classmethod
    def assistant(cls, reply: Content) -> Self:
        return cls(role="assistant", parts=reply.parts, origin=reply.origin)

    @classmethod
    def answering(cls, reply: Content, text: str) -> Self:
        """Build the user message that answers `reply`. If that has tool calls, each gets `text` as its result."""
        results = tuple(ToolResult(call_id=call.id, text=text) for call in reply.tool_calls)
        return cls(role="user", parts=results) if results else cls.user(text)
