"""Finding the table in the bare rows of a CSV file or a sheet: its title, header and width."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from statistics import mode
from typing import Any

from headway.data.cells import Heading, Table, cell_text, check_size, is_empty, shown
from headway.data.columns import Name
from headway.data.header import Header, find_header

_SAMPLE = 1000  # rows
_NO_HEADER = "No header was found, so the first row is data. Name a column in --text if it is not."


def from_grid(
    name: str,
    rows: list[Any],
    names: Mapping[str, Name] | None,
    faults: dict[int, str] | None = None,
    separator: str = ",",
    more: bool = False,  # rows follow these
) -> Table:
    """`names` are those that mark a header. With None, there is no header."""
    faults = faults or {}
    _trim_end(rows, more)
    places = list(islice((i for i, row in enumerate(rows) if not is_empty(row)), _SAMPLE))
    if not places:
        return Table(name, [], [], [])
    check_size(name, len(rows), max(len(rows[i]) for i in places))
    sample = [[cell_text(cell).strip() for cell in rows[i]] for i in places]
    width = mode(map(len, reversed(sample)))
    found = Header() if names is None else find_header(sample, places, names)
    if found.row is None:
        header, start = [str(n + 1) for n in range(width)], places[0]
        notes = [] if names is None else [_NO_HEADER]
    else:
        header, start, notes = sample[found.row], places[found.row] + 1, []
        if found.heading < Heading.SURE:
            notes.append(
                f"Row {start} was taken for the header: {_quoted(header)}. "
                "If it is data, pass --no-header."
            )
        if found.row:
            words = shown(next(filter(None, sample[0])))
            notes.append(f"Skipped the title above the header in row {start}: {words}")
        body = sample[found.row + 1 :]
        if body and all(len(row) == len(header) + 1 and row[0].isdecimal() for row in body):
            header = ["", *header]  # R gives its row numbers no heading

    table = Table(name, header, rows[start:], range(start + 1, len(rows) + 1), notes=notes)
    table.heading = found.heading
    if found.tied is not None:
        table.doubt = (
            f"Row {places[found.tied] + 1} of {name} could be its header or data: "
            f"{_quoted(sample[found.tied])}. Name the header's columns in --text and --target. "
            "If there is none, pass --no-header and give their positions, as in --text 1."
        )
    table.faults = {place - start: fault for place, fault in faults.items() if place >= start}
    return _evened(table, separator)


def following(
    first: Table, before: int, rows: list[Any], faults: dict[int, str], separator: str, more: bool
) -> Table:
    """Further rows of a table, that come after so many."""
    _trim_end(rows, more)
    numbers = range(before + 1, before + 1 + len(rows))
    part = replace(first, rows=rows, numbers=numbers, faults=faults, notes=[], first=first)
    return _evened(part, separator)


def _quoted(row: list[str]) -> str:
    return shown(", ".join(filter(None, row)))


def _trim_end(rows: list[Any], more: bool) -> None:
    while not more and rows and is_empty(rows[-1]):
        rows.pop()


def _evened(table: Table, separator: str) -> Table:
    """With every row as wide as the header."""
    width = len(table.header)
    headed = table.has_header and width > 1
    for place, row in enumerate(table.rows):
        if headed and row and _is_header(row, table.header):
            table.faults[place] = "it repeats the header"
        if len(row) > width and not is_empty(row[width:]):
            fault = f"it has {len(row)} fields, not {width}; put quotes round a text with "
            table.faults.setdefault(place, f"{fault}{separator!r} in it")
            row = [*row[: width - 1], separator.join(map(cell_text, row[width - 1 :]))]
            table.rows[place] = row
        elif len(row) != width:
            table.rows[place] = [*row, *[""] * width][:width]
    return table


def _is_header(row: Sequence[Any], header: list[str]) -> bool:
    if cell_text(row[-1]).strip() != header[-1]:
        return False
    cells = [cell_text(cell).strip() for cell in row]
    return header in (cells, ["", *cells])
