"""Writing a table again, with the results beside its rows."""

import csv
import datetime
import gzip
import math
import os
import pickle
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from decimal import Decimal
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import Any, TextIO

from headway.checkpoint.files import explaining_failure, replace_file
from headway.data.cells import MAX_COLUMNS, Table, cell_text, is_number, json_text, jsonable, plain
from headway.data.table import FORMATS, format_of
from headway.errors import DataError, ModelError, OptionError
from headway.options import OutputOptions, as_path

_SHEET_ROWS, _SHEET_CELL = 1_048_576, 32_767
_BATCH = 1024  # rows
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@]")
_DATES = {
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.date: "yyyy-mm-dd",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}
Rows = Iterator[Sequence[Any]]


def check_output(options: OutputOptions, inputs: Iterable[Any] = ()) -> None:
    """Refuse now what would fail once the work is done."""
    if options.output is None:
        return
    path = as_path(options.output)
    form = format_of(path)
    if not form or (form in ("parquet", "xlsx") and path.suffix.lower() == ".gz"):
        raise OptionError(
            f"--output {path} must end in one of {', '.join(FORMATS)}. The first four may add .gz."
        )
    if not os.access(path.parent, os.W_OK | os.X_OK) or not path.parent.is_dir() or path.is_dir():
        raise OptionError(f"Cannot write {path}. Choose a file in a folder that you can write to.")
    check_not_read(path, inputs, "--output")
    if path.exists() and not options.overwrite:
        raise OptionError(f"{path} exists. Pass --overwrite, or choose another --output.")


def check_not_read(path: Path, inputs: Iterable[Any], option: str) -> None:
    """The inputs may be files, folders of them, or standard input."""
    for each in (x for x in inputs if isinstance(x, str | os.PathLike) and path.exists()):
        with suppress(OSError):  # one that is missing is reported when it is read
            read = os.fstat(0) if each == "-" else as_path(each).stat()
            places = path, *path.resolve().parents
            if any(os.path.samestat(read, place.stat()) for place in places):
                raise OptionError(
                    f"{path} is the input or a part of it, which would be lost. "
                    f"Choose another {option}."
                )


class TableWriter:
    """Takes a table's rows, each with the cells to add. Which columns those fill is known only at
    the end, so with `spill`, the rows wait in a temporary file.
    """

    def __init__(self, options: OutputOptions, spill: bool = False) -> None:
        self.options, self.count = options, 0
        self.added: dict[str, None] = {}  # the columns
        self._waiting: list[tuple[Sequence[Any], dict[str, Any]]] = []
        self._spill, self._spilled = spill, 0
        self._file: Any = None

    def expect(self, table: Table) -> None:
        """Refuse rows that will not fit, before the work on them is done."""
        if format_of(as_path(self.options.output)) == "xlsx":
            _check_sheet(self.count + len(table.rows), len(table.header))
            for number, row in enumerate(table.rows, self.count + 2):
                for cell in row:
                    _sheet_text(cell, number)

    def add(self, row: Sequence[Any], cells: dict[str, Any]) -> None:
        self.added |= dict.fromkeys(cells)
        self._waiting.append((row, cells))
        self.count += 1
        if self._spill and len(self._waiting) == _BATCH:
            with (
                _explaining_failure(path := as_path(self.options.output)),
                explaining_failure(path),
            ):
                self._file = self._file or tempfile.TemporaryFile(dir=path.parent)  # noqa: SIM115
                pickle.dump(self._waiting, self._file)
            self._waiting, self._spilled = [], self._spilled + 1

    def _rows(self, names: list[str]) -> Rows:
        if self._file:
            self._file.seek(0)
        batches = (pickle.load(self._file) for _ in range(self._spilled))
        for row, cells in chain(chain.from_iterable(batches), self._waiting):
            yield *row, *map(cells.get, names)

    def finish(self, table: Table, last: str = "") -> None:
        """`table` gives the header. The column called `last` goes at the end."""
        names = sorted(self.added, key=last.__eq__)
        with self._file or nullcontext():
            _write(table, names, partial(self._rows, names), self.count, self.options)


@contextmanager
def _explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        reason = getattr(error.__context__, "strerror", None) or error.__context__
        raise DataError(f"Cannot write {path}: {reason}. Choose another --output.") from None


def _write(
    table: Table, added: list[str], rows: Callable[[], Rows], count: int, options: OutputOptions
) -> None:
    check_output(options)
    path = as_path(options.output)
    form = format_of(path)
    header = _header(table, added, keyed=form in ("json", "jsonl", "parquet"))

    def write(partial: Path) -> None:
        if form == "parquet":
            return _write_parquet(partial, header, rows, table.types)
        if form == "xlsx":
            return _write_workbook(partial, header, rows(), count)
        opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
        # Half a surrogate pair, which JSON can hold, is written as JSON's escape for it.
        with opener(partial, "wt", encoding="utf-8", errors="backslashreplace", newline="") as file:
            if form in ("json", "jsonl"):
                return _write_json(file, header, rows(), by_line=form == "jsonl")
            writer = csv.writer(file, delimiter="," if form == "csv" else "\t")
            spell = cell_text if options.raw_cells else _defused
            writer.writerow(map(spell, header))
            return writer.writerows(map(spell, row) for row in rows())

    with _explaining_failure(path):
        replace_file(path, write)


