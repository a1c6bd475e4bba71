"""Write docs/settings.md and docs/commands.md from the code: python scripts/reference.py

A setting is described by the docstring under its field, or by the field's `description`. The docstrings are read here
and not by pydantic, so they cost a command nothing and reach no schema. A command is described by its `--help`.
"""

import ast
import inspect
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from trinity.adapters.builtin import agent, gym, items, program, web
from trinity.adapters.loading import BUILT_IN
from trinity.cli.app import app
from trinity.config import Section
from trinity.config.project import Project
from trinity.stages.traffic.rounds import TrafficOptions

ROOT = Path(__file__).parents[1]
NOTICE = "<!-- Written by scripts/reference.py. Edit the code, and run that. -->"
#: The other built-in drivers pass their options on to their environment, as their module's docstring says.
OPTIONS = {
    "agent": agent.AgentOptions,
    "traffic": TrafficOptions,
    "dataset": items.DataSetOptions,
    "gymnasium": gym.GymOptions,
    "miniwob": web.WebOptions,
    "command": program.ProgramOptions,
}
#: The loader merges these tables into the others, so no field describes them.
EMBEDDED = (
    "Settings under `[embedded.agent]`, `[embedded.authoring]` and `[embedded.discover]`, and tasks' options under "
    "`[embedded.options]`, apply only while the embedded model has the role that they concern."
)


class Undescribed(Exception):
    """Something that users can set has no description."""


def described(name: str, text: str | None) -> str:
    if not (text or "").strip():
        raise Undescribed(f"{name} has no description. Give it a docstring, or a help text.")
    return " ".join(text.split())


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def descriptions(kind: type[BaseModel]) -> dict[str, str]:
    body = ast.parse(inspect.getsource(kind).strip()).body[0].body
    docstrings = {
        field.target.id: below.value.value
        for field, below in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }
    return {
        name: described(f"{kind.__name__}.{name}", field.description or docstrings.get(name))
        for name, field in kind.model_fields.items()
        if (kind, name) != (Project, "given")  # Commands fill it in, and a project file may not.
    }


def parts_of(annotation: Any) -> Iterator[Any]:
    """A type, and all those inside it."""
    yield annotation
    for part in get_args(annotation):
        yield from parts_of(part)


def choices_of(annotation: Any) -> list[Any]:
    return [choice for part in parts_of(annotation) if get_origin(part) is Literal for choice in get_args(part)]


def setting_row(name: str, field: FieldInfo, text: str) -> list[str]:
    choices = [f"`{choice}`" for choice in choices_of(field.annotation)]
    if len(choices) > 1 and get_origin(field.annotation) is not dict:
        text += f" Choices: {', '.join(choices)}."
    if field.is_required():
        return [f"`{name}`", "required", text]
    default = field.get_default(call_default_factory=True)
    if default in (None, "", (), {}) or isinstance(default, Section):
        return [f"`{name}`", "", text]
    return [f"`{name}`", f"`{json.dumps(round(default, 4) if isinstance(default, float) else default)}`", text]


def settings_of(kind: type[BaseModel], path: str, shown: set[type]) -> Iterator[str]:
    """The table of one class's settings, and then a section for each class inside it that is not yet shown."""
    rows, sections = [], []
    for name, text in descriptions(kind).items():
        field = kind.model_fields[name]
        parts = list(parts_of(field.annotation))
        inner = next((part for part in parts if inspect.isclass(part) and issubclass(part, Section)), None)
        if inner is None or inner in shown:
            rows.append(setting_row(name, field, text))
            continue
        shown.add(inner)
        below = f"{path}{name}.NAME" if dict in map(get_origin, parts) else f"{path}{name}"
        heading = f"[[{below}]]" if get_origin(field.annotation) is tuple else f"[{below}]"
        sections += [f"{'###' if path else '##'} `{heading}`", text, *settings_of(inner, f"{below}.", shown)]
    yield table(["setting", "default", "meaning"], rows)
    yield from sections


def drivers() -> Iterator[str]:
    yield "## Built-in drivers"
    yield "A task names one as its `driver`, and gives these as its `options`."
    for name in OPTIONS | BUILT_IN:
        yield f"### `{name}` driver"
        if name in OPTIONS:
            yield described(name, OPTIONS[name].__doc__)
            yield from settings_of(OPTIONS[name], "", set())
        else:
            file = ROOT / "trinity/adapters/builtin" / f"{BUILT_IN[name][0].partition(':')[0]}.py"
            summary = (ast.get_docstring(ast.parse(file.read_text())) or "").partition("\n\n")[0]
            yield described(f"The options of {name}", summary if "Options:" in summary else None)


def settings_page() -> Iterator[str]:
    yield from ("# Settings", NOTICE, Project.__doc__, EMBEDDED)
    yield from settings_of(Project, "", set())
    yield from drivers()


def commands_of(group: Any, path: str) -> Iterator[tuple[str, Any]]:
    for name, command in group.commands.items():
        described(f"{path} {name}", command.help)
        if hasattr(command, "commands"):
            yield from commands_of(command, f"{path} {name}")
        else:
            yield f"{path} {name}", command


def spelling(parameter: Any) -> str:
    """An argument or a flag as it is typed."""
    if parameter.param_type_name == "argument":
        return parameter.metavar
    if parameter.is_flag:
        return parameter.opts[0]
    choices = "|".join(choices_of(parameter.type_descriptor.annotation))
    return f"{parameter.opts[0]} {parameter.metavar or choices or 'N'}"


def commands_page() -> Iterator[str]:
    """Each command, with those of its arguments and flags that no earlier one has explained."""
    root = typer.main.get_command(app)
    yield from ("# Commands", NOTICE, "An argument or a flag is explained at the first command that takes it.")
    yield root.epilog
    explained, headings = set(), {}
    for name, command in commands_of(root, "trinity"):
        # Both leaders of a team have the same commands, which stand under one heading.
        headings.setdefault(inspect.unwrap(command.callback).__code__, (command, []))[1].append(f"`{name}`")
    for command, names in headings.values():
        usage, lines = [], []
        for each in (each for each in command.params if not each.hidden):
            typed, text = spelling(each), described(f"{names[0]} {each.name}", each.help)
            usage.append(typed if each.required or typed.startswith("[") else f"[{typed}]")
            default = "" if each.default is None or each.default is False else f" Default: `{each.default}`."
            if (line := f"- `{typed.strip('[]')}`: {text}{default}") not in explained:
                explained.add(line)
                lines.append(line)
        yield f"## {' and '.join(names)}"
        yield f"`{' '.join(usage)}`"
        yield described(names[0], command.help)
        yield from ["\n".join(lines)] if lines else []


def pages() -> dict[Path, str]:
    made = {"settings.md": settings_page(), "commands.md": commands_page()}
    return {ROOT / "docs" / name: "\n\n".join(paragraphs) + "\n" for name, paragraphs in made.items()}


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text)
