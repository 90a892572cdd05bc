"""Which row is the header: the one that best explains the top of a table, if any does.

A row is a title, the header or data. Each cell gives odds for a role against data: how readily that
role has such a cell, over how often the column below has one like it.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import zip_longest
from math import inf, prod
from operator import countOf
from statistics import mode
from typing import NamedTuple

from headway.data.cells import Heading, is_number
from headway.data.columns import Name, language_named, name_key

type _Kind = Name | str

TITLE_ROWS = 20  # the most that may stand above the header
_COLUMNS = 30  # of the rest, only those with known names are looked at
_NEAR = 50  # cells that show what a column is like
_TRUST = 8  # they count as no more than so many, or one odd cell of data would weigh too much
_LONGEST_NAME = 300
_FULL_STOPS = ".!。"
_YEAR = re.compile(r"(?<!\S)(19|20)\d\d(?!\S)")


class _Weights(NamedTuple):
    header: float
    lone_header: float  # of a table with one column
    title: float
    data: float  # added to the number of such cells below


# Rough, and set so that a row is sooner gained than lost.
_WEIGHTS: dict[_Kind, _Weights] = {
    Name.SURE: _Weights(3, 90, 2e-6, 3e-5),
    Name.USUAL: _Weights(10, 5, 0.2, 0.3),
    "word": _Weights(1, 0.15, 0.3, 0.7),
    "caption": _Weights(2, 1, 0.3, 0.7),  # words above numbers or dates, a question above labels
    "misfit": _Weights(3, 0.15, 0.3, 0.7),  # a phrase above labels of one word
    "phrase": _Weights(0.1, 0.001, 0.5, 0.7),  # of two or three words
    "prose": _Weights(7e-5, 2e-4, 0.2, 10),
    "question": _Weights(0.06, 0.002, 0.008, 0.02),  # surveys ask in their headers
    "key": _Weights(0.2, 0.01, 0.1, 0.03),  # as in "Source:"
    "number": _Weights(0.006, 0.001, 30, 2),
    "empty": _Weights(0.006, 0.005, 3, 0.09),
    "corner": _Weights(10, 0.05, 0.002, 0.2),  # pandas gives its row numbers no heading
    "repeat": _Weights(6e-6, 2e-4, 0.002, 1),  # it comes again in its column
}
_ALSO_LIKE: dict[_Kind, tuple[_Kind, ...]] = {
    "word": ("phrase", Name.USUAL, Name.OF_TEXT),
    "question": ("prose", "phrase"),
}
_WORDED = "word", "phrase", "prose", "question"
_BRIEF = "word", "phrase", "misfit", "corner"
_ORDINARY = 0.1  # a row is data if this share of the next ones are its twins
_LANGUAGES = 20  # a factor for a row that names two
_NARROW, _FULL, _FULL_AGAIN, _MARKED = 0.1, 0.001, 0.2, 3000  # factors on a title row's odds
_LEAST = 1e-9  # for a whole title, so that the surest names outweigh any
_SURE = 4000  # two names give more only if both suit their columns
_UNLIKELY, _LIKELY = 0.3, 30  # odds beyond which a row is plainly data, or plainly the header
_LIKELY_BY_LENGTH = 100  # the same, where only its shortness speaks for a header
_BESIDE_A_NAME = 0.05  # the least odds of a cell, since one name makes any header likely


class Header(NamedTuple):
    row: int | None = None
    odds: float = 1  # against that all rows are data
    heading: Heading = Heading.NONE
    tied: int | None = None  # a row that could as well be the header as data


class _Cell(NamedTuple):
    text: str
    kind: _Kind
    share: float  # of cells like it in the column
    twins: set[int]  # the rows below with one that is much like it
    has_labels: bool = False  # in its column
    stands_out: bool = False  # a capitalized name above labels, or none of many texts is like it

    @property
    def weights(self) -> _Weights:
        return _WEIGHTS[self.kind]


class _Row(NamedTuple):
    cells: list[_Cell]
    known: int  # names in it
    near: int  # how many rows below it were looked at
    as_header: float  # its odds, whatever is above it
    is_full: bool
    is_marked: bool  # as a title
    is_example: bool  # a text, and a label that happens to be a known name

    @property
    def is_like_data(self) -> bool:
        return self.is_full and not self.is_marked


def has_name(cells: Collection[str], names: Collection[str]) -> bool:
    return any(_key(cell) in names for cell in cells)


def find_header(rows: list[list[str]], places: Sequence[int], names: Mapping[str, Name]) -> Header:
    """`places` are the rows' numbers before the empty ones were left out."""
    width, tops = mode(map(_filled, rows)), range(min(len(rows), TITLE_ROWS))
    given = [key for key, name in names.items() if name is Name.GIVEN]
    if named := [top for top in tops if has_name(rows[top], given)]:
        top = next((top for top in named if _filled(rows[top]) >= min(width, 2)), named[0])
        return Header(top, inf, Heading.SURE)

    found, as_title, weighed = Header(), 1.0, list[_Row]()
    for top in tops:
        is_named = has_name(rows[top], names)
        if as_title < _LEAST * found.odds and not is_named and not _follows_gap(places, top):
            as_title = 0  # no row without a name could win now, so it need not be weighed
            continue
        row = _weigh(rows, top, places, names, width)
        known, odds = row.known, _with_title(row, as_title, weighed)
        is_under_data = bool(weighed) and weighed[-1].is_like_data
        # Only several names make a title of all the rest, or of rows that look like data.
        if odds > found.odds and (known > 1 or (not is_under_data and (row.near or not top))):
            if is_under_data and found.heading >= Heading.NAMED and row.is_example:
                found = found._replace(tied=top)
            elif known > 1 and odds > _SURE:
                found = Header(top, odds, Heading.SURE)
            else:
                heading = Heading.NAMED if is_named else Heading.GUESSED
                found = Header(top, odds, heading, top if _could_be_data(row, odds) else None)
        elif _could_be_header(row, found, weighed, _follows_gap(places, top)):
            found = found._replace(tied=top)
        as_title *= _as_title(row, is_under_data)
        weighed.append(row)
    return found


