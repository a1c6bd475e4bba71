"""The starter modules that any author may pick and parameterise."""

import ast
import tomllib
from functools import cache
from importlib.resources import files

from pydantic import JsonValue

from trinity.core.data import Record
from trinity.harness.module import Module


class Starter(Record):
    #: With its default parameters.
    module: Module
    choices: dict[str, list[JsonValue]]


@cache
def starters() -> tuple[Starter, ...]:
    folder, found = files("trinity.harness.starters"), []
    for name, table in tomllib.loads(folder.joinpath("catalogue.toml").read_text()).items():
        source, choices = folder.joinpath(f"{name}.py").read_text(), table.pop("choices", {})
        defaults = {parameter: values[0] for parameter, values in choices.items()}
        description = ast.get_docstring(ast.parse(source)) or ""
        module = Module(id=name, description=description, source=source, parameters=defaults, **table)
        found.append(Starter(module=module, choices=choices))
    return tuple(found)
