"""A project's folder as one archive, for workers that share no disk with the host."""

import io
import os
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path

from trinity.core.errors import BadInput
from trinity.ledger.run import stages_in
from trinity.ledger.seals import HEAD_FILE

MAX_BYTES, MAX_FILES = 200_000_000, 20_000


def pack(folder: Path, left_out: Collection[Path]) -> bytes:
    """Zip the folder, leaving out hidden files (which often hold keys), runs and virtual environments."""
    size, packed = 0, io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for count, file in enumerate(_files(folder, {each.resolve() for each in left_out}), 1):
            if (size := size + file.stat().st_size) > MAX_BYTES or count > MAX_FILES:
                raise BadInput(
                    f"{folder} is too large to send to Dask workers: the limits are {MAX_BYTES // 10**6} MB and "
                    f"{MAX_FILES:,} files. Move out what the drivers do not read, or put large data on the workers "
                    "and name it by its absolute path."
                )
            archive.write(file, file.relative_to(folder))
    return packed.getvalue()


def unpack(data: bytes, folder: Path) -> None:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for entry in archive.infolist():
            Path(archive.extract(entry, folder)).chmod(entry.external_attr >> 16 & 0o700 | 0o600)


def _files(folder: Path, left_out: Collection[Path]) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if _is_sent(Path(parent, name), left_out)]
        yield from (Path(parent, name) for name in files if name[0] != "." and Path(parent, name).is_file())


def _is_sent(folder: Path, left_out: Collection[Path]) -> bool:
    made = folder.name[0] == "." or folder.name == "__pycache__" or (folder / "pyvenv.cfg").exists()
    a_run = (folder / ".lock").exists() or any((folder / stage / HEAD_FILE).exists() for stage in stages_in(folder))
    return not (made or a_run or folder.resolve() in left_out)
