"""The one reader of data sets and agents' cases: CSV, JSON, Parquet and workbooks, as people and programs save them."""

import csv
import functools
import glob
import io
import itertools
import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from trinity.adapters.builtin.headers import PREVIEW_ROWS, Header, Preview, first_row, guessed_header, named_header
from trinity.core.data import DUCKDB_OFFLINE, parse_json
from trinity.core.driver import data_url
from trinity.core.errors import BadInput
from trinity.core.files import read_text_file
from trinity.core.text import clip, column_name

MAX_BYTES, MAX_ROWS = 200_000_000, 200_000
_SUMMARIES = ("total", "totals", "grand total", "subtotal")
_DELIMITERS = ",;\t|"
_PAIR = ("question", "answer")
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")


class Row(NamedTuple):
    #: Its file and line, for messages.
    place: str
    #: The cells that are not empty, by `column_name`.
    cells: dict[str, Any]
    #: All cells, by the names as the file spells them.
    written: dict[str, Any]


def read_rows(
    file: Path, needed: Collection[str] = (), *, records: str | None = None, columns: Sequence[str] | None = None
) -> list[Row]:
    """Read the rows that are not blank. The header is found by the column names in `needed`, if there are any.

    `records` names the list in a JSON object or the sheet in a workbook. `columns` are those of a table with no header.
    """
    match Path(file.name.lower().removesuffix(".gz")).suffix:
        case ".csv" | ".tsv" | ".txt":
            found = _csv(file, needed, columns)
        case ".json" | ".jsonl" | ".ndjson":
            found = _json(file, needed, records, columns)
        case ".parquet":
            found = _parquet(file)
        case ".xlsx" | ".xlsm":
            found = _workbook(file, needed, records, columns)
        case _:
            raise BadInput(f"{file}: must be a .jsonl, .json, .csv, .tsv, .xlsx or .parquet file. Save it as one.")
    rows = [*itertools.islice(found, MAX_ROWS + 1)]
    if not 0 < len(rows) <= MAX_ROWS:
        raise BadInput(f"{file}: has {f'more than {MAX_ROWS:,} rows; take a sample' if rows else 'no rows'}.")
    _require_no_units(rows[0], rows[1:PREVIEW_ROWS])
    return rows


def json_value(cell: Any) -> Any:
    """A cell as JSON can hold it. Raises ValueError for bytes that are not an image."""
    match cell:
        case str() | int() | None:
            return cell
        case float():
            return None if math.isnan(cell) else cell if math.isfinite(cell) else str(cell)
        case dict():
            return {str(name): json_value(each) for name, each in cell.items()}
        case list() | tuple():
            return [*map(json_value, cell)]
        case Decimal() if cell.as_tuple().exponent == 0:
            return int(cell)
        case Decimal() if Decimal(str(float(cell))) == cell:
            return float(cell)
        case bytes():
            return data_url(cell)
    return str(cell)


def require_no_summary(row: Row, question: str | None = None) -> None:
    """Raise BadInput for a row of totals, which has a word such as "Total" as its question or first cell."""
    text = question or next(iter(row.cells.values()), None)
    if isinstance(text, str) and column_name(text).rstrip(":") in _SUMMARIES:
        raise BadInput(f"{row.place}: looks like a spreadsheet's summary, and not a question. Remove that row.")


def _require_no_units(first: Row, others: Sequence[Row]) -> None:
    """Raise BadInput for a row of units: it has no digits, and fills only columns in which the others have numbers."""
    if (
        len(others) > 2
        and 0 < len(first.cells) < min(len(row.cells) for row in others)
        and all(isinstance(cell, str) and not re.search(r"\d", cell) for cell in first.cells.values())
        and all(_NUMBER.fullmatch(str(row.cells.get(name))) for name in first.cells for row in others)
    ):
        raise BadInput(f"{first.place}: looks like a row of units, and not a question. Remove that row.")


def _row(place: str, names: Iterable[str], values: Collection[Any]) -> Row:
    columns = _column_names(names := tuple(names))
    if len({*columns}) < len(columns) and (twice := [name for name in columns if name and columns.count(name) > 1]):
        raise BadInput(f"{place}: has two columns called {twice[0]!r}. Rename one.")
    cells = [value.strip() if isinstance(value, str) else value for value in values]
    filled = {name: cell for name, cell in zip(columns, cells, strict=False) if name and cell not in ("", None)}
    return Row(place, filled, dict(zip(names, values, strict=False)))


@functools.lru_cache
def _column_names(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(column_name, names))


def _text_of(file: Path, max_bytes: int) -> str:
    """The file's text, without the code fence that it may have been copied with. Lines keep their numbers."""
    text = read_text_file(file, max_bytes)
    fenced = re.fullmatch(r"```\w*(\n.*\n)```\s*", text, re.S)
    return fenced[1] if fenced else text


