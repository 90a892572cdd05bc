"""Finding the columns that hold the text and the answers."""

import re
from collections.abc import Iterable
from enum import Enum, auto
from itertools import islice, pairwise, starmap
from typing import Any, NamedTuple

from headway.data.cells import MAX_CELL, Table, cell_text, is_empty, is_number, is_unicode, shown
from headway.errors import DataError
from headway.options import DataOptions
from headway.text.language import CODES

_TEXTS = {
    *("text", "sentence", "review", "tweet", "comment", "message", "content", "body", "document"),
    *("utterance", "query", "question", "prompt", "input", "description", "article", "feedback"),
    *("title", "headline", "subject", "abstract", "summary", "completion", "response", "answer"),
}
_TARGETS = {
    *("label", "labels", "target", "class", "classes", "category", "categories", "sentiment"),
    *("intent", "topic", "topics", "emotion", "emotions", "tag", "tags", "polarity", "y"),
    *("score", "rating", "stars", "similarity"),
}
_PAIRS = [
    *(("text", "pair"), ("text", "text pair"), ("premise", "hypothesis"), ("question", "sentence")),
    *((f"{stem} 1", f"{stem} 2") for stem in ("sentence", "text", "question")),
    *((f"{stem} a", f"{stem} b") for stem in ("sentence", "text")),
]
_ASIDE_NAME = re.compile(r"(.* )?(id|idx|index|uuid|url|date|timestamp)|(unnamed|predicted) .*")
_ASIDE_CELL = re.compile(r"https?://\S+|\d{1,4}([-/.])\d\d?\1\d{1,4}([ T][\d:.+\-Z APM]+)?")
_BESIDE_A_LANGUAGE = "text", "sentence", "phrase", "word", "translation"
_OTHER_ROLES = "pair", "context", "target"
_SAMPLE = 1000  # rows


class Name(Enum):
    """How far a column's name shows that its row is the header."""

    GIVEN = auto()  # in an option
    SURE = auto()
    USUAL = auto()  # it may be a title or data, as "Rating" may
    OF_TEXT = auto()  # usual, but not for a column of labels


KNOWN_NAMES = (
    dict.fromkeys(["id", *_TEXTS, *(name for pair in _PAIRS for name in pair)], Name.OF_TEXT)
    | dict.fromkeys(["texts", "sentences", "reviews", "tweets", "comments"], Name.OF_TEXT)
    | dict.fromkeys(_TARGETS, Name.USUAL)
    | dict.fromkeys(["text", "label"], Name.SURE)
)


class Columns(NamedTuple):
    text: list[int]
    pair: int | None
    target: int | None

    def names(self, table: Table) -> dict[str, Any]:
        pair, target = (None if i is None else table.name_of(i) for i in (self.pair, self.target))
        return {"text": list(map(table.name_of, self.text)), "pair": pair, "target": target}

    def read(self, table: Table) -> tuple[list[str], list[str] | None, dict[int, str]]:
        """The text and the pair of every row, and the faults of the rows that cannot be used."""
        parts = [table.column(index) for index in self.text]
        joined = ("\n".join(filter(str.strip, row)) for row in zip(*parts, strict=True))
        texts = parts[0] if len(parts) == 1 else list(joined)
        pairs = None if self.pair is None else table.column(self.pair)
        faults = dict(table.faults)
        for column in (texts, pairs or []):
            for place, text in enumerate(column):
                if len(text) > MAX_CELL:
                    faults[place] = f"the text has over {MAX_CELL:,} characters"
                elif not is_unicode(text):
                    faults[place] = "the text is not valid Unicode"
        return texts, pairs, faults


