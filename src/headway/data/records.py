"""Tables whose cells have types: JSON, Parquet, workbooks, and tables in memory."""

import io
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice, pairwise
from typing import Any

from headway.data.cells import Table, cell_text, check_size, plain
from headway.data.columns import Name
from headway.data.files import Source, check_expansion
from headway.data.grid import from_grid
from headway.errors import DataError

MAX_NESTING = 100
_PART_ROWS = 100_000  # repeated cells take little room in Parquet
_DECODER = json.JSONDecoder(strict=False)
type Names = Mapping[str, Name] | None  # as `from_grid` takes them


def read_json(
    name: str, blocks: Callable[[], Iterator[list[str]]], by_line: bool, names: Names
) -> Iterator[Table]:
    """A table for each block of lines that each hold an object, or else one for the whole."""
    start = list(islice(coming := blocks(), 2))
    opening = list(islice(filter(str.strip, chain(*start)), 2)) if start[1:] else []
    if not (opening[1:] and all(isinstance(_json_value(line)[0], dict) for line in opening)):
        yield _whole_json(name, [*chain(*start), *chain.from_iterable(coming)], by_line, names)
        return
    items = (_json_value(line)[0] for line in chain(*start, chain.from_iterable(coming)))
    keys = list(dict.fromkeys(key for item in items if isinstance(item, dict) for key in item))
    del start
    first, before = None, 0
    for lines, more in pairwise(chain(blocks(), [[]])):
        while not more and lines and not lines[-1].strip():
            lines.pop()
        found, faults = _json_lines(lines)
        table = _from_items(name, found, names, keys)
        table.faults |= faults
        table.numbers, table.first = range(before + 1, before + 1 + len(lines)), first
        first, before = first or table, before + len(lines)
        yield table


def _whole_json(name: str, lines: list[str], by_line: bool, names: Names) -> Table:
    while lines and not lines[-1].strip():
        lines.pop()
    filled = [line for line in lines if line.strip()]
    whole, fault = _json_value("".join(lines)) if filled else ([], None)
    if not fault and not (by_line and len(filled) == 1 and isinstance(whole, dict)):
        return from_memory(name, whole, names)
    if not by_line and _json_value(filled[0])[1]:
        raise DataError(f"{name} is {fault}. Mend it, or pass its true --format.")
    items, faults = _json_lines(lines)
    if len(faults) == len(filled):
        raise DataError(f"No line of {name} is valid JSON. Write one whole object on each line.")
    table = _from_items(name, items, names)
    table.faults |= faults if len(table.rows) == len(items) else {}
    return table


def _json_lines(lines: list[str]) -> tuple[list[Any], dict[int, str]]:
    items, faults = [], {}
    for place, line in enumerate(lines):
        item, fault = _json_value(line) if line.strip() else (None, None)
        items.append(line.rstrip("\n") if fault else item)
        if fault:
            faults[place] = "it is " + fault.replace("line 1, ", "")
    return items, faults


def _json_value(text: str) -> tuple[Any, str | None]:
    deep = f"JSON nested over {MAX_NESTING} deep"
    try:
        value = _DECODER.decode(text.rstrip())
    except json.JSONDecodeError as error:
        return None, f"not valid JSON ({error.msg}: line {error.lineno}, column {error.colno})"
    except ValueError:
        return None, "JSON with a number of thousands of digits"
    except RecursionError:
        return None, deep
    level = [value] if text.count("[") + text.count("{") > MAX_NESTING else []
    for _ in range(MAX_NESTING if level else 0):
        inner = (each.values() if type(each) is dict else each for each in level)
        level = [each for each in chain.from_iterable(inner) if type(each) in (list, dict)]
    return (None, deep) if level else (value, None)


