"""What a user's program can rely on, as JSON: Python names and signatures, commands, flags and forms."""

import inspect

import typer

import trinity
import trinity.testing
from trinity.cli.app import app


def parameters(function):
    return [
        {"name": each.name, "kind": each.kind.name, "required": each.default is each.empty}
        for each in inspect.signature(function).parameters.values()
    ]


def python_surface():
    """The parameters of each public function, constructor and method."""
    found = {}
    for module in (trinity, trinity.testing):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = [] if inspect.isclass(value) and issubclass(value, Exception) else parameters(value)
    methods = {name: each for name, each in vars(trinity.Driver).items() if inspect.isfunction(each)}
    return found | {f"trinity.Driver.{name}": parameters(each) for name, each in methods.items() if name[0] != "_"}


def command_surface(command=None, path="trinity"):
    """The arguments and flags of each command."""
    command = command or typer.main.get_command(app)
    found = {
        path: [
            {"name": name, "kind": "KEYWORD_ONLY" if name[0] == "-" else "POSITIONAL_ONLY", "required": each.required}
            for each in command.params
            for name in each.opts
        ]
    }
    for name, child in getattr(command, "commands", {}).items():
        found |= command_surface(child, f"{path} {name}")
    return found


def form_surface():
    from trinity.flows.forms import FORMS

    return {f"form {form.fn.__name__}": parameters(form.fn) for form in FORMS}


def surface():
    return python_surface() | command_surface() | form_surface()
