"""Tool calls as actions. Tools are encoded in the action schema, so modules, checks and ledgers need nothing else."""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import JsonValue

from trinity.core.data import JsonObject, Record, parse_json
from trinity.core.messages import ToolCall
from trinity.core.schemas import definitions_of, object_of, one_of, require_schema

#: The key in an action schema that says how many of its first alternatives are tools.
_TOOL_COUNT = "x-tools"


class Tool(Record):
    name: str
    description: str
    input_schema: JsonObject


def with_tools(schema: Mapping[str, Any] | None, tools: Sequence[Mapping[str, Any]]) -> JsonObject:
    """Return the schema of an action that calls one of `tools`, or else fits `schema`. Raises ValueError."""
    if not isinstance(schema, Mapping) and not (schema is None and tools):
        raise ValueError("action_schema must be a JSON Schema, as a dict; only a session with tools may leave it out")
    if schema is not None:
        require_schema({**schema}, "action_schema")
        if not tools:
            return {**schema}
    parsed = [*map(_read_tool, tools)]
    if len({tool.name for tool in parsed}) < len(parsed):
        raise ValueError("tools: two have the same name; give each its own")
    return _one_call_or(schema, parsed)


def schema_of_calls(schema: JsonObject | None, tools: Sequence[Tool]) -> JsonObject:
    """Like `with_tools`, but refuses nothing. If the tools' definitions clash, any arguments are allowed."""
    if not tools:
        return schema or {}
    try:
        return _one_call_or(schema, tools)
    except ValueError:
        return _one_call_or(schema, [tool.model_copy(update={"input_schema": {"type": "object"}}) for tool in tools])


def _one_call_or(schema: Mapping[str, Any] | None, parsed: Sequence[Tool]) -> JsonObject:
    root: dict[str, Any] = {}
    choices: list[Any] = [
        {"description": tool.description}
        | object_of(tool=one_of([tool.name]), arguments=_hoist_definitions(tool.input_schema, root))
        for tool in parsed
    ]
    choices += [] if schema is None else [_hoist_definitions(schema, root)]
    return {"anyOf": choices, _TOOL_COUNT: len(parsed), **root}


def tools_in(schema: Any) -> tuple[list[Tool], JsonObject | None]:
    """Undo `with_tools`: return the tools, and the schema of the other actions."""
    if not (count := schema.get(_TOOL_COUNT)):
        return [], schema
    root = definitions_of(schema)

    def with_definitions(part: Any) -> Any:
        return part | root if "'$ref'" in repr(part) else part

    tools = []
    for call in schema["anyOf"][:count]:
        name, arguments = call["properties"]["tool"]["enum"][0], with_definitions(call["properties"]["arguments"])
        tools.append(Tool(name=name, description=call["description"], input_schema=arguments))
    return tools, next(map(with_definitions, schema["anyOf"][count:]), None)


def action_of_call(call: ToolCall) -> JsonValue:
    """Return a tool call as an action. Arguments that are not JSON stay text."""
    try:
        return {"tool": call.name, "arguments": parse_json(call.arguments)}
    except ValueError:
        return {"tool": call.name, "arguments": call.arguments}


def reworded(schema: JsonObject, descriptions: Mapping[str, str]) -> JsonObject:
    """Return an action schema with new descriptions, which are named "tool" or "tool.argument"."""
    if not descriptions or not schema.get(_TOOL_COUNT):
        return schema
    changed: Any = copy.deepcopy(schema)
    for name, part in _described_parts(changed).items():
        part |= {"description": descriptions[name]} if name in descriptions else {}
    return dict(changed)


def reworded_tool(tool: Tool, descriptions: Mapping[str, str]) -> Tool:
    if not any(name.partition(".")[0] == tool.name for name in descriptions):
        return tool
    schema: Any = copy.deepcopy(tool.input_schema)
    for key, part in schema.get("properties", {}).items():
        if isinstance(part, dict) and (name := f"{tool.name}.{key}") in descriptions:
            part["description"] = descriptions[name]
    return Tool(name=tool.name, description=descriptions.get(tool.name, tool.description), input_schema=schema)


def descriptions_in(schema: JsonObject) -> dict[str, str]:
    """Return the description of each tool and argument in an action schema, named as for `reworded`."""
    return {name: str(part.get("description", "")) for name, part in _described_parts(schema).items()}


def _described_parts(schema: Any) -> dict[str, dict[str, Any]]:
    parts = {}
    for call in schema["anyOf"][: schema[_TOOL_COUNT]] if schema.get(_TOOL_COUNT) else ():
        parts[name := call["properties"]["tool"]["enum"][0]] = call
        arguments = call["properties"]["arguments"].get("properties", {})
        parts |= {f"{name}.{key}": part for key, part in arguments.items() if isinstance(part, dict)}
    return parts


def _read_tool(tool: Any) -> Tool:
    """Parse a tool definition in Anthropic's or OpenAI's format."""
    fields = tool.get("function", tool) if isinstance(tool, Mapping) else {}
    if not isinstance(name := fields.get("name"), str) or not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
        raise ValueError('tools: each must be a dict with a "name" of up to 64 letters, digits, _ and -')
    arguments = fields.get("input_schema", fields.get("parameters", object_of()))
    if not isinstance(arguments, dict) or arguments.get("type") != "object":
        raise ValueError(f'tools: the input_schema of {name} must have "type": "object"')
    require_schema(arguments, f"tools: the input_schema of {name}")
    return Tool(name=name, description=fields.get("description") or "", input_schema=arguments)


def _hoist_definitions(schema: Mapping[str, Any], root: dict[str, Any]) -> JsonObject:
    """Return the schema without its definitions, and add those to `root`."""
    for key, definitions in (own := definitions_of(schema)).items():
        for name, definition in definitions.items():
            if root.setdefault(key, {}).setdefault(name, definition) != definition:
                raise ValueError(f"tools: two schemas define {name} differently; rename one")
    return {key: value for key, value in schema.items() if key not in own}
