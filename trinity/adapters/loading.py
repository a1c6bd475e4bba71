"""Finding a driver's code, and reading its options. This runs in a worker, since the host never imports a driver."""

import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from trinity.core.data import Record
from trinity.core.errors import BadInput
from trinity.core.text import one_line, root_errors

R = TypeVar("R", bound=Record)

ENTRY_POINTS = "trinity.drivers"
#: For each built-in driver, where it is in `builtin/`, and the packages that its catalogue needs if it has one.
BUILT_IN: dict[str, tuple[str, tuple[str, ...]]] = {
    "minigrid": ("babyai:BabyAI", ("minigrid",)),
    "textarena": ("arena:TextArena", ("textarena",)),
    "reasoning-gym": ("reasoning:ReasoningGym", ("reasoning_gym",)),
    "miniwob": ("web:MiniWoB", ("miniwob", "playwright")),
    "gymnasium": ("gym:Gymnasium", ()),
    "dataset": ("dataset:DataSet", ()),
    "written": ("written:WrittenDriver", ()),
    "command": ("program:Program", ()),
    "agent": ("agent:create_driver", ()),
}
_IMPORT_PATH = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")


def installed_drivers() -> list[str]:
    """The names of the installed drivers that may have a catalogue."""
    built_in = [name for name, (_, needs) in BUILT_IN.items() if needs and all(map(importlib.util.find_spec, needs))]
    return [*built_in, *sorted(entry_points(group=ENTRY_POINTS).names)]


def load_driver(name: str, folder: Path) -> object:
    """Load what a task's `driver` names: a module, or a function or class in one."""
    if name in BUILT_IN:
        return _load_built_in(name)
    if split_reference(name)[0].endswith(".py"):
        return load_user_code(name, folder)
    if name in (installed := entry_points(group=ENTRY_POINTS)).names:
        return installed[name].load()
    if found := load_user_code(name, folder):
        return found
    known = ", ".join([*BUILT_IN, *sorted(installed.names)])
    raise BadInput(
        f'there is no driver {name!r}; use one of {known}, a file such as "./driver.py", or an importable module'
    )


def load_user_code(reference: str, folder: Path) -> object:
    """Load `file.py` or `package.module`, or the `:member` that follows. Returns None if there is no such module."""
    place, member = split_reference(reference)
    module = _load_file(folder / place) if place.endswith(".py") else _import(place, folder)
    if module and member and not hasattr(module, member):
        raise BadInput(f"{place} defines no {member}")
    return getattr(module, member) if module and member else module


def load_user_function(reference: str, if_missing: str) -> Callable[..., Any]:
    """Load a function such as "./score.py:score" from the working directory. Raises BadInput with `if_missing`."""
    if not split_reference(reference)[1] or not callable(function := load_user_code(reference, Path())):
        raise BadInput(if_missing)
    return function


def split_reference(reference: str) -> tuple[str, str]:
    """Split "file.py:member" into the file or module, and the member or ""."""
    place, _, member = reference.rpartition(":")
    return (place, member) if place and member.isidentifier() else (reference, "")


def driver_folder(reference: str, folder: Path) -> Path:
    """The folder from which a driver imports the user's other files."""
    place, _ = split_reference(reference)
    return (folder / place).resolve().parent if place.endswith(".py") else folder.resolve()


def user_sources(reference: str, folder: Path) -> dict[str, str]:
    """The text of each file that has been imported from the driver's folder, by its path from there."""
    if reference in BUILT_IN:
        return {}
    home = driver_folder(reference, folder)
    # The folder may also hold a virtual environment or a checkout of Trinity, and those are not the user's code.
    libraries = [path for path in map(Path, filter(None, sys.path)) if path != home and path.is_relative_to(home)]
    libraries.append(Path(__file__).parents[1])
    # Read `__dict__`, since a lazy module would load itself to answer for an attribute.
    namespaces = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    files = [file for names in namespaces if isinstance(file := names.get("__file__"), str)]
    return {
        file.relative_to(home).as_posix(): file.read_text("utf-8", "replace")
        for file in sorted({Path(file) for file in files if file.startswith(str(home))})
        if file.suffix == ".py" and file.is_relative_to(home) and not any(map(file.is_relative_to, libraries))
    }


def read_options(shape: type[R], options: Mapping[str, Any]) -> R:
    """Validate a built-in driver's options. Raises BadInput, naming the first option that is wrong."""
    try:
        return shape.model_validate(options)
    except ValidationError as error:
        first = root_errors(error)[0]
        fixes = {"missing": "is missing; add it", "extra_forbidden": f"is unknown; use {', '.join(shape.model_fields)}"}
        raise BadInput(
            f"options.{first['loc'][0]}: {fixes.get(first['type'], first['msg'].removeprefix('Value error, '))}"
        ) from None


def docstring_summary(*documented: object) -> str:
    """A description for a catalogue, made of the first paragraph of prose in each object's docstring."""
    texts = [inspect.cleandoc(each.__doc__ or "").split("\n\n") for each in documented]
    firsts = [next((part for part in parts if not part.startswith("#")), "") for parts in texts]
    return ". ".join(one_line(part).rstrip(".") for part in firsts if part.strip())[:500]


def _load_built_in(name: str) -> object:
    module, member = split_reference(BUILT_IN[name][0])
    try:
        return getattr(importlib.import_module(f"trinity.adapters.builtin.{module}"), member)
    except ModuleNotFoundError as error:
        extra = "web" if name == "miniwob" else "envs"
        raise BadInput(f"the package {error.name} is not installed; install it, or Trinity's `{extra}` extra") from None


def _load_file(path: Path) -> object:
    path = path.resolve()
    if not path.is_file():
        raise BadInput(f"there is no file {path}; a path starts from the project file's folder")
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(f"trinity_user_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import(path: str, folder: Path) -> object:
    if not _IMPORT_PATH.fullmatch(path):
        return None
    sys.path.insert(0, str(folder.resolve()))
    try:
        return importlib.import_module(path)
    except ModuleNotFoundError as error:
        if f"{path}.".startswith(f"{error.name}."):
            return None
        raise  # The module exists, and something that it imports does not.
