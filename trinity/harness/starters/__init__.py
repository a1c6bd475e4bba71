"""Ready-made modules that an author may add to a harness.

Each file here is the source of one module, and `catalogue.toml` holds its other fields. A module's id is a hash of its
source, so any edit to one of these files makes a different module.
"""

import ast
import tomllib
from functools import cache
from importlib.resources import files

from pydantic import JsonValue

from trinity.core.data import Record
from trinity.harness.module import Module


class Starter(Record):
    #: The module, with its default parameters.
    module: Module
    #: The values that are worth trying for each parameter. The first is the default.
    choices: dict[str, list[JsonValue]]


@cache
def starters() -> tuple[Starter, ...]:
    folder, found = files(__name__), []
    for name, table in tomllib.loads(folder.joinpath("catalogue.toml").read_text()).items():
        source, choices = folder.joinpath(f"{name}.py").read_text(), table.pop("choices", {})
        defaults = {parameter: values[0] for parameter, values in choices.items()}
        description = ast.get_docstring(ast.parse(source)) or ""
        module = Module(id=name, description=description, source=source, parameters=defaults, **table)
        found.append(Starter(module=module, choices=choices))
    return tuple(found)
