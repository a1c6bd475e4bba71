"""Example values that fit a schema, for playing a driver with no model."""

import random
from typing import Any

from pydantic import JsonValue

from trinity.core.driver import Question

STAND_IN = "(No model was asked.)"


async def stand_in(question: Question) -> JsonValue:
    """Answers a driver's `self.ask` outside a recorded episode."""
    return STAND_IN if question.reply_schema is None else example_of(question.reply_schema, random.Random(0))


def example_of(schema: Any, chance: random.Random, root: Any = None, depth: int = 12) -> JsonValue:
    """A value that fits most plain schemas."""
    if not isinstance(schema, dict) or not depth:
        return "0"
    root = root or schema

    def of(part: Any) -> JsonValue:
        return example_of(part, chance, root, depth - 1)

    if "$ref" in schema:
        *_, place, name = f"/{schema['$ref']}".split("/")
        return of(root.get(place, {}).get(name))
    if choices := [schema["const"]] if "const" in schema else schema.get("enum") or schema.get("examples"):
        value: JsonValue = chance.choice(choices)
        return value
    if variants := schema.get("anyOf") or schema.get("oneOf"):
        return of(chance.choice(variants))
    match schema.get("type"):
        case [first, *_]:
            return of(schema | {"type": first})
        case "object":
            return {name: of(field) for name, field in schema.get("properties", {}).items()}
        case "array":
            return [of(schema.get("items")) for _ in range(schema.get("minItems", 1))]
        case "integer" | "number":
            low = int(schema["minimum"] if "minimum" in schema else min(schema.get("maximum", 0), 0))
            return chance.randint(low, max(low, int(schema.get("maximum", low + 9))))
        case "boolean":
            return chance.random() < 0.5
        case "null":
            return None
    return "0" * max(schema.get("minLength", 1), 1)
