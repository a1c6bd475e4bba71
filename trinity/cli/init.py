"""`trinity init`: a new project from a template."""

import ast
import os
import shlex
import warnings
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, distribution
from importlib.resources import files
from pathlib import Path

from trinity.core.errors import BadInput

_ENVIRONMENT_PACKAGES = ("minigrid", "reasoning-gym", "textarena")
_MIN_DOCUMENT_CHARS = 150


def make_project(folder: Path, template: str) -> None:
    templates = {entry.name: entry for entry in files("trinity.cli").joinpath("templates").iterdir() if entry.is_dir()}
    if template not in templates:
        raise BadInput(f"There is no template {template!r}. Use one of: {', '.join(sorted(templates))}.")
    contents = {entry.name: entry.read_bytes() for entry in templates[template].iterdir() if entry.is_file()}
    if template == "discover":
        contents |= {f"documents/{name}": data for name, data in _environment_manuals().items()}
    if taken := [name for name in contents if os.path.lexists(folder / name)]:
        raise BadInput(f"{folder / taken[0]} already exists, and is left as it is. Choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"{folder}: cannot be made ({error.strerror}). Choose another folder.") from None
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    print(f"Made {folder}. Run it with:\n  {shlex.join(['trinity', 'run', str(folder), '--out', str(folder / 'run')])}")


def _environment_manuals() -> dict[str, bytes]:
    """Documents to try `discover` on, by path: each environment package's README, and its modules' docstrings."""
    found = {}
    for package in _ENVIRONMENT_PACKAGES:
        try:
            installed = distribution(package)
        except PackageNotFoundError:
            continue
        found[f"{package}/README.md"] = (installed.read_text("METADATA") or "").partition("\n\n")[2].encode()
        for file in installed.files or ():
            if file.suffix == ".py" and ".." not in file.parts:
                text = "\n\n".join(_docstrings_in(file.read_binary()))
                if len(text) >= _MIN_DOCUMENT_CHARS:
                    found[f"{package}/{'.'.join(file.with_suffix('').parts[1:])}.md"] = f"{text}\n".encode()
    if not found:
        raise BadInput("This template searches the documentation of the `envs` extra. Install that first.")
    return found


def _docstrings_in(source: bytes) -> Iterator[str]:
    """The paragraphs of a module's document: its docstring, then those of each class and its public methods."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(source)
    except SyntaxError:
        return  # It was written for a later Python.
    if text := ast.get_docstring(module):
        yield text
    for node in module.body:
        if isinstance(node, ast.ClassDef):
            methods = [each for each in node.body if isinstance(each, ast.FunctionDef)]
            public = [each for each in methods if not each.name.startswith("_") or each.name.endswith("__")]
            texts = [
                ast.get_docstring(node),
                *(f"{each.name}: {text}" for each in public if (text := ast.get_docstring(each))),
            ]
            if any(texts):
                yield from (f"# {node.name}", *filter(None, texts))
