"""Which row is the header: the one that best explains the top of a table, if any does.

A row is a title, the header or data. Each cell gives odds for a role against data: how readily that
role has such a cell, over how often the column below has one like it.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import zip_longest
from math import prod
from statistics import mode
from typing import NamedTuple

from headway.data.cells import is_number
from headway.data.columns import Name, name_key

TITLE_ROWS = 20  # the most that may stand above the header
_NEAR = 50  # cells that show what a column is like
_TRUST = 8  # they count as no more than so many, or one odd cell of data would weigh too much
_COLUMNS = 30  # of the rest, only those with known names are looked at
_YEAR = re.compile(r"(?<!\S)(19|20)\d\d(?!\S)")


class _Weights(NamedTuple):
    header: float
    lone_header: float  # of a table with one column
    title: float
    data: float  # added to the number of such cells below


# Mostly fitted to generated files, with a lost row counting eight times as much as a gained one.
_WEIGHTS: dict[Name | str, _Weights] = {
    Name.GIVEN: _Weights(1, 1, 1e-15, 1e-30),
    Name.SURE: _Weights(3, 90, 2e-6, 3e-5),
    Name.USUAL: _Weights(10, 5, 0.2, 0.3),
    "word": _Weights(1, 0.15, 0.3, 0.7),
    "phrase": _Weights(0.008, 0.001, 0.15, 0.05),  # of two or three words
    "prose": _Weights(7e-5, 2e-4, 0.2, 10),
    "question": _Weights(0.15, 0.009, 0.02, 0.1),  # surveys ask in their headers
    "key": _Weights(0.2, 0.01, 0.1, 0.03),  # as in "Source:"
    "number": _Weights(0.006, 0.001, 30, 2),
    "empty": _Weights(0.006, 0.005, 3, 0.09),
    "corner": _Weights(10, 0.05, 0.002, 0.2),  # pandas gives its row numbers no heading
    "repeat": _Weights(6e-6, 2e-4, 0.002, 1),  # it comes again in its column
}
_NARROW, _WIDE, _MARKED, _WIDE_AGAIN = 0.09, 9e-4, 3000, 0.3  # factors on a title row's odds
_HOPELESS = 1e-8  # of the best odds so far; below it, only a sure name could win
_LEAST = 1e-9  # for a whole title, so that the surest names outweigh any


def has_name(cells: Collection[str], names: Collection[str]) -> bool:
    return any(_key(cell) in names for cell in cells)


def header_odds(
    rows: list[list[str]], places: Sequence[int], names: Mapping[str, Name]
) -> Iterator[float]:
    """For each of the first rows: that it is the header, against that all rows are data.

    `places` are the rows' numbers before the empty ones were left out.
    """
    width, best, as_title, in_run = mode(map(_filled, rows)), 1.0, 1.0, False
    sure = [key for key, name in names.items() if name in (Name.SURE, Name.GIVEN)]
    for top, row in enumerate(rows[:TITLE_ROWS]):
        if (as_title < _HOPELESS * best or 0 < top == len(rows) - 1) and not has_name(row, sure):
            yield (as_title := 0)
            continue
        cells = _cells(row, [other for other in rows[top + 1 :] if other != row], names)
        odds = _joint([(x.header if len(cells) > 1 else x.lone_header) / x.data for x in cells])
        yield (odds := max(as_title, _LEAST) * (1e6 if _numbers_its_columns(row) else odds))
        best = max(best, odds)

        odds, is_wide = _joint([x.title / x.data for x in cells]), _filled(row) >= width
        odds *= (_WIDE_AGAIN if in_run else _WIDE) if is_wide else _NARROW
        is_marked = _is_marked(row, places[top : top + 6])
        in_run = is_wide and not is_marked  # as rows of data are, which must not add up to a title
        as_title *= min(odds, 1) if in_run else odds * (_MARKED if is_marked else 1)


def _cells(row: list[str], below: list[list[str]], names: Mapping[str, Name]) -> list[_Weights]:
    columns = enumerate(filter(any, zip_longest(row, *below, fillvalue="")))
    return [
        _weights(cell, rest, names, is_first=not n)
        for n, (cell, *rest) in columns
        if n < _COLUMNS or _key(cell) in names
    ]


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _numbers_its_columns(row: list[str]) -> bool:
    """As pandas does where they have no names."""
    return list(filter(None, row)) == [str(n) for n in range(max(2, _filled(row)))]


def _is_marked(row: list[str], places: Sequence[int]) -> bool:
    """As a title, by a colon or a gap. The next rows must lack one: some files double line ends."""
    cells, (own, *others) = list(filter(None, row)), places
    is_apart = len(others) > 1 and others[0] - own > 1 and others[-1] - others[0] < len(others)
    return is_apart or (cells[0].endswith(":") and not cells[-1].endswith(":"))


def _joint(odds: list[float]) -> float:
    """Cells are not independent, so only the one most against and the two most in favour count."""
    worst, *others = sorted(odds)
    return worst * prod(each for each in others[-2:] if each > 1)


def _weights(cell: str, below: list[str], names: Mapping[str, Name], is_first: bool) -> _Weights:
    counts, near = Counter(map(str.casefold, below)), below[:_NEAR]
    if cell and cell.casefold() in counts:
        return _WEIGHTS["repeat"]
    # Labels come again, so in a column of them a new word stands out.
    labels = [each for each in near if each and counts[each.casefold()] > 1]
    has_labels = 2 * len(labels) > len(near) and all(len(each.split()) < 3 for each in labels)
    kind = _kind(cell, names, has_labels)
    kinds = (kind, "prose") if kind == "question" else (kind,)
    alike = sum(_kind(x, names, has_labels) in kinds for x in near if " " in x or x not in labels)
    weights, trust = _WEIGHTS["corner" if is_first and not cell else kind], min(len(near), _TRUST)
    return weights._replace(data=(trust * alike / max(len(near), 1) + weights.data) / (trust + 1))


def _kind(cell: str, names: Mapping[str, Name], has_labels: bool) -> Name | str:
    if not cell:
        return "empty"
    if (name := names.get(_key(cell))) is Name.OF_TEXT:
        name = None if has_labels else Name.USUAL
    if name and (name is Name.GIVEN or cell[-1] not in ":?.!"):
        return name
    if cell[-1] == "?":
        return "question"
    words, longest = cell.split(), 7 if max(cell) >= "\u0e00" else 30  # Chinese has no spaces
    if cell[-1] == ":" and len(cell) <= longest:
        return "key"
    if len(cell) <= longest and (cell[0].isdecimal() or is_number(cell) or _YEAR.search(cell)):
        return "number"
    if len(cell) > longest or len(words) > 3 or cell[-1] in ".!。":
        return "prose"
    return "word" if len(words) == 1 or _key(words[-1]) in names else "phrase"


def _key(cell: str) -> str:
    return name_key(cell) if len(cell) < 300 else ""