def name_key(name: str) -> str:
    """The same for reviewText, Review Text and review_text."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z])(?=\d)", " ", name)
    return " ".join(re.findall(r"[^\W_]+", spaced)).casefold() or name.strip()


def language_named(name: str) -> str | None:
    """`de` for a column called de, de-DE, text_de, German or German (CH)."""
    words = [word for word in name_key(name).split() if word not in _BESIDE_A_LANGUAGE]
    regional = re.fullmatch(r"[a-z]{2}[-_][A-Z]{2}|[^\W_]+ \([A-Z]{2}\)", name.strip())
    return CODES.get(words[0]) if (len(words) == 1 or regional) and words[0] != "id" else None


def remembered(like: dict[str, Any] | None) -> list[str]:
    columns = (like or {}).get("columns") or {}
    return list(filter(None, [*columns.get("text", []), *map(columns.get, _OTHER_ROLES)]))


def matches(table: Table, name: str) -> list[int]:
    if exact := [index for index, each in enumerate(table.header) if each == name]:
        return exact
    key = name_key(name).replace(" ", "")
    return [i for i, each in enumerate(table.header) if name_key(each).replace(" ", "") == key]


def locate(table: Table, name: str, flag: str) -> int:
    if len(found := matches(table, name)) == 1:
        return found[0]
    if re.fullmatch(r"[0-9]{1,6}", name) and 1 <= int(name) <= len(table.header):
        return int(name) - 1
    raise DataError(
        f"{table.name} has {'more than one' if found else 'no'} column {shown(name)}. Pass {flag} "
        f"with a name or a position: {listed(table, range(len(table.header)))}."
    )


class Finder:
    """Gives each of a table's columns to at most one role."""

    def __init__(self, table: Table, like: dict[str, Any] | None, *taken: int | None) -> None:
        self.table, self.taken = table, set(taken)
        self.before = (like or {}).get("columns") or {}

    def given(self, names: Iterable[str | int | None], flag: str) -> list[int]:
        found = [locate(self.table, str(name), flag) for name in names if name is not None]
        for index in filter(self.taken.__contains__, found):
            name = self.table.name_of(index)
            raise DataError(f"Column {name} cannot be both {flag} and something else.")
        return self.take(found)

    def remembered(self, role: str) -> list[int]:
        """As in the model's training data. Positions say little about another file."""
        names = self.before.get(role) or []
        names = [names] if isinstance(names, str) else names
        found = [[] if name.isdecimal() else self._free(name) for name in names]
        return self.take([each[0] for each in found]) if all(found) else []

    def named(self, *names: str) -> list[int]:
        """By the first of these names that a free column has."""
        return self.take(next(filter(None, map(self._free, names)), [])[:1])

    def together(self, *names: str | None) -> list[int]:
        """A column for each of these names, or none if any is missing or in doubt."""
        found = [self._free(name) if name else [] for name in names]
        return self.take([each[0] for each in found]) if all(len(x) == 1 for x in found) else []

    def filled(self) -> dict[int, float]:
        """The free columns with words in them, and the mean length of their cells."""
        keys = list(map(name_key, self.table.header))
        return {
            index: sum(map(len, cells)) / len(cells)
            for index, cells in _sample(self.table, 2000).items()
            if index not in self.taken
            and not _is_aside(keys[index], cells)
            and (len(cells) < 10 or not _is_label(cells) or _is_prose(cells))
            and not all(map(is_number, cells))
        }

    def take(self, indexes: list[int]) -> list[int]:
        self.taken.update(indexes)
        return indexes

    def left(self, among: Iterable[int]) -> list[int]:
        return [index for index in among if index not in self.taken]

    def _free(self, name: str) -> list[int]:
        return self.left(matches(self.table, name))


def find_columns(
    table: Table,
    options: DataOptions,
    like: dict[str, Any] | None,
    target: int | None = None,
    group: int | None = None,
    labelled: bool = False,
) -> Columns:
    """Of texts or pairs with labels: by the options, else as in `like`, by name, or by content."""
    finder, sample = Finder(table, like, target), _sample(table)
    before, keys = finder.before, list(map(name_key, table.header))
    useful = [i for i in sample if i != group and not _is_aside(keys[i], sample[i])]
    text, pair = finder.given(options.text or [], "--text"), finder.given([options.pair], "--pair")

    names = remembered(like)
    # Positions say little about a file that is laid out in another way.
    if not all(map(str.isdecimal, names)) or all({*matches(table, n)} & {*useful} for n in names):
        if target is None:
            target = next(iter(finder.together(before.get("target"))), None)
        text, pair = _as_before(finder, text, pair)
    if not pair and (before.get("pair") or not (before or text)):
        if not text and (both := next(filter(None, starmap(finder.together, _PAIRS)), None)):
            text, pair = both[:1], both[1:]
        elif text:
            pair = finder.together("pair") or finder.together("text_pair")

    free = finder.left(sample)
    answers = _by_name(keys, free, {"label", "labels"}) or _by_name(keys, free, _TARGETS)
    if not text:
        left = [i for i in finder.left(useful) if i not in answers] if len(keys) > 1 else free
        prose = [i for i in left if _is_prose(sample[i])]
        if before.get("pair") and not pair and len(prose) == 2:
            prose, pair = prose[:1], finder.take(prose[1:])
        words = [i for i in left if not _is_label(sample[i])]
        named = _by_name(keys, prose or left, _TEXTS, last_word=True)
        found = _by_name(keys, finder.left(sample), {"text"}) or named or prose or words or left
        text = finder.take([only(table, found, "the text", "--text")])
        if before.get("text") and len(keys) > 1:
            wanted = ", ".join(map(shown, before["text"]))
            table.notes.append(
                f"The text was read from {listed(table, text)}, in place of {wanted}."
            )
    if before.get("pair") and not pair:
        prose = [i for i in finder.left(useful) if _is_prose(sample[i])]
        pair = finder.take([only(table, prose, "the second text of each pair", "--pair")])
    if labelled and target is None:
        left = [i for i in finder.left(useful) if not _is_prose(sample[i])]
        named = finder.left(answers) or _by_name(keys, left, _TARGETS, last_word=True)
        found = named or [i for i in left if _is_label(sample[i])] or left
        target = only(table, found, "the labels", "--target")
    return Columns(text, next(iter(pair), None), target if labelled else None)