def _weigh(
    rows: list[list[str]], top: int, places: Sequence[int], names: Mapping[str, Name], width: int
) -> _Row:
    row, below = rows[top], rows[top + 1 :]
    if width > 1 or has_name(row, names):  # files that were joined repeat their header
        below = [other for other in below if other != row]
    cells, near = _cells(row, below, names), min(len(below), _NEAR)
    known, is_marked = _names_in(cells), _is_marked_as_title(rows, top, places, names)
    odds = 0 if is_marked and _filled(row) < min(width, 2) else _as_header(row, cells, known, near)
    is_full = _filled(row) >= min(width, 3)
    return _Row(cells, known, near, odds, is_full, is_marked, _is_text_and_label(row, names))


def _with_title(row: _Row, as_title: float, above: list[_Row]) -> float:
    """The odds that the row is the header, and all above it the title."""
    if row.known > 1 and not any(each.is_full for each in above):
        as_title = max(as_title, _NARROW**2)  # however many lines it has
    elif not row.known and row.as_header <= 1:
        as_title = min(as_title, 1)  # a title makes no header of an ordinary row
    return row.as_header * max(as_title, _LEAST)


def _as_header(row: list[str], cells: list[_Cell], known: int, near: int) -> float:
    if _numbers_its_columns(row):
        return 1e6
    odds = [(x.weights.header if cells[1:] else x.weights.lone_header) / x.share for x in cells]
    kinds = {cell.kind for cell in cells}
    if known or ("caption" in kinds and "repeat" not in kinds):
        return _joint(odds, _BESIDE_A_NAME)
    if sum(cell.kind != "empty" for cell in cells) == 1 < len(cells):  # a line of the title
        return 0
    if _names_languages(cells):
        return _LANGUAGES * _joint(odds, 0)
    # A text and its translation are short together, which the cells' own odds do not show.
    return 0 if _twins(cells) > _ORDINARY * near else _joint(odds, 0)