def _header(table: Table, added: Iterable[str], keyed: bool) -> list[str]:
    """A name that is taken gains a number. Only keyed formats need that of the input's own."""
    own = [
        name if table.has_header and (name or not keyed) else f"column_{number}"
        for number, name in enumerate(table.header, 1)
    ]
    header = [] if keyed else own
    taken, reserved = set(header), set(own)
    for name in [*own, *added] if keyed else added:
        unique, number = name, 1
        while unique in taken or (number > 1 and unique in reserved):
            unique = f"{name}_{(number := number + 1)}"
        header.append(unique)
        taken.add(unique)
    return header


def _defused(cell: Any) -> str:
    text = cell_text(cell)
    return "'" + text if _FORMULA.match(text) and not is_number(text) else text


def _write_json(file: TextIO, header: list[str], rows: Rows, by_line: bool) -> None:
    file.write("" if by_line else "[\n")
    for number, row in enumerate(rows):
        record = dict(zip(header, map(jsonable, row), strict=True))
        file.write(("\n" if by_line else ",\n") if number else "")
        file.write(json_text(record))
    file.write("\n" if by_line else "\n]\n")


def _storable(cell: Any) -> str:
    return cell_text(cell).encode(errors="backslashreplace").decode()


def _write_parquet(
    path: Path, header: list[str], rows: Callable[[], Rows], types: dict[int, Any]
) -> None:
    """A column has one type, and not every type. So two passes first find the widest that each
    needs, and whether it holds every cell. If not, the column is text.
    """
    import pyarrow.parquet

    def batches() -> Iterator[list[Any]]:
        for batch in batched(rows(), 8 * _BATCH, strict=False):
            columns = enumerate(zip(*batch, strict=True))
            yield [list(cells if index in types else map(plain, cells)) for index, cells in columns]

    def schema(kind: Any) -> Any:
        return pyarrow.schema([("_", kind)])

    kinds: list[Any] = [pyarrow.null()] * len(header)  # None for text
    for widest, columns in ((widest, each) for widest in (False, True) for each in batches()):
        for index, values in enumerate(columns):
            try:
                kind = kinds[index] if widest else types.get(index)
                both = map(schema, (kinds[index], pyarrow.array(values, kind).type))
                wider = pyarrow.unify_schemas(list(both), promote_options="permissive")
                if widest:
                    pyarrow.parquet.write_table(wider.empty_table(), pyarrow.MockOutputStream())
                kinds[index] = wider.types[0]
            except pyarrow.ArrowException, ValueError, TypeError, OverflowError:
                kinds[index] = None
    stored = [pyarrow.string() if kind is None else kind for kind in kinds]
    whole = pyarrow.schema(zip(map(_storable, header), stored, strict=True))
    with pyarrow.parquet.ParquetWriter(path, whole) as writer:
        for columns in batches():
            for index in (index for index, kind in enumerate(kinds) if kind is None):
                columns[index] = [None if x is None else _storable(x) for x in columns[index]]
            writer.write_table(
                pyarrow.table(list(map(pyarrow.array, columns, stored, strict=True)), schema=whole)
            )


def _beyond_a_sheet(limit: str) -> DataError:
    return DataError(f"An .xlsx file holds at most {limit}. Choose a .csv --output.")


def _check_sheet(rows: int, columns: int) -> None:
    if rows >= _SHEET_ROWS or columns > MAX_COLUMNS:
        raise _beyond_a_sheet(f"{_SHEET_ROWS:,} rows and {MAX_COLUMNS:,} columns")


def _sheet_text(cell: Any, row: int) -> str:
    if len(text := _storable(cell)) > _SHEET_CELL:
        raise _beyond_a_sheet(f"{_SHEET_CELL:,} characters in a cell, and row {row} has more")
    return text


def _write_workbook(path: Path, header: list[str], rows: Rows, count: int) -> None:
    import xlsxwriter

    _check_sheet(count, len(header))
    options = {"constant_memory": True, "remove_timezone": True, "use_zip64": True}
    try:
        with xlsxwriter.Workbook(path, options) as book:
            sheet = book.add_worksheet()
            dates = {kind: book.add_format({"num_format": form}) for kind, form in _DATES.items()}
            for y, row in enumerate(chain([header], rows)):
                for x, cell in enumerate(map(plain, row)):
                    kind = next((kind for kind in dates if isinstance(cell, kind)), None)
                    if kind:
                        sheet.write_datetime(y, x, cell, dates[kind])
                    elif (
                        isinstance(cell, int | float | Decimal)
                        and len(f"{cell}".split(".")[0]) < 16
                        and math.isfinite(cell)
                    ):
                        sheet.write(y, x, cell)  # a sheet would round longer numbers
                    elif text := _sheet_text(cell, y + 1):
                        if text.startswith("<r>"):  # write_string would take it for markup
                            sheet.write_rich_string(y, x, text[0], text[1], text[2:])
                        else:
                            sheet.write_string(y, x, text)
    except xlsxwriter.exceptions.FileCreateError as error:
        raise error.args[0] from None