def _require_size(file: Path) -> None:
    if not file.is_file() or file.stat().st_size > MAX_BYTES:
        raise BadInput(f"{file}: is missing, or larger than the limit of {MAX_BYTES:,} bytes.")


def json_values(file: Path, max_bytes: int) -> list[tuple[str, Any]]:
    """The items of a JSON list, the value on each line, or the file's one value, each with its place for messages."""
    text = _text_of(file, max_bytes)
    if text.lstrip().startswith("[") or ".json" in map(str.lower, file.suffixes):
        try:
            whole = parse_json(text)
        except ValueError as error:
            if text.strip() and getattr(error, "msg", "") != "Extra data":
                raise _bad_json(str(file), error) from None
        else:
            items = enumerate(whole, 1) if isinstance(whole, list) else None
            return [(f"{file}, item {number}", each) for number, each in items] if items else [(str(file), whole)]
    values = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            values += [(f"{file}, line {number}", parse_json(line))] if line.strip() else []
        except ValueError as error:
            raise _bad_json(f"{file}, line {number}", error, " Put one whole object on each line.") from None
    return values


def _bad_json(place: str, error: ValueError, syntax_fix: str = "") -> BadInput:
    fix = syntax_fix if isinstance(error, json.JSONDecodeError) else " Write null in its place."
    return BadInput(f"{place}: is not valid JSON ({error}).{fix}")


def _json(file: Path, needed: Collection[str], records: str | None, columns: Sequence[str] | None) -> Iterator[Row]:
    values = json_values(file, MAX_BYTES)
    whole = values[0][1] if values and values[0][0] == str(file) else None
    if isinstance(whole, dict) and (records or not needed or not {*needed} <= {*map(column_name, whole)}):
        values = _records(file, whole, records)
    if values and isinstance(values[0][1], list) and not columns:
        columns, values = _columns_of_lists(values, needed)
    for place, value in values:
        if isinstance(value, dict):
            yield _row(place, value, value.values())
        elif isinstance(value, list) and columns and len(value) == len(columns):
            yield _row(place, columns, value)
        else:
            raise BadInput(f"{place}: must be a JSON object{f', or a list of {len(columns)}' if columns else ''}.")


def _records(file: Path, whole: dict[str, Any], records: str | None) -> list[tuple[str, Any]]:
    """The rows of an object that holds them in a list."""
    lists = dict(_lists_of_rows(whole))
    likely = [name for name, rows in lists.items() if isinstance(rows[0], dict)] or [*lists]
    if not lists:
        raise BadInput(f"{file}: is one object, and holds no list of rows. Give a list of objects.")
    name = _choose(file, "lists", lists, [records] if records else likely)
    return [(f"{file}, item {number} of {name}", each) for number, each in enumerate(lists[name], 1)]