def _as_title(row: _Row, is_under_data: bool) -> float:
    odds = _joint([cell.weights.title / cell.share for cell in row.cells], 0)
    odds *= (_FULL_AGAIN if is_under_data else _FULL) if row.is_full else _NARROW
    if row.is_marked:
        return odds * _MARKED
    return min(odds, 1) if row.is_full else odds  # rows of data must not add up to a title


def _names_in(cells: list[_Cell]) -> int:
    """A sure one counts as two."""
    kinds = {_key(cell.text): cell.kind for cell in cells}.values()
    return 2 * countOf(kinds, Name.SURE) + countOf(kinds, Name.USUAL)


def _could_be_data(row: _Row, odds: float) -> bool:
    """Of a row that won as the header."""
    cells, known = row.cells, row.known
    if len(cells) < 2 or _names_languages(cells):
        return False
    if known and not row.is_example:  # a list of words may hold any name, but seldom begins so
        languages = sum(language_named(cell.text) is not None for cell in cells)
        return known == 1 and languages != 1 and 2 * _twins(cells) > row.near
    if any(x.stands_out for x in cells) and not any(_is_statement(x) for x in cells):
        return False
    return odds < (_LIKELY if known or any(x.has_labels for x in cells) else _LIKELY_BY_LENGTH)


def _is_statement(cell: _Cell) -> bool:
    return cell.kind == "prose" and cell.text[-1] in _FULL_STOPS


def _could_be_header(row: _Row, found: Header, above: list[_Row], follows_gap: bool) -> bool:
    """Of a row that did not win."""
    if len(row.cells) < 2 or not row.is_like_data:
        return False
    if any(each.is_like_data for each in above):  # those may be a title as wide as the table
        return follows_gap and found.heading < Heading.SURE and row.as_header > _LIKELY
    # Most tables with a title have a header too.
    is_brief = bool(above) and all(cell.kind in _BRIEF for cell in row.cells)
    return found.row is None and (row.as_header > _UNLIKELY or is_brief)


def _follows_gap(places: Sequence[int], top: int) -> bool:
    """Which the next row does not."""
    return 0 < top < len(places) - 1 and places[top + 1] - 1 == places[top] > places[top - 1] + 1


def _twins(cells: list[_Cell]) -> int:
    """How many of the next rows are much like this one."""
    return len(set.intersection(*(cell.twins for cell in cells))) if len(cells) > 1 else 0


def _names_languages(cells: list[_Cell]) -> bool:
    return len({language_named(cell.text) for cell in cells} - {None}) > 1  # "it" alone is a word


def _is_text_and_label(row: list[str], names: Mapping[str, Name]) -> bool:
    kinds = [_kind(text, names) for text in row]
    has_text = any(kind in ("phrase", "prose", "question") for kind in kinds)
    return has_text and sum(isinstance(kind, Name) for kind in kinds) == 1


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _numbers_its_columns(row: list[str]) -> bool:
    """As pandas does where they have no names."""
    return list(filter(None, row)) == [str(n) for n in range(max(2, _filled(row)))]


def _is_marked_as_title(
    rows: list[list[str]], top: int, places: Sequence[int], names: Collection[str]
) -> bool:
    """By a gap that the next rows lack, a year above known names, or a colon."""
    cells, (own, *others) = list(filter(None, rows[top])), places[top : top + 6]
    if len(others) > 1 and others[0] - own > 1 and others[-1] - others[0] < len(others):
        # A header, or any row of a short typed file, may have a gap after it too.
        is_narrow = len(cells) < _filled(rows[top + 1])
        is_worded = len(rows) > _NEAR and " " in "".join(cells)
        if is_narrow or is_worded or has_name(rows[top + 1], names):
            return True
    if others and _YEAR.search(cells[-1]) and has_name(rows[top + 1], names) and not top:
        return True
    return cells[0].endswith(":") and not cells[-1].endswith(":")


