"""CSV and TSV, as programs write them and as people type them."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

from headway.data.cells import MAX_CELL, Table
from headway.data.columns import Name
from headway.data.grid import following, from_grid
from headway.data.header import TITLE_ROWS, Header, find_header, has_name
from headway.errors import DataError

_SEPARATORS = "\t,;|"
_SAMPLE = 8_000  # characters; detection is slow
_ENDING = re.compile(r"\r\n?|\n")
_ESCAPE = re.compile(r"""\\([\\"\t,;|\n])?""")
_TABLE_ODDS = 20  # for a header, that make a title of the known name above it
_NO_SEPARATOR = "\x1f"  # for a single column


class _Part(NamedTuple):
    raw: list[str]  # the lines that the rows take up
    lines: list[str]  # the same, each ending in a newline
    rows: list[Any]
    faults: dict[int, str]
    strays: list[int]
    separator: str
    more: bool


def _parts(
    name: str, blocks: Iterator[list[str]], tabs: bool, names: Mapping[str, Name]
) -> Iterator[_Part]:
    """One for each block of lines. A row may run on into the next block, but no further."""
    raw = next(blocks, [])
    declared = re.fullmatch(r'"?sep=(.)"?\s*', raw[0]) if raw else None
    raw = raw[1:] if declared else raw  # a spreadsheet does not show this line either
    dialect, before = None, 0
    for ahead in chain(blocks, [[]]):
        own, raw = len(raw), raw + ahead
        lines = [_ENDING.sub("\n", line) if "\r" in line else line for line in raw]
        limit = csv.field_size_limit(MAX_CELL)
        try:
            dialect = dialect or _dialect(name, lines, declared and declared[1], tabs, names)
            rows, faults, strays, done = _parse(name, lines, dialect, own, before)
        finally:
            csv.field_size_limit(limit)
        separator = dialect["delimiter"]
        yield _Part(raw[:done], lines[:done], rows, faults, strays, separator, bool(ahead))
        raw, before = raw[done:], before + done


def read_delimited(
    name: str,
    blocks: Callable[[], Iterator[list[str]]],
    tabs: bool,
    names: Mapping[str, Name],
    no_header: bool,
    exact: bool = False,
) -> Iterator[Table]:
    """A table for each block. With `exact`, cells keep the line endings that they hold.

    Several blocks are read twice: what quotes mean, and any refusal, depend on the whole file.
    """
    parts: Iterable[_Part] = [start := next(rest := _parts(name, blocks(), tabs, names))]
    bare = _quotes_nothing(chain(parts, rest))
    parts = _parts(name, blocks(), tabs, names) if start.more else parts
    first, before = None, 0
    for raw, lines, rows, faults, strays, separator, more in parts:
        if bare:
            rows, faults, strays = [_split(line, separator) for line in lines], {}, []
        count = len(rows)
        if exact and count < len(lines):
            rows = list(_with_endings(rows, iter(_ENDING.findall("".join(raw)))))
        if first:
            table = following(first, before, rows, faults, separator, more)
        else:
            header = None if no_header else names
            table = first = from_grid(name, rows, header, faults, separator, more)
        if strays := [place for place in strays if place not in faults]:
            table.notes.append(
                f"Rows whose stray quotes were read as text: {len(strays):,}, "
                f"such as row {before + strays[0] + 1}."
            )
        # Nothing tells such a text from several lines between two stray quotes.
        if separator == _NO_SEPARATOR and count < len(lines):
            table.notes.append("Quoted texts span lines. For one text a line, pass --format text.")
        before += count
        yield table


def _with_endings(rows: list[Any], endings: Iterator[str]) -> Iterator[tuple[str, ...]]:
    for row in rows:
        yield tuple(re.sub("\n", lambda _: next(endings, "\n"), cell) for cell in row)
        next(endings, None)


def _quotes_nothing(parts: Iterable[_Part]) -> bool:
    """Whether each line is a whole row, and some quote is plainly part of the text."""
    widths, shown = set[int](), False
    for _, lines, rows, _, strays, separator, _ in parts:
        if separator in ("\t", _NO_SEPARATOR):
            widths |= {line.count(separator) + 1 for line in lines if line != "\n"}
            bare, width = (
                {line.rstrip("\n") for line in lines if '"' in line},
                max(widths, default=0),
            )
            shown |= bool(strays) or any(
                0 < len(x) < width or separator.join(x) in bare for x in rows
            )
    return len(widths) == 1 and shown


def _dialect(
    name: str, lines: list[str], separator: Any, tabs: bool, names: Mapping[str, Name]
) -> dict[str, Any]:
    import clevercsv

    head = list(islice((line for line in lines if line.strip()), 200))
    sample = "".join(head)[:_SAMPLE].replace("\0", "")
    sample = sample[: sample.rfind("\n") + 1] or sample
    has_gap = [bool(line.strip()) for line in lines[:4]] == [True, False, True, True]
    offered = [separator] if separator else _separators(head, tabs, names, has_gap)
    found = clevercsv.Detector().detect(sample, delimiters=offered) if offered and head else None
    if len(offered) > 1:
        offered = [found.delimiter] if found and found.delimiter else offered
    usual: dict[str, Any] = {"delimiter": offered[0] if offered else _NO_SEPARATOR}
    first = next((line for line in head if usual["delimiter"] in line), "")
    usual["skipinitialspace"] = (
        first.count(usual["delimiter"] + " ") == first.count(usual["delimiter"]) > 0
    )

    def misfits(dialect: dict[str, Any]) -> int:
        rows, _, strays, _ = _parse(name, head, dialect, len(head))
        return len(strays) + len(rows) - max(Counter(map(len, rows)).values(), default=0)

    # Apostrophes and backslashes are common in text, so they must earn any other meaning.
    dialects = [usual, usual | {"escapechar": "\\"}]
    if found and found.quotechar == "'":
        dialects.insert(0 if head[0].count("'") > 3 else 2, usual | {"quotechar": "'"})
    return min(dialects, key=misfits)


def _separators(head: list[str], tabs: bool, names: Mapping[str, Name], has_gap: bool) -> list[str]:
    """Those that could part the columns, and are not just commas in the text. The best first."""
    for line in head[:TITLE_ROWS]:
        cells = {each: line.split(each) for each in _SEPARATORS if each in line}
        named = [each for each in cells if sum(has_name([c], names) for c in cells[each]) > 1]
        if named:
            return named
    if has_name(head[:1], names) and not set(head[0]) & set(_SEPARATORS):  # a header, or a title
        return [each for each in _SEPARATORS if _is_table(head[1:], each, names, has_gap)]
    steady = {}
    for each in _SEPARATORS:
        widths = Counter(map(len, csv.reader(head, delimiter=each)))
        width, count = max(widths.items(), key=lambda item: item[::-1], default=(1, 0))
        prose = each != "\t" and all(each + " " in line for line in head if each in line)
        if width > 1 and count >= (0.9 if prose else 0.6) * widths.total():
            steady[each] = (not prose, count)
    if "\t" in steady and tabs:
        return ["\t"]
    return [each for each in steady if steady[each] == max(steady.values())]


def _is_table(lines: list[str], separator: str, names: Mapping[str, Name], has_gap: bool) -> bool:
    """All as wide as the first, which is a header or has an empty line above it."""
    rows = list(csv.reader(lines, delimiter=separator))
    rows = rows[:-1] if 3 < len(rows) < len(lines) else rows  # the sample may end inside a cell
    if len(rows) < 3 or len(widths := set(map(len, rows))) > 1 or widths == {1}:
        return False
    if any(cell.startswith(" ") for cell in rows[0]):
        return False
    if has_gap:
        return True
    rows = [[cell.strip() for cell in row] for row in rows]
    rows = list(filter(any, rows))
    header = find_header(rows, range(len(rows)), names) if rows else Header()
    return header.row == 0 and header.odds > _TABLE_ODDS


def _parse(
    name: str, lines: list[str], dialect: dict[str, Any], stop: int, before: int = 0
) -> tuple[list[Any], dict[int, str], list[int], int]:
    """The rows that begin before line `stop`, their faults, those with stray quotes, and the lines
    that they take up. A stray quote never reaches past its line.
    """
    rows: list[Any] = []
    faults, strays, separator = dict[int, str](), list[int](), dialect["delimiter"]
    seen = {cell for line in lines[:2000] if '"' not in line for cell in _cells(line, separator)}
    done, reread = 0, 0
    while done < stop:
        start, unclosed = done, False
        rest: Iterator[str] = map(lines.__getitem__, range(done, len(lines)))
        if "escapechar" in dialect:  # csv would also drop the backslashes of C:\new
            rest = (_ESCAPE.sub(lambda x: x[0] if x[1] else "\\\\", line) for line in rest)
        reader = csv.reader(rest, strict=True, **dialect)
        try:
            for row in reader:
                end = start + reader.line_num
                if end - done > 1 and _are_rows(lines[done:end], separator, len(row), seen):
                    break
                rows.append(tuple(row))  # the garbage collector soon stops visiting tuples
                if (done := end) >= stop:
                    return rows, faults, strays, done
            else:
                break
        except csv.Error as error:
            unclosed = start + reader.line_num > done + 1 or "end of data" in str(error)
        reread += start + reader.line_num - done
        if len(lines[done]) > MAX_CELL or reread > 10 * len(lines) + 10_000:
            raise DataError(
                f"{name} has unclosed quotes or a cell of over {MAX_CELL:,} characters, "
                f"at line {before + done + 1:,}. Mend it, or if it is no table pass --format text."
            )
        if unclosed and separator != "\t":
            faults[len(rows)] = "a quote is opened and not closed"
        strays.append(len(rows))
        rows.append(_split(lines[done], separator))
        done += 1
    return rows, faults, strays, done


def _split(line: str, separator: str) -> tuple[str, ...]:
    return tuple(line.rstrip("\n").split(separator))


def _cells(line: str, separator: str) -> list[tuple[int, str]]:
    """Counted from both ends, since the text between may hold separators."""
    cells = _split(line, separator)
    return [(i, cells[i]) for i in (0, -1) if cells[i].strip()] if len(cells) > 1 else []


def _are_rows(lines: list[str], separator: str, width: int, seen: set[tuple[int, str]]) -> bool:
    """Whether two stray quotes have made one field of whole rows, each with its label or number."""
    lines = [line for line in lines if line.strip()]
    if width < 2 or any(line.count(separator) < width - 1 for line in lines):
        return False
    firsts = [line.partition(separator)[0] for line in lines]
    if all(x.isdecimal() and len(x) < 19 for x in firsts) and all(
        int(a) + 1 == int(b) for a, b in pairwise(firsts)
    ):
        return True
    ends = [{end for end, _ in seen.intersection(_cells(line, separator))} for line in lines]
    return bool(set.intersection(*ends))
