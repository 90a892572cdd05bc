"""One reader for every kind of data: it gives a table."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path

from headway.data import records
from headway.data.cells import MAX_CELL, Table, shown
from headway.data.columns import KNOWN_NAMES, Name, name_key
from headway.data.delimited import read_delimited
from headway.data.files import Source, TextFile, find_files, is_folder
from headway.data.header import has_name
from headway.errors import DataError, OptionError
from headway.options import Data, DataOptions, as_path

__all__ = ["FORMATS", "InParts", "Table", "format_of", "is_headed", "is_table", "read_table"]

FORMATS = {f".{name}": name for name in ("csv", "tsv", "json", "jsonl", "parquet", "xlsx")}
_ALSO_READ = {".ndjson": "jsonl", ".tab": "tsv", ".xlsm": "xlsx", ".xls": "xlsx", ".ods": "xlsx"}
PART = MAX_CELL  # characters; no cell is longer, so none reaches past the next part
_CELL_END = re.compile(r"\t|[,;](?! )")
_SIGNATURES = {b"PAR1": "parquet", b"PK\x03\x04": "xlsx", b"\xd0\xcf\x11\xe0": "xlsx"}


class InParts(os.PathLike[str]):
    """A file of which each `read_table` gives the next part, so that memory stays bounded."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path
        self._rest: Iterator[Table] = iter(())
        self._next: Table | None = None

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def take(self, start: Callable[[], Iterator[Table]]) -> Table:
        """The first part, or the one that `has_more` found."""
        if self._next is None:
            self._rest = start()
        return self._next or next(self._rest)

    def has_more(self) -> bool:
        self._next = next((table for table in self._rest if table.rows), None)
        return self._next is not None


def format_of(name: str | os.PathLike[str], formats: dict[str, str] = FORMATS) -> str | None:
    return formats.get(Path(as_path(name).name.lower().removesuffix(".gz")).suffix)


def is_table(data: Data, options: DataOptions) -> bool:
    """Whether it has columns of its own. An iterator is not looked into, as that would use it."""
    if not isinstance(data, str | os.PathLike):
        if isinstance(data, list | tuple):
            return any(isinstance(item, Mapping) for item in data[:100])
        return isinstance(data, Mapping) or hasattr(data, "columns") or hasattr(data, "features")
    if options.format or is_folder(data):
        return options.format not in (None, "text")
    named = options.text or options.pair or options.context_column
    return bool(named or format_of(data, FORMATS | _ALSO_READ))


def read_table(
    data: Data,
    options: DataOptions,
    names: Iterable[str] = (),
    columns_needed: bool = False,
    usual_unit: str = "line",
    exact: bool = False,
) -> Table:
    """`names` help to find the header. With `columns_needed`, any file is taken for a table.

    With `exact`, texts keep their own line ends, for results that point into them.
    """
    how = options, names, columns_needed, usual_unit, exact
    if isinstance(data, InParts):
        table = data.take(partial(_parts, data.path, *how, PART))
    else:
        (table,) = _parts(data, *how, None)
    if not table.rows:
        raise DataError(f"{table.name} is empty: it has no rows of data.")
    return table


def _parts(
    data: Data,
    options: DataOptions,
    names: Iterable[str],
    columns_needed: bool,
    usual_unit: str,
    exact: bool,
    size: int | None,
) -> Iterator[Table]:
    expected = _keys(names)
    given = _keys([*(options.text or []), options.pair, options.context_column])
    known = dict.fromkeys(expected, Name.USUAL) | KNOWN_NAMES | dict.fromkeys(given, Name.GIVEN)
    if not isinstance(data, str | os.PathLike):
        yield records.from_memory("The data", data, None if options.no_header else known)
    elif is_folder(data):
        yield _read_folder(data, options, usual_unit, exact)
    elif is_table(data, options) or (columns_needed and options.format != "text"):
        yield from _read_file(Source(data), options, known, exact, size)
    elif _has_heading(file := TextFile(Source(data), options.encoding), expected + given, options):
        yield from _read_file(file.source, options, known, exact, size)
    else:
        yield from _read_text(file, options.unit or usual_unit, exact, size)


def _keys(names: Iterable[str | int | None]) -> list[str]:
    """Of those that are not positions."""
    return [name_key(str(name)) for name in names if name and not str(name).isdecimal()]