def _as_before(finder: Finder, text: list[int], pair: list[int]) -> tuple[list[int], list[int]]:
    """Those that were not given, by the names that they had in the model's training data."""
    table, firsts = finder.table, [] if text else finder.before.get("text", [])
    second = [finder.before["pair"]] if finder.before.get("pair") and not pair else []
    if found := finder.together(*firsts, *second):
        return text or found[: len(firsts)], pair or found[len(firsts) :]
    there = [name for name in firsts if len(finder.left(matches(table, name))) == 1]
    for name in (name for name in firsts if there and name not in there):
        raise DataError(
            f"{table.name} has no column {shown(name)}, which the model reads with "
            f"{shown(there[0])}. Pass --text for each: {listed(table, range(len(table.header)))}."
        )
    return text, pair


def _sample(table: Table, longest: int = 200) -> dict[int, list[str]]:
    """Each column's filled cells, from rows all through the table, since it may be sorted."""
    table = table.first or table
    step = max(1, len(table.rows) // _SAMPLE) | 1  # odd, as every other row may be empty
    rows = (table.rows[i] for i in range(0, len(table.rows), step) if i not in table.faults)
    kept = list(islice((row for row in rows if not is_empty(row)), 2 * _SAMPLE))
    columns = range(len(table.header))
    return {i: [x for r in kept if (x := cell_text(r[i])[:longest].strip())] for i in columns}


def _by_name(
    keys: list[str], among: list[int], names: set[str], last_word: bool = False
) -> list[int]:
    return [i for i in among if (keys[i].rpartition(" ")[2] if last_word else keys[i]) in names]


def _is_aside(key: str, cells: list[str]) -> bool:
    """Empty, or ids, dates or links."""
    if _ASIDE_NAME.fullmatch(key) or all(map(_ASIDE_CELL.fullmatch, cells)):
        return True
    if len(set(cells)) < len(cells) or len(cells) < 4:
        return False
    if all(map(str.isdecimal, cells)):
        return all(int(a) < int(b) for a, b in pairwise(cells)) or len(set(map(len, cells))) == 1
    return all(re.fullmatch(r"(?=.*\d)[\w-]+", c, re.ASCII) and not is_number(c) for c in cells)


def _is_prose(cells: list[str]) -> bool:
    # Chinese, Japanese and Thai put no spaces between words.
    long = sum(c.count(" ") > 1 or (len(c) > 7 and max(c) >= "\u0e00") for c in cells)
    lists = sum(cell[0] + cell[-1] == "[]" for cell in cells)
    return 2 * (long - lists) > len(cells) and len(set(cells)) > min(len(cells) / 2, 200)


def _is_label(cells: list[str]) -> bool:
    return 2 * sum(map(is_number, cells)) > len(cells) or 3 * len(set(cells)) <= 2 * len(cells)


def only(table: Table, found: list[int], what: str, flag: str) -> int:
    if len(found) == 1:
        return found[0]
    way = " (a column, or a file with one on each line)" if flag == "--target" else ""
    if found:
        raise DataError(
            f"Several columns of {table.name} could hold {what}: {listed(table, found)}. "
            f"Choose with {flag}."
        )
    raise DataError(
        f"No column of {table.name} seems to hold {what}. It has "
        f"{listed(table, range(len(table.header)))}. Pass {flag}{way}."
    )


def listed(table: Table, indexes: Iterable[int]) -> str:
    row = next((row for row in table.rows if not is_empty(row)), table.header)
    names = [
        f"{i + 1} {shown(table.header[i])}"
        if table.has_header
        else f"{i + 1} (as in {shown(cell_text(row[i]))})"
        for i in islice(indexes, 21)
    ]
    return ", ".join(names[:20] + ["..."] * (len(names) > 20))
