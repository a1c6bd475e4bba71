"""JSON Schemas: building the ones that models answer in, and reading the answers."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from pydantic import JsonValue

from trinity.core.data import JsonObject, compact, parse_json
from trinity.core.text import clip

_OPENING, _DECODER, _MAX_OBJECTS = re.compile(r'\{\s*"'), json.JSONDecoder(), 200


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
    # jsonschema is imported on use throughout this file: it is slow to import, and a driver's worker seldom needs it.
    from jsonschema import Draft202012Validator, SchemaError

    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"{name} is not a JSON Schema: {clip(error.message, 200)}".lstrip()) from None


@lru_cache(maxsize=256)
def _validator(schema: str) -> Any:
    from jsonschema import Draft202012Validator
    from referencing import Registry

    # The empty registry keeps a `$ref` from being fetched over the network.
    return Draft202012Validator(json.loads(schema), registry=Registry())


def violation(value: JsonValue, schema: JsonObject) -> str | None:
    """Return why `value` does not fit `schema`, or None if it does."""
    from jsonschema.exceptions import best_match
    from referencing.exceptions import Unresolvable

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
    """Return the JSON object in a text. Raises ValueError, saying why, unless it fits `schema`.

    Some servers ignore the schema, so prose or a code fence around the object is allowed. Of several, the last that
    fits is the answer.
    """
    start, end = text.find("{"), text.rfind("}")
    if start < 0 or end < start:
        raise ValueError("the reply holds no JSON object")
    try:
        value = parse_json(text[start : end + 1])
    except ValueError as error:
        if not (found := [each for _, _, each in objects_in(text)]):
            raise ValueError(f"the reply is not valid JSON: {error}") from None
        value = next((each for each in reversed(found) if not violation(each, schema)), found[-1])
    return validated(value, schema)


def objects_in(text: str) -> Iterator[tuple[int, int, Any]]:
    """Yield the start, end and value of each JSON object in a text, except those inside a broken one."""
    end = 0
    for _ in range(_MAX_OBJECTS):
        if (opening := _OPENING.search(text, end)) is None:
            return
        try:
            end = _DECODER.raw_decode(text, opening.start())[1]
            yield opening.start(), end, parse_json(text[opening.start() : end])
        except json.JSONDecodeError as error:
            end = max(error.pos, end, opening.start() + 1)
        except (ValueError, RecursionError):
            return


def is_closed(schema: object) -> bool:
    """Whether each of its objects requires all of its properties and allows no other, as a strict schema must."""
    if isinstance(schema, list):
        return all(map(is_closed, schema))
    if not isinstance(schema, dict):
        return True
    if schema.get("type") == "object":
        listed = schema.get("properties", {}).keys() == {*schema.get("required", ())}
        if not listed or schema.get("additionalProperties") is not False:
            return False
    return is_closed([*schema.values()])
