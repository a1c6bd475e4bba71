"""Finding the data files that a benchmark's documents lead to, and reading their rows and images."""

import contextlib
import functools
import html
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urljoin

from pydantic import Field

from trinity.core.data import Record, compact, digest, interleave, legible, parse_json, sha256
from trinity.core.text import clip
from trinity.ledger.records.discovery import DATA_FOLDER
from trinity.stages.discover.backends import MAX_PLACE_CHARS, files_in
from trinity.stages.discover.documents.passages import Passage
from trinity.stages.discover.documents.reader import ROWS_BYTES, ROWS_LABEL, WHOLE_FORMATS, Document, Unreadable
from trinity.stages.discover.names import name_key
from trinity.stages.discover.sources import Sources

_SUFFIX = re.compile(r"\.((jsonl?|ndjson|csv|tsv|txt|lst|labels?|xml)(\.gz)?|parquet|xlsx)$", re.I)
_IMAGE = re.compile(r"\.(png|jpe?g|gif|webp|bmp)$", re.I)
_LINK = re.compile(r"""(?:href=["']?|\]\(|(?=https?://))([^\s"'<>()]+)""")
#: How many files are named in a prompt, how many of them with sample rows, and how many a pattern reads.
_LISTED, _SAMPLED, _PATTERN_FILES = 150, 16, 1000
#: A folder with this many files of one kind is offered as a pattern too. With the second, only as a pattern.
_SEVERAL, _VERY_MANY = 4, 100
_ROW_CHARS, _TEXT_CHARS, _FEW_VALUES, _WHOLE_BYTES = 1500, 400, 40, 200_000_000

#: A file's rows, by position or id.
RowsByKey = dict[int | str, Any]


class DataListing(Record):
    """What the author is shown of the means to run a benchmark's tasks."""

    #: The lines that describe each file or pattern.
    files: dict[str, list[str]] = Field(default_factory=dict)
    #: A line for each folder of images.
    images: tuple[str, ...] = ()
    #: By task, a line for each catalogue entry of its name. Were it not recorded, a new driver would change the prompt.
    offers: dict[str, list[str]] = Field(default_factory=dict)
    #: The hashes of the sample rows.
    shown: tuple[str, ...] = ()


