"""Typed replies: describing the reply that is wanted as a pydantic model, and asking a model until it fits."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Self, TypeVar

from pydantic import Field, JsonValue, PrivateAttr

from trinity.core.data import JsonObject, Record, compact
from trinity.core.messages import Message
from trinity.core.model import Complete, Reply, Request
from trinity.core.prompts import render
from trinity.core.schemas import list_of, object_of, one_of, text_of

T = TypeVar("T", covariant=True)
U = TypeVar("U")
_MAX_ASKS = 2


@dataclass(frozen=True)
class ReplyFormat(Generic[T]):
    """The schema that a reply must fit, and how to turn its JSON into a value."""

    schema: JsonObject
    #: Takes JSON that fits the schema. Raises ValueError for a fault that a schema cannot rule out.
    parse: Callable[[Any], T]

    def then(self, convert: Callable[[T], U]) -> "ReplyFormat[U]":
        return ReplyFormat(self.schema, lambda value: convert(self.parse(value)))


class AuthorReply(Record):
    """The base of the replies that authors are asked for. Annotate fields with `sized` and `chosen`.

    A field with a default may be left out.
    """

    _written: JsonValue = PrivateAttr(None)

    @property
    def as_written(self) -> JsonValue:
        """The reply's JSON in the author's own key order, for quoting it back."""
        return self._written

    @classmethod
    def within(cls, **bounds: object) -> ReplyFormat[Self]:
        """Return this reply's format. `bounds` gives a value to each name that the fields' annotations use."""

        def parse(value: JsonValue) -> Any:
            reply = cls.model_validate(value)
            reply._written = value
            return reply

        schema = cls.model_json_schema()
        return ReplyFormat(_with_bounds(schema, schema.get("$defs", {}), bounds), parse)


def sized(least: int | str, most: int | str, *, choices: str | None = None) -> Any:
    """Annotate a text or a list with bounds on its length. A bound that is a name gets its value from `within`.

    If `within` gives values for the name `choices`, the field must be one of those instead.
    """
    return Field(json_schema_extra={"length": [least, most], "choices": choices})


def chosen(choices: str) -> Any:
    """Annotate a field that must be one of the values that `within` gives for the name `choices`.

    If it gives none, the field is not offered.
    """
    return Field(json_schema_extra={"choices": choices})


class Definition(AuthorReply):
    name: Annotated[str, sized(1, "name_chars")]
    definition: Annotated[str, sized(1, "chars")]


def choice_for_each(choices: Mapping[str, Iterable[JsonValue]]) -> ReplyFormat[JsonObject]:
    """Return the format of an object that has each key of `choices`, with one of that key's values."""
    return ReplyFormat(object_of(**{key: one_of(values) for key, values in choices.items()}), dict)


def _with_bounds(node: dict[str, Any], definitions: dict[str, Any], bounds: Mapping[str, Any]) -> JsonObject:
    """Fill the bounds into pydantic's schema, and remove its titles and references, which confuse small models."""
    node = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else node
    if (choices := bounds[node["choices"]] if node.get("choices") else node.get("enum")) is not None:
        return one_of(choices) if choices else {}
    if node["type"] == "object":
        fields = {name: _with_bounds(each, definitions, bounds) for name, each in node["properties"].items()}
        return object_of(**{name: each for name, each in fields.items() if each}) | {
            "required": node.get("required", [])
        }
    if "length" not in node:
        return {"type": node["type"]}
    least, most = (bounds[end] if isinstance(end, str) else end for end in node["length"])
    if node["type"] == "array":
        return (items := _with_bounds(node["items"], definitions, bounds)) and list_of(items, least, most)
    return text_of(most, least)


class UnusableReply(ValueError):
    """A reply that does not fit the format that was asked for."""

    def __init__(self, problem: ValueError, reply: Reply) -> None:
        super().__init__(str(problem))
        self.reply = reply


def author_request(prompt: str, max_tokens: int, images: Iterable[bytes] = ()) -> Request:
    """Start a conversation with an author, a reviewer or a router."""
    messages = (Message.user(prompt, images),)
    return Request(system=render(__package__, "author"), messages=messages, max_tokens=max_tokens)


async def ask_for(
    wanted: ReplyFormat[U],
    complete: Complete,
    request: Request,
    on_unusable: Callable[[UnusableReply], Awaitable[None]] | None = None,
) -> U:
    """Return the parsed reply. If the first does not fit, tell the model why and ask once more.

    Raises UnusableReply, and whatever `complete` raises.
    """
    request = request.model_copy(update={"reply_schema": wanted.schema})
    for _ in range(_MAX_ASKS):
        reply = await complete(request)
        try:
            return wanted.parse(reply.read(wanted.schema))
        except ValueError as error:
            unusable = UnusableReply(error, reply)
        if on_unusable:
            await on_unusable(unusable)
        request = request.after(reply, render(__package__, "again", problem=unusable, schema=compact(wanted.schema)))
    raise unusable
