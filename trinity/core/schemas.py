"""JSON Schemas: building the ones that models answer in, and reading the answers."""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import SchemaError, best_match
from pydantic import JsonValue
from referencing import Registry
from referencing.exceptions import Unresolvable

from trinity.core.data import JsonObject, compact, parse_json
from trinity.core.text import clip


def object_of(**fields: JsonObject) -> JsonObject:
    return {"type": "object", "properties": {**fields}, "required": [*fields], "additionalProperties": False}


def list_of(items: JsonObject, least: int, most: int) -> JsonObject:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def one_of(choices: Iterable[JsonValue]) -> JsonObject:
    return {"enum": list(choices)}


def text_of(most: int, least: int = 1) -> JsonObject:
    return {"type": "string", "minLength": least, "maxLength": most}


def definitions_of(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Return the schema's definitions. When it is nested in another, they must move to the root for `$ref`."""
    return {key: schema[key] for key in ("$defs", "definitions") if key in schema}


def require_schema(schema: JsonObject, name: str = "") -> None:
    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"{name} is not a JSON Schema: {clip(error.message, 200)}".lstrip()) from None


@lru_cache(maxsize=256)
def _validator(schema: str) -> Draft202012Validator:
    # The empty registry keeps a `$ref` from being fetched over the network.
    return Draft202012Validator(json.loads(schema), registry=Registry())


def violation(value: JsonValue, schema: JsonObject) -> str | None:
    """Why `value` does not fit `schema`, or None."""
    try:
        error = best_match(_validator(compact(schema)).iter_errors(value))
    except Unresolvable as unresolvable:
        return f"the schema's reference {unresolvable.ref!r} points outside it"
    except OverflowError:
        return "a number is too large"
    except RecursionError:
        return "the schema's references go round in a circle"
    return None if error is None else clip(error.message, 200)


def validated(value: JsonValue, schema: JsonObject) -> JsonValue:
    """Return `value`. Raises ValueError, saying why, unless it fits `schema`."""
    if problem := violation(value, schema):
        raise ValueError(problem)
    return value


def read_object(text: str, schema: JsonObject) -> Any:
    """The JSON object in a text. Raises ValueError, saying why, unless it fits `schema`.

    Some servers ignore the schema, so prose or a code fence around the object is allowed.
    """
    start, end = text.find("{"), text.rfind("}")
    if start < 0 or end < start:
        raise ValueError("the reply holds no JSON object")
    try:
        value = parse_json(text[start : end + 1])
    except ValueError as error:
        raise ValueError(f"the reply is not valid JSON: {error}") from None
    return validated(value, schema)
