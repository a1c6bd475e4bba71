"""The installed environment packages' own documentation, as Markdown files to try `discover` on."""

import ast
import warnings
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, distribution

from trinity.core.errors import BadInput

_PACKAGES = ("minigrid", "reasoning-gym", "textarena")
_LEAST_CHARS = 150


def manuals() -> dict[str, bytes]:
    """Return files by path: each package's README, and the unchanged docstrings of each of its modules."""
    found = {}
    for package in _PACKAGES:
        try:
            installed = distribution(package)
        except PackageNotFoundError:
            continue
        found[f"{package}/README.md"] = (installed.read_text("METADATA") or "").partition("\n\n")[2].encode()
        for file in installed.files or ():
            if file.suffix == ".py" and ".." not in file.parts:
                text = "\n\n".join(_sections(file.read_binary()))
                if len(text) >= _LEAST_CHARS:
                    found[f"{package}/{'.'.join(file.with_suffix('').parts[1:])}.md"] = f"{text}\n".encode()
    if not found:
        raise BadInput("This template searches the documentation of the `envs` extra. Install that first.")
    return found


def _sections(source: bytes) -> Iterator[str]:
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
