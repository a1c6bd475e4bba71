"""`trinity init`: a new project from a template."""

import os
import shlex
from importlib.resources import files
from pathlib import Path

from trinity.cli.manuals import manuals
from trinity.core.errors import BadInput


def make_project(folder: Path, template: str) -> None:
    templates = {entry.name: entry for entry in files("trinity.cli").joinpath("templates").iterdir() if entry.is_dir()}
    if template not in templates:
        raise BadInput(f"There is no template {template!r}. Use one of: {', '.join(sorted(templates))}.")
    contents = {entry.name: entry.read_bytes() for entry in templates[template].iterdir() if entry.is_file()}
    if template == "discover":
        contents |= {f"documents/{name}": data for name, data in manuals().items()}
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