def _joint(odds: list[float], least: float) -> float:
    """Cells are not independent, so only the one most against and the two most in favour count."""
    worst, *others = sorted(odds)
    return max(worst, least) * prod(each for each in others[-2:] if each > 1)


def _cells(row: list[str], below: list[list[str]], names: Mapping[str, Name]) -> list[_Cell]:
    columns = zip_longest(row, *below, fillvalue="")
    used = (x for x in columns if x[0] or 2 * sum(map(bool, x)) > len(below))
    return [
        _cell(text, rest, names, is_first=not n)
        for n, (text, *rest) in enumerate(used)
        if n < _COLUMNS or _key(text) in names
    ]


def _cell(text: str, below: list[str], names: Mapping[str, Name], is_first: bool) -> _Cell:
    counts, near = Counter(map(str.casefold, below)), below[:_NEAR]
    if text and text.casefold() in counts:
        return _Cell("", "repeat", 1, set())
    # Labels come again, so in a column of them any new value stands out.
    is_label = [bool(x) and counts[x.casefold()] > 1 and len(x.split()) < 4 for x in near]
    has_labels, kinds = 2 * sum(is_label) > len(near), [_kind(x, names) for x in near]
    has_numbers = len(near) > 2 and {*kinds} == {"number"}
    new = {n: kind for n, kind in enumerate(kinds) if not is_label[n]}
    kind = _kind(text, names)
    if kind is Name.OF_TEXT:  # a label may be called "question" too
        kind = "word" if has_labels else Name.USUAL
    elif kind is Name.SURE and 2 * countOf(new.values(), "word") > len(near):
        kind = Name.USUAL  # a list of words may hold any
    elif (kind in _WORDED and has_numbers) or (kind == "question" and has_labels):
        kind = "caption"
    elif kind == "phrase" and has_labels:
        kind = "word" if kind in kinds else "misfit"
    elif is_first and not text:
        kind = "corner"
    alike = {n for n in new if new[n] in (kind, *_ALSO_LIKE.get(kind, ()))}
    trust = len(near) if has_labels and kind in ("word", "misfit") else min(len(near), _TRUST)
    share = (trust * len(alike) / max(len(near), 1) + _WEIGHTS[kind].data) / (trust + 1)
    twins = alike | {n for n in new if new[n] == "word" and kind in ("phrase", Name.USUAL)}
    if has_labels or has_numbers:  # a label may end in "?" too
        is_name = isinstance(kind, Name) and len(near) > _TRUST and not text.islower()
        stands_out = is_name or (kind == "caption" and (has_numbers or " " in text))
    else:
        stands_out = len(new) > _TRUST and not twins and kind != "key"
    twins = set() if has_labels else twins
    return _Cell(text[:_LONGEST_NAME], kind, share, twins, has_labels, stands_out)


def _kind(text: str, names: Mapping[str, Name]) -> _Kind:
    if not text:
        return "empty"
    if text[-1] not in ":?.!" and (name := names.get(_key(text))):
        return name
    if text[-1] == "?":
        return "question"
    if len(text) > 30:
        return "prose"
    if text[-1] == ":":
        return "key"
    words, ends = text.split(), text[-1] in _FULL_STOPS
    if (text[0].isdecimal() and len(words) < 4) or is_number(text) or _YEAR.search(text):
        return "number"
    if len(words) > 3 or (ends and len(text) > 6):  # "Nr." is no sentence
        return "prose"
    return "word" if not ends and (len(words) == 1 or _key(words[-1]) in names) else "phrase"


def _key(text: str) -> str:
    return name_key(text) if len(text) < _LONGEST_NAME else ""
