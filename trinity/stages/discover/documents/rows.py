"""Cutting a data file into rows, whatever its layout. What a row means is left to a converter."""

import contextlib
import csv
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from pydantic_core import from_json

from trinity.adapters.builtin.tables import json_value, read_rows
from trinity.core.data import compact
from trinity.stages.discover.documents.reader import ROWS_BYTES, WHOLE_FORMATS

#: A list or an object with fewer entries is taken to be part of a row.
_LEAST_ROWS = 20

#: Rows, each with its position or its id.
KeyedRows = list[tuple[int | str, Any]]


def rows_as_text(file: Path, suffix: str) -> str:
    """Return a JSON list of keys and rows. Of a large file, it holds the first rows."""
    lines, size = [], 0
    for key, row in _rows(file, suffix):
        lines.append(compact([key, json_value(row)]))
        if (size := size + len(lines[-1])) > ROWS_BYTES:
            break
    return f"[{','.join(lines)}]"


def _rows(file: Path, suffix: str) -> KeyedRows:
    if suffix in WHOLE_FORMATS:
        return [*enumerate(row.written for row in read_rows(file.rename(file.with_suffix(suffix))))]
    data = file.read_bytes()
    data = zlib.decompressobj(wbits=31).decompress(data, ROWS_BYTES) if suffix.endswith(".gz") else data
    rows = _parse(data.decode("utf-8-sig", "replace"), suffix.removesuffix(".gz"))
    return rows[:-1] if len(data) >= ROWS_BYTES else rows  # The cut may have gone through the last row.


def _parse(text: str, suffix: str) -> KeyedRows:
    lines = text.rstrip("\r\n").replace("\r\n", "\n").split("\n")
    if suffix in (".csv", ".tsv"):
        csv.field_size_limit(ROWS_BYTES)
        delimiter = next((each for each in ("\t,;" if suffix == ".tsv" else ",;\t") if each in lines[0]), ",")
        # Many files of tab-separated text do not treat quotation marks as special.
        with contextlib.suppress(csv.Error):
            return [*enumerate(csv.reader(io.StringIO(text), delimiter=delimiter, strict=delimiter == "\t"))]
        return [*enumerate(line.split(delimiter) for line in lines)]
    if suffix == ".xml":
        longest = max(ElementTree.fromstring(text).iter(), key=len)
        return [*enumerate(ElementTree.tostring(each, "unicode") for each in longest)]
    if "json" not in suffix:
        return [*enumerate(lines)]
    rows: KeyedRows = []
    for number, line in enumerate(filter(str.strip, lines)):
        with contextlib.suppress(ValueError):
            rows.append((number, from_json(line)))
    if len(lines) > 1 and rows and rows[0][0] == 0:  # Files named .json often have one value on each line.
        return rows
    found = dict(_collections(whole := from_json(text, allow_partial=True), ""))
    if len(found) > 1:
        return [(f"{path}{key}", row) for path, own in found.items() for key, row in own]
    return next(iter(found.values()), [(0, whole)])


def _collections(value: Any, path: str) -> Iterator[tuple[str, KeyedRows]]:
    """Yield each long list or large object in a JSON value, with the keys that lead to it."""
    if isinstance(value, list | dict):
        entries: KeyedRows = [*(value.items() if isinstance(value, dict) else enumerate(value))]
        if len(entries) >= _LEAST_ROWS:
            yield path, entries
        else:
            yield from (found for key, inner in entries for found in _collections(inner, f"{path}{key}/"))
