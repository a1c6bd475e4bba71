"""Finding a driver's code. This runs in a worker: the host never imports a driver."""

import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, cast

from trinity.core.driver import Driver
from trinity.core.errors import BadInput

ENTRY_POINTS = "trinity.drivers"
#: Each with its module here, and the packages that its catalogue needs, if it has one.
BUILT_IN: dict[str, tuple[str, tuple[str, ...]]] = {
    "minigrid": ("babyai", ("minigrid",)),
    "textarena": ("arena", ("textarena",)),
    "reasoning-gym": ("reasoning", ("reasoning_gym",)),
    "miniwob": ("web", ("miniwob", "playwright")),
    "gymnasium": ("gym", ()),
    "dataset": ("dataset", ()),
    "command": ("program", ()),
    "agent": ("agent", ()),
}
_IMPORT_PATH = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")

Factory = Callable[[dict[str, Any]], Driver]


def installed_drivers() -> list[str]:
    """The names of the installed drivers that may have a catalogue."""
    built_in = [name for name, (_, needs) in BUILT_IN.items() if needs and all(map(importlib.util.find_spec, needs))]
    return [*built_in, *sorted(entry_points(group=ENTRY_POINTS).names)]


def load_driver(name: str, folder: Path) -> object:
    """Load a driver's module, or the function or class that follows a colon or that its entry point names."""
    if name in BUILT_IN:
        return _load_built_in(name)
    if parts_of(name)[0].endswith(".py"):
        return load_own(name, folder)
    if name in (installed := entry_points(group=ENTRY_POINTS)).names:
        return installed[name].load()
    if found := load_own(name, folder):
        return found
    known = ", ".join([*BUILT_IN, *sorted(installed.names)])
    raise BadInput(
        f'there is no driver {name!r}; use one of {known}, a file such as "./driver.py", or an importable module'
    )


def load_own(name: str, folder: Path) -> object:
    """What `file.py`, `package.module` or either with `:member` names. None if there is no such module."""
    place, member = parts_of(name)
    module = _load_file(folder / place) if place.endswith(".py") else _import(place, folder)
    if module and member and not hasattr(module, member):
        raise BadInput(f"{place} defines no {member}")
    return getattr(module, member) if module and member else module


def parts_of(name: str) -> tuple[str, str]:
    """Split a driver's name into its file or module, and its member or ""."""
    place, _, member = name.rpartition(":")
    return (place, member) if place and member.isidentifier() else (name, "")


def home_of(name: str, folder: Path) -> Path:
    """The folder from which a driver's siblings are imported."""
    place, _ = parts_of(name)
    return (folder / place).resolve().parent if place.endswith(".py") else folder.resolve()


def _import(path: str, folder: Path) -> object:
    if not _IMPORT_PATH.fullmatch(path):
        return None
    sys.path.insert(0, str(folder.resolve()))
    try:
        return importlib.import_module(path)
    except ModuleNotFoundError as error:
        if f"{path}.".startswith(f"{error.name}."):
            return None
        raise


def factory_of(loaded: object, name: str) -> Factory:
    factory: Any = getattr(loaded, "create_driver", loaded)
    if not callable(factory):
        raise BadInput(f"{name} must define create_driver(options), which returns its Driver")
    return cast(Factory, factory)


def catalogue_of(loaded: object) -> list[object]:
    """What the function `catalogue` beside its `create_driver` lists."""
    module = loaded if inspect.ismodule(loaded) else inspect.getmodule(loaded)
    return list(getattr(module, "catalogue", list)())


def own_sources(name: str, folder: Path) -> dict[str, str]:
    """The text of a driver's file and of what it has imported from beside it, by path from the driver's folder."""
    if name in BUILT_IN:
        return {}
    home = home_of(name, folder)
    # Through `__dict__`, since a lazy module would load itself to answer for an attribute.
    namespaces = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    files = {Path(file) for names in namespaces if isinstance(file := names.get("__file__"), str)}
    return {
        file.relative_to(home).as_posix(): file.read_text("utf-8", "replace")
        for file in sorted(files)
        if file.suffix == ".py" and file.is_relative_to(home) and _is_sibling(file, home)
    }


def _is_sibling(file: Path, home: Path) -> bool:
    """Whether a file is the driver's own, and not from a virtual environment or Trinity checkout in its folder."""
    libraries = [
        Path(entry) for entry in sys.path if entry and Path(entry) != home and Path(entry).is_relative_to(home)
    ]
    return not any(file.is_relative_to(library) for library in [*libraries, Path(__file__).parents[1]])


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


def _load_built_in(name: str) -> object:
    try:
        return importlib.import_module(f"trinity.adapters.builtin.{BUILT_IN[name][0]}")
    except ModuleNotFoundError as error:
        extra = "web" if name == "miniwob" else "envs"
        raise BadInput(f"the package {error.name} is not installed; install it, or Trinity's `{extra}` extra") from None