def from_memory(name: str, data: Any, names: Names) -> Table:
    if hasattr(data, "iloc") and hasattr(data, "columns"):  # Arrow refuses pandas' mixed columns
        frame = data.reset_index(allow_duplicates=True) if any(data.index.names) else data
        cells = frame.astype(object).where(frame.notna(), None)
        return _table(name, frame.columns, list(cells.itertuples(index=False, name=None)))
    if hasattr(data, "features") and hasattr(data, "num_rows"):
        return _from_arrow(name, data.with_format("arrow")[:])
    if hasattr(data, "columns") and hasattr(data, "__arrow_c_stream__"):
        import pyarrow

        return _from_arrow(name, pyarrow.table(data))
    if isinstance(data, Mapping):
        return _from_mapping(name, data, names)
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise DataError(f"{name} is {type(data).__name__}, not a table or a list of rows.")
    return _from_items(name, list(data), names)


def _table(name: str, header: Iterable[Any], rows: list[Any]) -> Table:
    table = Table(name, list(map(cell_text, header)), rows, range(1, len(rows) + 1))
    check_size(name, len(rows), len(table.header))
    return table


def _from_mapping(name: str, data: Mapping[Any, Any], names: Names) -> Table:
    if any(hasattr(value, "columns") or hasattr(value, "features") for value in data.values()):
        raise DataError(f"{name} holds several tables: {', '.join(map(str, data))}. Pass one.")
    data = {key: plain(value) for key, value in data.items()}
    if (questions := _squad_rows(name, data.get("data"))) is not None:
        return _from_items(name, questions, names)
    lists = {key: value for key, value in data.items() if isinstance(value, list | tuple)}
    if {"columns", "data"} <= lists.keys() and all(type(row) is list for row in data["data"]):
        rows = [dict(zip(map(cell_text, data["columns"]), r, strict=False)) for r in data["data"]]
        if any(len(row) > len(data["columns"]) for row in data["data"]):
            raise DataError(f"{name} has rows that are longer than its list of columns.")
        return _from_items(name, rows, names)
    wrapped = [key for key, value in lists.items() if value and isinstance(value[0], Mapping)]
    lengths = {key: len(value) for key, value in lists.items()}
    if lists and len(lists) == len(data) > len(wrapped) and len(set(lengths.values())) == 1:
        return _table(name, lists, list(zip(*lists.values(), strict=True)))
    if len(wrapped) == 1:
        return _from_items(name, lists[wrapped[0]], names)
    if wrapped or (lists and len(lists) == len(data)):
        counts = ", ".join(f"{key} ({count:,})" for key, count in list(lengths.items())[:20])
        raise DataError(f"{name} holds lists that do not make one table: {counts}. Pass one table.")
    if not data or not all(isinstance(value, Mapping) for value in data.values()):
        return _from_items(name, [data], names)
    if len(data) == 1 and any(isinstance(v, list) for v in next(iter(data.values())).values()):
        return _from_mapping(name, next(iter(data.values())), names)
    inner = dict.fromkeys(chain.from_iterable(data.values()))
    if all(str(key).isdecimal() for key in inner) or "text" in data:  # by column, then by row
        return _table(name, data, [[column.get(key) for column in data.values()] for key in inner])
    return _from_items(name, list(data.values()), names)


def _squad_rows(name: str, articles: Any) -> list[dict[str, Any]] | None:
    """A row for each question, if these are the articles of a SQuAD file."""
    first = articles[0] if isinstance(articles, list) and articles else None
    if not isinstance(first, Mapping) or "paragraphs" not in first:
        return None
    try:
        return [
            {"id": each.get("id"), "title": article.get("title"), "context": paragraph["context"]}
            | {"question": each["question"]}
            | {"answers": [] if each.get("is_impossible") else each.get("answers")}
            for article in articles
            for paragraph in article["paragraphs"]
            for each in paragraph["qas"]
        ]
    except (KeyError, TypeError, AttributeError) as error:
        fault = f"lacks {error}" if isinstance(error, KeyError) else "is not a list of objects"
        raise DataError(f"{name} is in SQuAD's form, but a part of it {fault}.") from None