class DataFiles:
    def __init__(self, sources: Sources) -> None:
        self._sources, self._folder = sources, sources.folder
        self._downloads: dict[str, bytes] = {}

    async def listing(self, passages: Sequence[Passage], homes: Sequence[str], names: Sequence[str]) -> DataListing:
        """List the files that `passages` name or that lie beside the documents at `homes`, the likeliest first."""
        text = " ".join(passage.text for passage in passages)
        near = self._near(text, homes) if self._folder else self._linked(passages)
        places, keys = [place for place in near if _SUFFIX.search(place)], [*filter(None, map(name_key, names))]
        kinds = Counter(map(_pattern_of, places))

        def rank(place: str) -> tuple[bool, bool, int]:
            path = PurePosixPath(place)
            is_named = path.name in text or any(key in name_key(path.stem) for key in keys)
            return not is_named, not re.search("test|dev|val", place), len(path.parts)

        places = [place for place in places if kinds[_pattern_of(place)] < _VERY_MANY or not rank(place)[0]]
        places += [pattern for pattern, count in kinds.items() if count >= _SEVERAL and self._folder]
        places = sorted(places, key=rank)[:_LISTED]
        # The first files of every folder get their sample before the later ones of any, which tend to be alike.
        turns = defaultdict[str, Any](itertools.count)
        sampled = sorted(places, key=lambda place: next(turns[_pattern_of(place)]) // 2)[:_SAMPLED]
        files, shown = {place: list[str]() for place in sorted(places)}, []
        for place in sampled:
            for file in self._matches(place)[:2]:
                try:
                    rows = (await self._read(file))[1]
                except Unreadable as problem:
                    files[place].append(f"It {problem}.")
                else:
                    files[place] += [f"{file} has {len(rows):,} rows.", *_describe(rows)]
                    shown += [digest(rows[key]) for key in _sample_keys(rows) if len(compact(rows[key])) > _FEW_VALUES]
        images = {_pattern_of(place): place for place in near if _IMAGE.search(place)}
        return DataListing(files=files, images=(*images.values(),)[:_SAMPLED], shown=(*shown,))

    async def names_near(self, passages: Sequence[Passage]) -> DataListing:
        """List the files without their rows, from each folder in turn. A file may be all that names its task."""
        homes, by_kind = [passage.place for passage in passages], defaultdict(list)
        for place in filter(_SUFFIX.search, self._near("", homes) if self._folder else self._linked(passages)):
            by_kind[_pattern_of(place)].append(place)
        places = interleave(*(own for own in by_kind.values() if len(own) < _VERY_MANY))[: 2 * _LISTED]
        return DataListing(files={place: [] for place in sorted(places)})

    async def unseen_rows(self, place: str, listing: DataListing) -> tuple[str, RowsByKey]:
        """Return the hash of a file or pattern, and its rows without any that a listing shows. Raises Unreadable."""
        hashes, unseen, size, shown = [], RowsByKey(), 0, {*listing.shown}
        for file in self._matches(place):
            data, rows = await self._read(file)
            hashes.append(sha256(data))
            sample = _sample_keys(rows) if len(rows) > 1 else ()
            prefix = f"{PurePosixPath(file).name}/" if file != place else ""
            kept = ((key, row) for key, row in rows.items() if key not in sample and digest(row) not in shown)
            unseen |= {f"{prefix}{key}" if prefix else key: row for key, row in kept}
            if (size := size + len(data)) > ROWS_BYTES:
                break
        return hashes[0] if len(hashes) == 1 else digest(hashes), unseen

    async def image(self, name: str, place: str) -> bytes:
        """Return the image that a row of the data file at `place` names. Raises Unreadable."""
        if not self._folder:
            # A converter could otherwise have the host fetch any address that it likes.
            if name.encode() not in self._downloads[place].replace(b"\\/", b"/"):
                raise Unreadable("is not named in the data file")
            return (await self._sources.fetcher.fetch(urljoin(place, name))).data
        ending = "/" + re.sub(r"^[./]*/", "", name.replace("\\", "/"))
        found = [each for each in self._images[PurePosixPath(ending).name] if f"/{each}".endswith(ending)]
        found = [each for each in found if _top(each) == _top(place)] or found
        beside = f"{PurePosixPath(place).parent}{ending}"
        if beside not in found and len(found) != 1:
            raise Unreadable(f"matches {len(found)} of the folder's images")
        return self._open(beside if beside in found else found[0], ROWS_BYTES)

    @functools.cached_property
    def _files(self) -> list[str]:
        assert self._folder
        return [file for file in files_in(self._folder) if file.isprintable() and _top(file) != DATA_FOLDER]

    @functools.cached_property
    def _images(self) -> dict[str, list[str]]:
        by_name = defaultdict(list)
        for file in filter(_IMAGE.search, self._files):
            by_name[PurePosixPath(file).name].append(file)
        return by_name

    def _near(self, text: str, homes: Sequence[str]) -> list[str]:
        """Return the files that share a top folder with a document, and others whose folder and name `text` holds."""
        tops = {*map(_top, homes)}
        return [file for file in self._files if tops & {"", _top(file)} or "/".join(file.split("/")[-2:]) in text]

    def _linked(self, passages: Sequence[Passage]) -> list[str]:
        links = []
        for place, page in map(self._sources.page, dict.fromkeys(passage.source for passage in passages)):
            for link in _LINK.findall(page):
                with contextlib.suppress(ValueError):
                    links.append(urljoin(place, html.unescape(link).rstrip(".,;")))
        return [link for link in dict.fromkeys(links) if len(link) <= MAX_PLACE_CHARS and not _IMAGE.search(link)]

    def _matches(self, place: str) -> list[str]:
        if not self._folder or place != _pattern_of(place):
            return [place]
        return [file for file in self._files if _pattern_of(file) == place][:_PATTERN_FILES]

    def _open(self, place: str, most: int) -> bytes:
        assert self._folder
        # A link in a stranger's repository could lead to any of the user's files.
        if not ((file := (self._folder / place).resolve()).is_relative_to(self._folder.resolve()) and file.is_file()):
            raise Unreadable("is not a plain file inside discover.folder")
        try:
            with file.open("rb") as stream:
                return stream.read(most)
        except OSError as error:
            raise Unreadable(f"cannot be opened ({error.strerror})") from None

    async def _read(self, place: str) -> tuple[bytes, RowsByKey]:
        suffix = _SUFFIX.search(place)[0].lower()  # type: ignore[index]
        if self._folder:
            data = self._open(place, _WHOLE_BYTES if suffix in WHOLE_FORMATS else ROWS_BYTES)
        elif (data := self._downloads.get(place, b"")) == b"":
            data = self._downloads[place] = (await self._sources.fetcher.fetch(place)).data
        read = await self._sources.reader.read(Document(data=data, label=ROWS_LABEL + suffix, place=place))
        return data, dict(parse_json(read.text))


def _top(place: str) -> str:
    return place.split("/")[0] if "/" in place else ""


def _pattern_of(place: str) -> str:
    """Return the pattern for all files of this kind in this folder, such as "data/*.json"."""
    return re.sub(r"[^/]*?(?=(\.\w+)(\.gz)?$)", "*", place, count=1)


def _sample_keys(rows: RowsByKey) -> list[int | str]:
    keys = [*rows]
    return [*dict.fromkeys([*keys[:3], *keys[len(keys) // 2 :][:1], *keys[-1:]])]


def _describe(rows: RowsByKey) -> list[str]:
    """Return lines that show the sample rows, and the values of each field that has few, such as a subject."""
    lines = [f"{legible(key)}: {clip(legible(_shortened(rows[key])), _ROW_CHARS)}" for key in _sample_keys(rows)]
    fields = defaultdict[object, Counter[object]](Counter)
    for row in rows.values():
        for name, cell in row.items() if isinstance(row, dict) else enumerate(row if isinstance(row, list) else [row]):
            fields[name][clip(str(cell), 2 * _FEW_VALUES)] += 1
    few = {name: counts for name, counts in fields.items() if len(counts) <= min(_FEW_VALUES, counts.total() // 10)}
    counted = (f"Values of {legible(name)}: {legible(dict(counts))}" for name, counts in few.items())
    return [*lines, *(clip(line, _ROW_CHARS) for line in itertools.islice(counted, 8))]


def _shortened(value: Any) -> Any:
    """Cut the middle out of long texts and the end off long lists, so that every field of a row is seen."""
    if isinstance(value, dict):
        return {name: _shortened(each) for name, each in value.items()}
    if isinstance(value, list):
        return [*map(_shortened, value[:12]), *["[...]"] * (len(value) > 12)]
    return clip(value, _TEXT_CHARS) if isinstance(value, str) else value
