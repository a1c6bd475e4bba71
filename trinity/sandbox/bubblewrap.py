"""The bubblewrap command line, which decides what sandboxed code can see."""

import shutil
import site
import sys
import sysconfig
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from trinity.core.errors import TrinityError
from trinity.sandbox import guest

ADVICE = """Trinity runs every module in a sandbox, and never without one. Start Docker, or on Linux use bubblewrap.
  If it is missing:  sudo apt-get install bubblewrap   (or dnf, pacman, zypper; it needs Linux)
  If it is denied:   allow unprivileged user namespaces.
    Ubuntu 24.04+:   sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
    Debian:          sudo sysctl kernel.unprivileged_userns_clone=1
    In a container:  start it with --security-opt seccomp=unconfined --security-opt apparmor=unconfined"""


def command(preload: Sequence[str]) -> list[str]:
    """Build the command. With nothing to preload, the code sees Python, numpy and Pillow, and can write nowhere.

    To preload a package it gets all installed packages and a small scratch folder. A module never gets those.
    """
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        raise TrinityError("bubblewrap is not installed.")
    python = Path(sys.executable).resolve()
    mounts, search_path = _all_packages() if preload else _module_packages()
    return [
        *(bwrap, "--unshare-all", "--as-pid-1", "--die-with-parent", "--new-session", "--cap-drop", "ALL"),
        *(word for name, value in guest.VARIABLES.items() for word in ("--setenv", name, value)),
        *_python_mounts(python),
        *mounts,
        *("--ro-bind", guest.__file__, "/guest.py"),
        *("--dev-bind", "/dev/null", "/dev/null", "--dev-bind", "/dev/urandom", "/dev/urandom"),
        *("--remount-ro", "/", "--chdir", "/"),
        *(str(python), "-S", "-B", "-P", "/guest.py", ":".join(search_path), *preload),
    ]


def _python_mounts(python: Path) -> list[str]:
    """Mount the interpreter and the libraries that it links to, and hide its installed packages."""
    prefix = Path(sys.base_prefix).resolve()
    shared = ["/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache", str(prefix / "lib"), str(python)]
    shared += [str(prefix / "lib64")]
    words = [word for path in dict.fromkeys(shared) for word in ("--ro-bind-try", path, path)]
    for folder in map(Path, site.getsitepackages([str(prefix)])):
        if folder.is_dir() and any(folder.is_relative_to(path) for path in shared):
            words += ["--tmpfs", str(folder), "--remount-ro", str(folder)]
    return words


def _module_packages() -> tuple[list[str], list[str]]:
    """The arguments that mount numpy and Pillow, and the search path inside the sandbox."""
    words = []
    for package, libraries in (("numpy", "numpy.libs"), ("PIL", "pillow.libs")):
        if (spec := find_spec(package)) and spec.origin:
            for name in (package, libraries):
                words += ["--ro-bind-try", str(Path(spec.origin).parents[1] / name), f"/packages/{name}"]
    return words, ["/packages"]


def package_folders() -> list[str]:
    """Where packages are installed."""
    listed = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
    return list(dict.fromkeys([sysconfig.get_path("purelib"), *listed]))


def _all_packages() -> tuple[list[str], list[str]]:
    folders = package_folders()
    inside = [f"/packages/{index}" for index in range(len(folders))]
    words = [word for pair in zip(folders, inside, strict=True) for word in ("--ro-bind-try", *pair)]
    return [*words, "--size", str(guest.SCRATCH_BYTES), "--tmpfs", guest.SCRATCH], inside