def _from_items(name: str, items: Sequence[Any], names: Names, keys: Sequence[Any] = ()) -> Table:
    records = [keys] if keys else [item for item in items if isinstance(item, Mapping)]
    if not records and any(isinstance(item, list | tuple) for item in items):
        rows = [item if isinstance(item, list | tuple) else [item] for item in items]
        return from_grid(name, rows, names)
    keys = list(dict.fromkeys(chain.from_iterable(records))) or ["text"]
    check_size(name, len(items), len(keys))
    table = _table(name, keys, list(items))
    for place, item in enumerate(items):
        if isinstance(item, Mapping):
            table.rows[place] = tuple(map(item.get, keys))
            continue
        table.rows[place] = (item, *[None] * (len(keys) - 1))
        if plain(item) is not None and (records or not isinstance(item, str)):
            wanted = "an object with named fields" if records else "text"
            table.faults[place] = f"it is {type(item).__name__}, not {wanted}"
    return table


def read_parquet(source: Source, size: int | None) -> Iterator[Table]:
    """Whole, or in parts of about `size` bytes."""
    import pyarrow.parquet

    try:
        with source.open() as opened:
            file, name = pyarrow.parquet.ParquetFile(opened), source.name
            rows, groups = file.metadata.num_rows, range(file.num_row_groups)
            unpacked = sum(file.metadata.row_group(group).total_byte_size for group in groups)
            check_expansion(name, source.size, unpacked)
            step = min(_PART_ROWS, 1 + size * rows // (unpacked + 1)) if size else rows
            check_size(name, min(rows, step), file.metadata.num_columns)
            first, before = None, 0
            for batch in file.iter_batches(step) if step < rows else [file.read()]:
                table = _from_arrow(name, batch)
                table.numbers, table.first = range(before + 1, before + 1 + len(batch)), first
                first, before = first or table, before + len(batch)
                yield table
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise DataError(
            f"Cannot read {source.name} as Parquet: {error} Check its --format."
        ) from None


def _from_arrow(name: str, arrow: Any) -> Table:
    # The datasets library stores class numbers, and keeps their names here.
    about = json.loads((arrow.schema.metadata or {}).get(b"huggingface", "{}"))
    columns, types = [column.to_pylist() for column in arrow.columns], {}
    for index, field in enumerate(arrow.schema):
        feature = about.get("info", {}).get("features", {}).get(field.name)
        feature = feature.get("feature", feature) if isinstance(feature, dict) else None
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            named = dict(enumerate(feature["names"])).get
            columns[index] = [
                list(map(named, c)) if isinstance(c, list) else named(c) for c in columns[index]
            ]
        else:
            types[index] = field.type
    table = _table(name, arrow.column_names, list(zip(*columns, strict=True)))
    table.types = types
    return table


def read_workbook(name: str, content: bytes, sheet: str | None, names: Names) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        if zipfile.is_zipfile(io.BytesIO(content)):
            members = zipfile.ZipFile(io.BytesIO(content)).infolist()
            check_expansion(name, len(content), sum(each.file_size for each in members))
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        titles, load = book.sheet_names, partial(book.get_sheet_by_name, load_merged_cells=False)
        if sheet is None:
            seen = (s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible)
            sheets = [each for each in map(load, seen) if each.height]
            titles = [each.name for each in sheets]
        else:
            known = {str(n): title for n, title in enumerate(titles, 1)}
            title = (known | {each.casefold(): each for each in titles}).get(sheet.casefold())
            sheets = [load(title)] if title else []
        if len(sheets) > 1 or (sheet and not sheets):
            cause = f"no sheet {sheet!r}" if sheet else "several filled sheets"
            raise DataError(f"{name} has {cause}. Pass --sheet with one of: {', '.join(titles)}.")
        rows = []
        for each in sheets:
            check_size(name, each.total_height + 1, each.total_width + 1)
            rows = each.to_python(skip_empty_area=False)
    except (CalamineError, zipfile.BadZipFile) as error:
        raise DataError(
            f"Cannot read {name} as a workbook: {error}. Save it again as .xlsx, with no password, "
            "or pass its true --format."
        ) from None
    return from_grid(name, [tuple(map(_as_typed, row)) for row in rows], names)


def _as_typed(cell: Any) -> Any:
    whole = isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53
    return int(cell) if whole else None if cell == "" else cell
