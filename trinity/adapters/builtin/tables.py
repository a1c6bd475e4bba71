"""A data set's rows, from JSONL, CSV or Parquet as people and spreadsheets save them."""

import csv
import glob
import io
import itertools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from trinity.core.data import parse_json
from trinity.core.errors import BadInput
from trinity.core.files import json_lines, read_typed
from trinity.core.text import clip, column_name
from trinity.ledger.chain import SETTINGS

MAX_BYTES, MAX_ROWS = 200_000_000, 200_000
_SUMMARIES = ("total", "totals", "grand total", "subtotal")
_DELIMITERS, _HEADER_ROWS = ",;\t|", 30


class Row(NamedTuple):
    #: For messages.
    place: str
    #: By `column_name`.
    cells: dict[str, Any]
    #: By the names as they were written, with the empty cells too.
    written: dict[str, Any]


def read_rows(
    file: Path, needed: Collection[str], *, records: str | None = None, columns: Sequence[str] | None = None
) -> list[Row]:
    """Read the rows that are not blank. The header is found by the column names in `needed`.

    `records` names the list in a JSON object, and `columns` are those of a table that has no header.
    """
    match Path(file.name.lower().removesuffix(".gz")).suffix:
        case ".csv" | ".tsv" | ".txt":
            found = _csv(file, needed, columns)
        case ".jsonl" | ".ndjson":
            found = _jsonl(file)
        case ".json":
            found = _json(file, needed, records)
        case ".parquet":
            found = _parquet(file)
        case _:
            raise BadInput(f"{file}: a data set must be a .jsonl, .csv, .tsv or .parquet file. Save it as one.")
    rows = [*itertools.islice(found, MAX_ROWS + 1)]
    if not 0 < len(rows) <= MAX_ROWS:
        raise BadInput(f"{file}: has {f'more than {MAX_ROWS:,} rows; take a sample' if rows else 'no rows'}.")
    return rows


def require_no_summary(row: Row, text: object) -> None:
    if isinstance(text, str) and column_name(text).rstrip(":") in _SUMMARIES:
        raise BadInput(f"{row.place}: looks like a spreadsheet's summary, and not a question. Remove that row.")


def _row(place: str, names: Collection[str], values: Collection[Any]) -> Row:
    columns = [*map(column_name, names)]
    if twice := [name for name in columns if name and columns.count(name) > 1]:
        raise BadInput(f"{place}: has two columns called {twice[0]!r}. Rename one.")
    cells = (value.strip() if isinstance(value, str) else value for value in values)
    filled = {name: cell for name, cell in zip(columns, cells, strict=False) if name and cell not in ("", None)}
    return Row(place, filled, dict(zip(names, values, strict=False)))


def _jsonl(file: Path) -> Iterator[Row]:
    return (_row(place, record.keys(), record.values()) for place, record in json_lines(file, MAX_BYTES))


def _json(file: Path, needed: Collection[str], records: str | None) -> Iterator[Row]:
    """A list of rows, one row a line, or an object that holds the list."""
    try:
        whole = parse_json(read_typed(file, MAX_BYTES))
    except ValueError:
        whole = None
    if not isinstance(whole, dict) or (needed and not records and {*needed} <= {*map(column_name, whole)}):
        yield from _jsonl(file)
        return
    lists = dict(_lists_of_objects(whole))
    if (name := records or (next(iter(lists)) if len(lists) == 1 else "")) not in lists:
        known = f"one of {', '.join(lists)}" if lists else "a list of objects, but it holds none"
        raise BadInput(f"{file}: is one object. Set options.records to {clip(known, 200)}.")
    for number, record in enumerate(lists[name], 1):
        yield _row(f"{file}, item {number} of {name}", record.keys(), record.values())


def _lists_of_objects(value: dict[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    for name, each in value.items():
        if isinstance(each, dict):
            yield from ((f"{name}.{inner}", found) for inner, found in _lists_of_objects(each))
        elif each and isinstance(each, list) and all(isinstance(item, dict) for item in each):
            yield name, each


def _parquet(file: Path) -> Iterator[Row]:
    if not file.is_file() or file.stat().st_size > MAX_BYTES:
        raise BadInput(f"{file}: is missing, or larger than the limit of {MAX_BYTES:,} bytes.")
    try:
        with duckdb.connect(config=SETTINGS) as connection:
            # DuckDB takes a path as a pattern.
            rows = connection.execute("FROM read_parquet(?) LIMIT ?", [glob.escape(str(file.resolve())), MAX_ROWS + 1])
            names = [column[0] for column in rows.description]
            yield from (_row(f"{file}, row {number}", names, row) for number, row in enumerate(rows.fetchall(), 1))
    except duckdb.Error as error:
        raise BadInput(f"{file}: cannot be read as Parquet ({clip(str(error), 200)}).") from None


def _csv(file: Path, needed: Collection[str], columns: Sequence[str] | None) -> Iterator[Row]:
    csv.field_size_limit(MAX_BYTES)
    text = read_typed(file, MAX_BYTES)
    delimiter, first, header = _header(file, text, (), ()) if columns else _header(file, text, needed, ["answer"])
    first, header = (first - 1, [*columns]) if columns else (first, header)
    width = max(place for place, name in enumerate(header, 1) if name.strip())
    lines = io.StringIO(text).readlines()[first:]
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), 0
    try:
        for cells in reader:
            place, start = f"{file}, line {first + start + 1}", reader.line_num
            if "".join(cells[width:]).strip():
                raise BadInput(f"{place}: has more cells than the header. Put text that holds {delimiter!r} in quotes.")
            if "".join(cells).strip() and cells != header:
                whole = [cell.strip() for cell in [*cells, *[""] * width][:width]]
                yield _row(place, [name.strip() for name in header[:width]], whole)
    except csv.Error as error:
        raise BadInput(f"{file}, line {first + start + 1}: its quotes do not match ({error}).") from None


def _header(file: Path, text: str, needed: Collection[str], guessed: Collection[str]) -> tuple[str, int, list[str]]:
    """The delimiter, the header's line and its cells: the first line that names `needed`, or else `guessed`, or any."""
    lines = text.split("\n", _HEADER_ROWS)[:_HEADER_ROWS]
    splits = [
        (delimiter, number, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        for (number, line), delimiter in itertools.product(enumerate(lines, 1), _DELIMITERS)
    ]
    for found in splits:
        if {*(needed or guessed)} <= {*map(column_name, found[2])} and (needed or (guessed and len(found[2]) > 1)):
            return found
    if not needed and (filled := [each for each in splits if "".join(each[2]).strip(_DELIMITERS + " ")]):
        return max((each for each in filled if each[1] == filled[0][1]), key=lambda each: len(each[2]))
    if not needed:
        raise BadInput(f"{file}: has no rows.")
    first = clip(next((line for line in lines if line.strip()), ""), 100)
    raise BadInput(
        f"{file}: none of its first lines names the columns {', '.join(needed)}; the first is {first!r}. Name your "
        'columns in the task\'s options, such as question = "prompt". With no header, list them in options.columns.'
    )