def _read_text(file: TextFile, unit: str, exact: bool, size: int | None) -> Iterator[Table]:
    by_line = ([line.rstrip("\n") for line in lines] for lines in file.blocks(size))
    blocks, before = iter([_examples(file, unit, exact)]) if unit == "file" else by_line, 0
    for texts in chain([next(blocks, [])], blocks):
        numbers = range(before + 1, (before := before + len(texts)) + 1)
        notes = encoding_notes([file])
        yield Table(file.name, ["text"], list(zip(texts)), numbers, notes=notes, is_plain=True)


def is_headed(data: Data, options: DataOptions) -> bool:
    """Of a file that passes for plain text. A pipe is not looked into, as that would use it."""
    is_file = isinstance(data, str | os.PathLike) and os.path.isfile(as_path(data))  # noqa: PTH113
    return is_file and _has_heading(TextFile(Source(as_path(data)), options.encoding), [], options)


def _has_heading(file: TextFile, keys: list[str], options: DataOptions) -> bool:
    """Whether what passes for plain text begins with the text column's name, or as a table does."""
    if options.format or options.unit:
        return False
    with file.open() as lines:
        cells, *rows = (_CELL_END.split(lines.readline(10_000)) for _ in range(20))
    widths = [len(row) for row in rows if "".join(row).strip()]
    is_grid = 2 * widths.count(len(cells)) > len(widths)
    usual = is_grid and sum(has_name([cell], KNOWN_NAMES) for cell in cells) > 1
    return usual or (len(cells) > 1 and has_name(cells, ["text", *keys]))


def _read_file(
    source: Source, options: DataOptions, known: dict[str, Name], exact: bool, size: int | None
) -> Iterator[Table]:
    form = options.format or _SIGNATURES.get(source.read(4))
    form = form or format_of(source.path, FORMATS | _ALSO_READ)
    names = None if options.no_header else known
    if options.sheet is not None and form != "xlsx":
        raise OptionError(f"--sheet is for workbooks, and {source.name} is not one.")
    if form in ("parquet", "xlsx"):
        source.check_size()
        if form == "parquet":
            yield from records.read_parquet(source, size)
        else:
            sheet = None if options.sheet is None else str(options.sheet)
            yield records.read_workbook(source.name, source.read(), sheet, names)
        return
    file = TextFile(source, options.encoding)
    with file.open() as lines:
        start = "".join(lines.read(1000).split())
    if form in ("json", "jsonl") or (not form and start.startswith(('{"', "[{", "[[", '["'))):
        tables = records.read_json(file.name, partial(file.blocks, size), form == "jsonl", names)
    else:
        blocks = partial(file.blocks, size, exact)
        tables = read_delimited(file.name, blocks, form != "csv", known, options.no_header, exact)
    for table in tables:
        table.notes[:0] = encoding_notes([file])
        yield table


def _read_folder(
    folder: str | os.PathLike[str], options: DataOptions, usual_unit: str, exact: bool
) -> Table:
    """A file's label is the name of the folder that it lies in."""
    root = as_path(folder)
    files, binary = find_files(folder, options)
    paths = [Path(name).relative_to(root) for name in [*(file.name for file in files), *binary]]
    if options.format not in (None, "text") or (paths and all(map(format_of, paths))):
        raise DataError(f"{root} is a folder, which is read as text files. Pass one table from it.")
    classes = any(len(path.parts) > 1 for path in paths)
    splits = {path.parts[0] for path in paths if len(path.parts) > 2} & {"train", "test"}
    if splits:
        raise DataError(f"{root} holds splits, not classes. Pass {root / max(splits)}.")
    table = Table(str(root), ["file", "text", "label"][: 2 + classes], [], [])
    for place, path in enumerate(paths):
        if place < len(files):
            texts = _examples(
                files[place], options.unit or ("file" if classes else usual_unit), exact
            )
        else:
            texts, table.faults[len(table.rows)] = [""], f"{path} is not a text file"
        label = path.parts[0] if len(path.parts) > 1 else ""
        table.rows += [(path.as_posix(), text, label)[: 2 + classes] for text in texts]
    table.numbers, table.notes = range(1, len(table.rows) + 1), encoding_notes(files)
    return table


def _examples(file: TextFile, unit: str, exact: bool) -> list[str]:
    if unit == "file":
        return [file.exactly() if exact else "".join(file.lines())]
    return [line.rstrip("\n") for line in file.lines()]


def encoding_notes(files: list[TextFile]) -> list[str]:
    unusual = sorted({file.encoding for file in files} - {"utf-8", "utf-8-sig"})
    seen = next((f", as in {shown(file.example.strip())}" for file in files if file.example), "")
    note = f"Read as {', '.join(unusual)}{seen}. If that is wrong, pass --encoding."
    return [note] if unusual else []
