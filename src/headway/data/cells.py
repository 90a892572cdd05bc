"""What a table is, and what its cells say."""

import ast
import json
import math
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any

from headway.errors import DataError

MAX_CELL = 10_000_000  # characters
MAX_COLUMNS = 16_384
MAX_CELLS = 200_000_000

_NUMBER = r"[-+−]?(?:(?:\d+|[1-9]\d{0,2}(?:[G '\xa0\u202f]\d{3})+)(?:D\d*)?|D\d+)(?:[eE][-+]?\d+)?"
_WITH_POINT = re.compile(_NUMBER.replace("G", ",").replace("D", r"\."), re.ASCII)
_WITH_COMMA = re.compile(_NUMBER.replace("G", ".").replace("D", ","), re.ASCII)
_PRINTED = re.compile(
    r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\d\]})])(\s+(?=['"\d\[{a]))?|array|,\s*dtype=[^)]*"""
)
_SURROGATE = re.compile("[\ud800-\udfff]")
_dumps = json.JSONEncoder(ensure_ascii=False).encode


class Heading(IntEnum):
    """How well a table's header is known."""

    NONE = auto()
    GUESSED = auto()  # from being unlike the rows below
    NAMED = auto()  # it holds a known name
    SURE = auto()


@dataclass
class Table:
    name: str
    header: list[str]  # "1", "2", ... if the data has none
    rows: list[Sequence[Any]]  # each as long as the header
    numbers: Sequence[int]  # of the rows, as a spreadsheet or an editor shows them
    faults: dict[int, str] = field(default_factory=dict)  # why a row is malformed, by index
    notes: list[str] = field(default_factory=list)
    heading: Heading = Heading.SURE
    doubt: str = ""  # about a row that is as likely the header as data
    is_plain: bool = False  # a text file, whose lines are the rows
    types: dict[int, Any] = field(default_factory=dict)  # Arrow's, by column, where known
    first: Table | None = None  # of the parts of a long file; its cells choose the columns of all

    @property
    def has_header(self) -> bool:
        return self.heading is not Heading.NONE

    def column(self, index: int) -> list[str]:
        cells = (row[index] for row in self.rows)
        return [cell if type(cell) is str else cell_text(cell) for cell in cells]

    def structures(self, index: int) -> list[Any]:
        """A column whose cells may be lists or dicts, also where a text format has spelled them."""
        return [_structure(row[index]) for row in self.rows]

    def name_of(self, index: int) -> str:
        """What an option would call the column."""
        name = self.header[index]
        if self.heading < Heading.SURE and (len(name.split()) > 3 or len(name) > 30):
            name = ""  # it may be a row of data after all, and names are published with a model
        return name if name.strip() and self.header.count(name) == 1 else str(index + 1)


def check_size(name: str, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise DataError(
            f"{name} has {columns:,} columns and {rows:,} rows. The limits are {MAX_COLUMNS:,} "
            f"columns and {MAX_CELLS:,} cells: keep only the columns that are needed."
        )


def plain(cell: Any) -> Any:
    """Python's own value for one of NumPy's, and None for NaN."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    return None if isinstance(cell, float) and math.isnan(cell) else cell


def cell_text(cell: Any) -> str:
    """As it would be typed: workbooks and frames hold 1 as 1.0."""
    if isinstance(cell, str):
        return cell
    if (cell := plain(cell)) is None:
        return ""
    if isinstance(cell, list | tuple | set | dict):
        return json_text(jsonable(cell))
    if isinstance(cell, bytes):
        return cell.decode(errors="surrogateescape")
    return repr(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def _as_literal(found: re.Match[str]) -> str:
    """pandas writes lists as Python prints them, and arrays as NumPy does, without commas."""
    return found[1] + "," * bool(found[2]) if found[1] else ""


def _structure(cell: Any) -> Any:
    if not isinstance(cell, str):
        return jsonable(cell)
    if (text := cell.strip())[:1] + text[-1:] in ("[]", "{}"):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return jsonable(ast.literal_eval(_PRINTED.sub(_as_literal, text)))
    return cell


def jsonable(cell: Any) -> Any:
    cell = plain(cell)
    if isinstance(cell, dict):
        return {cell_text(key): jsonable(value) for key, value in cell.items()}
    if isinstance(cell, list | tuple | set):
        return cell if _is_vector(cell) else [jsonable(each) for each in cell]
    finite = isinstance(cell, float) and math.isfinite(cell)
    return cell if finite or cell is None or isinstance(cell, int) else cell_text(cell)


def json_text(value: Any) -> str:
    """On one line. `json` would take half as long to spell a vector as a model takes to make it."""
    if _is_vector(value):
        from pydantic_core import to_json

        return to_json(value).decode().replace(",", ", ")
    if isinstance(value, dict) and any(map(_is_vector, value.values())):
        return "{" + ", ".join(f"{_dumps(key)}: {json_text(x)}" for key, x in value.items()) + "}"
    return _dumps(value)


def _is_vector(cell: Any) -> bool:
    return type(cell) is list and set(map(type, cell)) == {float} and math.isfinite(sum(cell))


def is_empty(row: Sequence[Any]) -> bool:
    return not any(cell_text(cell).strip() for cell in row)


def is_unicode(text: str) -> bool:
    return text.isascii() or not _SURROGATE.search(text)


def is_number(text: str) -> bool:
    return bool(_WITH_POINT.fullmatch(text) or _WITH_COMMA.fullmatch(text))


def read_numbers(texts: Collection[str]) -> tuple[dict[str, float], list[str]]:
    """The numbers among a column's texts, and those such as 1,234 that nothing there settles."""
    points = set(filter(_WITH_POINT.fullmatch, texts))
    commas = {text for text in texts if "," in text and _WITH_COMMA.fullmatch(text)}
    point_shown = any("." in text and not _WITH_COMMA.fullmatch(text) for text in points)
    comma_shown = bool(commas - points)
    doubtful = sorted(commas & points) if point_shown == comma_shown else []
    if comma_shown and not point_shown:
        commas = set(filter(_WITH_COMMA.fullmatch, texts))
    else:
        commas -= points
    ungrouped = str.maketrans("−", "-", ", '\xa0\u202f")
    swapped = str.maketrans(".,", ",.")
    values = {
        text: float((text.translate(swapped) if text in commas else text).translate(ungrouped))
        for text in points | commas
    }
    return {text: value for text, value in values.items() if math.isfinite(value)}, doubtful


def without_returns(text: str, offset: int) -> int:
    """For an offset that was counted when the text's lines ended in two characters, as in a CSV."""
    return offset - text[:offset].replace("\n", "\r\n").count("\r\n", 0, offset)


def shown(text: str) -> str:
    """Short and printable, for a message."""
    return repr(text if len(text) <= 40 else text[:40] + "...")