def _lists_of_rows(value: dict[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    for name, each in value.items():
        if isinstance(each, dict):
            yield from ((f"{name}.{inner}", found) for inner, found in _lists_of_rows(each))
        elif isinstance(each, list) and {*map(type, each)} in ({dict}, {list}):
            yield name, each


def _choose(file: Path, kind: str, names: Collection[str], candidates: Sequence[str]) -> str:
    """The name of the list or sheet that holds the rows. Raises BadInput unless there is exactly one candidate."""
    if len(candidates) == 1 and candidates[0] in names:
        return candidates[0]
    raise BadInput(
        f"{file}: it is unclear which of its {kind} holds the rows. Set options.records to one of "
        f"{clip(', '.join(names), 200)}, or save that one alone."
    )


def _columns_of_lists(
    values: list[tuple[str, Any]], needed: Collection[str]
) -> tuple[Sequence[str], list[tuple[str, Any]]]:
    """The columns of rows that are lists, and the rows below the header if there is one."""
    place, first = values[0]
    if named_header([Preview([names := [*map(str, first)]])], needed):
        return names, values[1:]
    if len(first) == len(_PAIR) and {*needed} <= {*_PAIR}:
        return _PAIR, values
    raise BadInput(f"{place}: is a list of {len(first)} values. Name them in options.columns, or use objects.")


def _parquet(file: Path) -> Iterator[Row]:
    import duckdb  # It is slow to import, and only this format needs it.

    _require_size(file)
    try:
        with duckdb.connect(config=DUCKDB_OFFLINE) as connection:
            connection.execute("SET TimeZone = 'UTC'")  # Or a case would differ from one machine to the next.
            # DuckDB takes a path as a pattern.
            rows = connection.execute("FROM read_parquet(?) LIMIT ?", [glob.escape(str(file.resolve())), MAX_ROWS + 1])
            names = [column[0] for column in rows.description]
            yield from (_row(f"{file}, row {number}", names, row) for number, row in enumerate(rows.fetchall(), 1))
    except duckdb.Error as error:
        raise BadInput(f"{file}: cannot be read as Parquet ({clip(str(error), 200)}).") from None


def _workbook(file: Path, needed: Collection[str], records: str | None, columns: Sequence[str] | None) -> Iterator[Row]:
    _require_size(file)
    try:
        with CalamineWorkbook.from_filelike(io.BytesIO(file.read_bytes())) as book:
            sheets = {
                sheet.name: rows
                for sheet in book.sheets_metadata
                if sheet.typ == SheetTypeEnum.WorkSheet
                and (sheet.visible == SheetVisibleEnum.Visible or sheet.name == records)
                and (rows := _cells_of(book.get_sheet_by_name(sheet.name, load_merged_cells=True)))
            }
    except (CalamineError, OSError) as error:
        raise BadInput(f"{file}: cannot be read as a workbook ({clip(str(error), 200)}).") from None
    if not sheets:
        return
    previews = {name: [Preview([[*map(str, row)] for row in rows[:PREVIEW_ROWS]])] for name, rows in sheets.items()}
    likely = [name for name in sheets if named_header(previews[name], needed)] or [*sheets]
    name = _choose(file, "sheets", sheets, [records] if records else likely)
    rows_of_sheet = (
        (f"{file}, row {number} of {name}", [*map(_sheet_cell, row)]) for number, row in enumerate(sheets[name], 1)
    )
    yield from _table(rows_of_sheet, _header(file, previews[name], needed, columns), columns)


def _cells_of(sheet: CalamineSheet) -> list[list[Any]]:
    """The rows from the first filled column on. A cell that is merged over several rows belongs to each of them."""
    rows = sheet.to_python(skip_empty_area=False)
    for (top, column), (bottom, right) in sheet.merged_cell_ranges:
        for row in rows[top + 1 : bottom + 1] if column == right else ():
            row[column : column + 1] = rows[top][column : column + 1]
    _, left = sheet.start or (0, 0)
    return [row[left:] for row in rows]


def _sheet_cell(cell: Any) -> str:
    """A cell as text, so that a sheet gives the same cases as its CSV. Its numbers are floats of 15 digits."""
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else f"{cell:.15g}"
    return str(cell).upper() if isinstance(cell, bool) else str(json_value(cell))


def _csv(file: Path, needed: Collection[str], columns: Sequence[str] | None) -> Iterator[Row]:
    csv.field_size_limit(MAX_BYTES)
    lines = io.StringIO(_text_of(file, MAX_BYTES)).readlines()
    readers = {each: csv.reader(lines, delimiter=each, skipinitialspace=True) for each in _DELIMITERS}
    previews = [Preview([*itertools.islice(reader, PREVIEW_ROWS)], each) for each, reader in readers.items()]
    header = _header(file, previews, needed, columns)

    def rows() -> Iterator[tuple[str, list[str]]]:
        rest, delimiter, skipped = iter(lines), header.preview.delimiter, header.position + (not columns)
        # A title need not keep to the rules of quoting.
        top = csv.reader(rest, delimiter=delimiter, skipinitialspace=True)
        yield from (("", cells) for cells in itertools.islice(top, skipped))
        reader, start = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True), top.line_num + 1
        try:
            for cells in reader:
                yield f"{file}, line {start}", cells
                start = top.line_num + reader.line_num + 1
        except csv.Error as error:
            raise BadInput(f"{file}, line {start}: its quotes do not match ({error}).") from None

    return _table(rows(), header, columns)


def _header(file: Path, previews: Sequence[Preview], needed: Collection[str], columns: Sequence[str] | None) -> Header:
    """Find the header. With `columns` the table has none, and its first row is returned."""
    if (first := first_row(previews)) is None:
        raise BadInput(f"{file}: has no rows.")
    if header := first if columns else named_header(previews, needed) if needed else guessed_header(previews):
        return header
    shown = clip((first.preview.delimiter or ",").join(first.cells), 100)
    raise BadInput(
        f"{file}: none of its first lines names the columns {', '.join(needed)}; the first is {shown!r}. Name your "
        'columns in the task\'s options, such as question = "prompt". With no header, list them in options.columns.'
    )


def _table(rows: Iterable[tuple[str, list[Any]]], header: Header, columns: Sequence[str] | None) -> Iterator[Row]:
    """Name the cells of the rows below the header. Blank rows and repeats of the header are skipped."""
    written = [*(columns or header.cells)]
    names = [name.strip() for name in written]
    while names and not names[-1]:
        names.pop()
    for place, row in itertools.islice(rows, header.position + (not columns), None):
        cells = [cell.strip() if isinstance(cell, str) else cell for cell in row]
        if any(cell != "" for cell in cells[len(names) :]):
            delimiter = header.preview.delimiter
            fix = f"Put text that holds {delimiter!r} in quotes" if delimiter else "Give each column a name"
            raise BadInput(
                f"{place}: has more cells than the header, {clip(', '.join(names), 100)!r}. {fix}. If that is a "
                "title, put an empty row below it."
            )
        if row != written and any(cell != "" for cell in cells):
            yield _row(place, names, (cells + [""] * len(names))[: len(names)])
