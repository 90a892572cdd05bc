"""Finding the table in the bare rows of a CSV file or a sheet: its title, header and width."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import islice, pairwise
from statistics import median, mode
from typing import Any

from headway.data.cells import Table, cell_text, check_size, is_empty, is_number, shown
from headway.data.columns import name_key

TITLE_ROWS = 20  # the most that may stand above the header
_SAMPLE = 1000  # rows
_SURE_NAMES = {"text", "label"}  # others, such as "question" or "rating", may be a title or data
_YEAR = re.compile(r"(?<!\S)(19|20)\d\d(?!\S)")


def from_grid(
    name: str,
    rows: list[Any],
    names: Collection[str] | None,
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
    top, notes = None, []
    title = 0 if names is None else _wide_title(sample, places, names)
    if guessed := names is not None and (top := _named_header(sample[title:], names)) is None:
        top = _likely_header(sample[title:])
        notes.append(
            "No header was found, so the first row is data. Name a column in --text if it is not."
            if top is None
            else f"Row {places[title + top] + 1} was taken for the header. "
            "If it is data, pass --no-header."
        )
    if top is None:
        header, start = [str(n + 1) for n in range(width)], places[0]
    else:
        top += title
        header, start = sample[top], places[top] + 1
        if top:
            words = shown(next(filter(None, sample[0])))
            notes.append(f"Skipped the title above the header in row {start}: {words}")
        body = sample[top + 1 :]
        if body and all(len(row) == len(header) + 1 and row[0].isdecimal() for row in body):
            header = ["", *header]  # R gives its row numbers no heading

    table = Table(name, header, rows[start:], range(start + 1, len(rows) + 1), notes=notes)
    table.has_header, table.header_guessed = top is not None, guessed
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


def has_name(cells: Sequence[str], names: Collection[str]) -> bool:
    return any(len(cell) < 300 and name_key(cell) in names for cell in cells)


def _filled(row: Sequence[str]) -> int:
    return sum(map(bool, row))


def _column(rows: list[list[str]], index: int) -> list[str]:
    return [row[index].casefold() for row in rows if index < len(row) and row[index]]


def _wide_title(sample: list[list[str]], places: list[int], names: Collection[str]) -> int:
    """How many rows stand above the header, if they could pass for it: "Source:, Survey 2024"."""
    known = [sum(has_name([cell], names) for cell in row) for row in sample[:TITLE_ROWS]]
    gaps = [below - above > 1 for above, below in pairwise(places[: TITLE_ROWS + 5])]
    width = mode(map(_filled, sample))
    for top in range(1, min(len(known), len(sample) - 1)):
        last, title = sample[top - 1], sample[:top]
        is_full = _filled(last) >= max(3, width)
        if known[top - 1] > 1 or is_full or _recurs(last, sample[top + 2 :]):
            break  # that row is the header, or data
        row, below = sample[top], sample[top + 1 :]
        if not could_be_names(row, below) or (has_name(last, _SURE_NAMES) and known[top] < 2):
            continue
        apart = gaps[top - 1] and not any(gaps[top : top + 4])  # some files double every line end
        keyed = all(row[0][-1:] == ":" and row[-1][-1:] != ":" for row in title)
        worded = top == 1 and (_YEAR.search(" ".join(last)) or (apart and " " in "".join(last)))
        is_indexed = len(last) == width and not last[0] and all(last[1:])  # as pandas writes it
        narrow = all(_filled(row) < width for row in title) and not (is_indexed and known[top - 1])
        if known[top] > 1 or (known[top] and (keyed or worded or narrow)):
            return top
        if top < 3 and _is_surely_header(row, below):
            return top
        set_off = apart and len(sample) > 50 and is_odd(row, below)
        is_lone = top == 1 and known[0] and len(last) == 1 < width and is_odd(row, below)
        if (keyed or set_off or is_lone) and _likely_header(sample[top:]) == 0:
            return top
    return 0


def is_odd(row: list[str], below: list[list[str]]) -> bool:
    """Whether it has a cell in a regular column, where `could_be_names` found no other like it."""
    columns = (_column(below, i) for i, cell in enumerate(row) if cell)
    return any(map(_is_regular, filter(None, columns)))


def _is_surely_header(row: list[str], below: list[list[str]]) -> bool:
    """Single words, one of them a name that is never data, above rows that all have prose."""
    if len(below) < 4 or " " in "".join(row) or not all(" " in "".join(x) for x in below):
        return False
    if has_name(row[:1], {"id"}):
        return all(map(is_number, _column(below, 0)))
    return has_name(row, _SURE_NAMES) and (_filled(row) == 1 or is_odd(row, below))


def _is_regular(column: list[str]) -> bool:
    """Of numbers, or of values that all come again, so that any other word stands out."""
    rare = sum(count == 1 for count in Counter(column).values())
    return 50 * rare < len(column) or all(map(is_number, column))


def _recurs(row: list[str], below: list[list[str]]) -> bool:
    return any(cell.casefold() in _column(below, i) for i, cell in enumerate(row) if cell)


def could_be_names(row: list[str], below: list[list[str]]) -> bool:
    short = all(len(cell.split()) < 4 and not cell[:1].isdecimal() for cell in row)
    others = [other for other in below if other != row]
    return short and _filled(row) >= mode(map(_filled, below)) - 1 and not _recurs(row, others)


def _named_header(sample: list[list[str]], names: Collection[str]) -> int | None:
    width = mode(map(_filled, sample))
    for top, row in enumerate(sample[:TITLE_ROWS]):
        below = [other for other in sample[top + 1 :] if other != row]
        # A label may be called "question" too, but then it comes again.
        once = [cell for i, cell in enumerate(row) if has_name([cell], names)
                and cell.casefold() not in _column(below, i)]  # fmt: skip
        wide = _filled(row) >= min(2, width) or (len(row) > 1 and not row[0])
        titles = sum(_filled(above) >= max(2, width) for above in sample[:top])
        sure = top == 0 or len(once) > 1 or (width > 1 and not titles)
        if once and sure and (wide or not any(has_name(each, names) for each in below[:5])):
            return top
    return None


def _likely_header(sample: list[list[str]]) -> int | None:
    """The first full row, if it is unlike those below it."""
    least = min(2, mode(map(_filled, sample)))
    top = next((i for i, row in enumerate(sample[:TITLE_ROWS]) if _filled(row) >= least), 0)
    row, below = sample[top], [other for other in sample[top + 1 :] if other != sample[top]]
    if len(row) > 1 and list(filter(None, row)) == [str(n) for n in range(max(2, _filled(row)))]:
        return top  # pandas numbers the columns that have no names
    unlike, short = False, True
    for index, cell in enumerate(row):
        if not cell or not (column := _column(below, index)):
            continue
        if is_number(cell) or cell.casefold() in column:
            return None
        unlike = unlike or _is_regular(column)
        words, usual = len(cell.split()), median(len(each.split()) for each in column)
        if (
            words > 3 and 2 * words >= usual and cell[-1] not in "?:"
        ):  # surveys ask in their headers
            return None
        is_name = words == 1 or (words <= 3 and 2 * words < usual and len(row) > 1)
        short = short and is_name and len(cell) < 30 and cell[-1] not in ".!?。"
        if len(row) == 1:  # losing a row is worse than gaining one
            short = short and usual > 2 and len(below) > 3
    return top if short or (unlike and len(row) > 1) else None
