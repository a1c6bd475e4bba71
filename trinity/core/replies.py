"""Authors' replies as pydantic models. A field's bounds may name values that are known only when asking."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Self, TypeVar

from pydantic import Field, JsonValue, PrivateAttr

from trinity.core.data import JsonObject, Record
from trinity.core.schemas import list_of, object_of, one_of, text_of

T = TypeVar("T", covariant=True)
U = TypeVar("U")


def sized(least: int | str, most: int | str, *, choices: str | None = None) -> Any:
    """Annotate a text or a list with its length bounds. If `choices` is bound to values, it becomes an enum."""
    return Field(json_schema_extra={"length": [least, most], "choices": choices})


def chosen(choices: str) -> Any:
    """Annotates a field that holds one of the named choices."""
    return Field(json_schema_extra={"choices": choices})


@dataclass(frozen=True)
class ReplyFormat(Generic[T]):
    schema: JsonObject
    #: Takes JSON that fits the schema. Raises ValueError for a fault that a schema cannot rule out.
    parse: Callable[[Any], T]

    def then(self, convert: Callable[[T], U]) -> "ReplyFormat[U]":
        return ReplyFormat(self.schema, lambda value: convert(self.parse(value)))


class AuthorReply(Record):
    _written: JsonValue = PrivateAttr(None)

    @property
    def as_written(self) -> JsonValue:
        """The reply's JSON in the author's own key order, for quoting it back."""
        return self._written

    @classmethod
    def within(cls, **bounds: object) -> ReplyFormat[Self]:
        """`bounds` gives a value to each name that the fields' annotations use."""

        def parse(value: JsonValue) -> Any:
            reply = cls.model_validate(value)
            reply._written = value
            return reply

        schema = cls.model_json_schema()
        return ReplyFormat(_bounded(schema, schema.get("$defs", {}), bounds), parse)


class Definition(AuthorReply):
    name: Annotated[str, sized(1, "name_chars")]
    definition: Annotated[str, sized(1, "chars")]


def choice_for_each(choices: Mapping[str, Iterable[JsonValue]]) -> ReplyFormat[JsonObject]:
    """Build the format of a reply whose keys are known only when the author is asked."""
    return ReplyFormat(object_of(**{key: one_of(values) for key, values in choices.items()}), dict)


def _bounded(node: dict[str, Any], definitions: dict[str, Any], bounds: Mapping[str, Any]) -> JsonObject:
    """Pydantic's schema with the bounds filled in, and without the titles and references that small models trip on."""
    node = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else node
    if (choices := bounds[node["choices"]] if node.get("choices") else node.get("enum")) is not None:
        return one_of(choices)
    if node["type"] == "object":
        return object_of(**{name: _bounded(field, definitions, bounds) for name, field in node["properties"].items()})
    if "length" not in node:
        return {"type": node["type"]}
    least, most = (bounds[end] if isinstance(end, str) else end for end in node["length"])
    if node["type"] == "array":
        return list_of(_bounded(node["items"], definitions, bounds), least, most)
    return text_of(most, least)
