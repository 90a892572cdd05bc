"""Reading a column of answers as classes, sets of classes or numbers."""

import json
import re
import unicodedata
from collections import Counter
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np

from headway.data.cells import cell_text, is_unicode, read_numbers, shown
from headway.errors import DataError

Kind = Literal["single", "multi", "number"]
_MAX_MARKS = 2_000_000_000  # examples times labels, when multi-label
_UNSEEN = " \u200b\u200e\u200f\ufeff"
_QUOTED = r"'([^']*)'|\"([^\"]*)\""


class Answers(NamedTuple):
    kind: Kind
    separator: str | None
    values: dict[str, Any]  # by the cell's text: a number, or a list of labels as spelled
    faults: dict[str, str]  # by the cell's text


def label_key(name: str) -> str:
    """Equal for the spellings of one label. Tools that pass 1 through a float write 1.0."""
    key = " ".join(unicodedata.normalize("NFKC", name).strip(_UNSEEN).casefold().split())
    return re.sub(r"^(-?\d+)\.0+$|(?<=\w)\.$", r"\1", key)


def read_answers(cells: Counter[str], kind: Kind | None, separator: str | None) -> Answers:
    """Each different cell is read once. `cells` counts them, without their outer spaces."""
    faults = {cell: fault for cell in cells if (fault := _fault(cell))}
    filled = [cell for cell in cells if cell not in faults]
    numbers, doubtful = read_numbers(filled) if kind in (None, "number") else ({}, [])
    if kind is None:
        mostly = 2 * sum(map(cells.__getitem__, numbers)) > sum(map(cells.__getitem__, filled))
        if mostly and (doubtful or not all(map(float.is_integer, numbers.values()))):
            kind = "number"
        else:
            several = any("|" in cell or _as_list(cell) is not None for cell in filled)
            kind = "multi" if several else "single"
    if kind == "number":
        for cell in doubtful:
            raise DataError(
                f"The comma in {cell} could mark decimals or thousands. Write the numbers with a "
                "point and no commas or, if they are classes, pass --kind single."
            )
        faults |= {cell: f"{shown(cell)} is not a number" for cell in filled if cell not in numbers}
        return Answers(kind, None, numbers, faults)

    separator = (separator or "|") if kind == "multi" else None
    values: dict[str, Any] = {}
    if separator and faults.pop("", None):  # that is how a spreadsheet says "none of them"
        values[""] = []
    for cell in filled:
        listed = _as_list(cell)
        if separator:
            parts = cell.split(separator) if listed is None else listed
        else:
            parts = listed if listed and len(listed) == 1 else [cell]
        values[cell] = list(filter(None, map(str.strip, parts)))
        if not values[cell] and listed is None:
            faults[cell] = _fault("")
        elif fault := next(filter(None, map(_fault, values[cell] if separator else parts)), ""):
            faults[cell] = fault
    return Answers(kind, separator, values, faults)


def _fault(cell: str) -> str:
    if not cell.strip():
        return "the label is empty"
    if cell[0] + cell[-1] == "{}" and '":' in cell:
        return "the label is a JSON object"
    return "" if is_unicode(cell) else "the label is not valid Unicode"


def _as_list(cell: str) -> list[str] | None:
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    with suppress(ValueError, RecursionError):
        return list(map(cell_text, json.loads(cell)))
    # pandas writes lists to CSV as Python prints them, and arrays with no commas.
    if not re.sub(_QUOTED, "", cell[1:-1]).strip(", \n"):
        return ["".join(groups) for groups in re.findall(_QUOTED, cell)]
    return None


def encode(answers: Answers, cells: list[str]) -> tuple[list[str], np.ndarray, list[str]]:
    """The labels' names, the targets of these usable cells, and notes."""
    if answers.kind == "number":
        return [], np.array([answers.values[cell] for cell in cells], np.float64), []
    counts = Counter(cells)
    spellings: dict[str, Counter[str]] = {}
    for cell, count in counts.items():
        for name in answers.values[cell]:
            spellings.setdefault(label_key(name), Counter())[name] += count
    # A tie goes by the spelling, not by the order of the rows.
    names = {key: max(sorted(seen)[::-1], key=seen.__getitem__) for key, seen in spellings.items()}
    keys = sorted(names, key=_natural)
    indexes = {key: index for index, key in enumerate(keys)}
    found = [[indexes[label_key(name)] for name in answers.values[cell]] for cell in counts]
    if answers.kind == "single":
        distinct = np.array(found, np.int64)[:, 0]
    elif len(cells) * len(keys) > _MAX_MARKS:
        raise DataError(f"{len(keys):,} labels are too many. Check --target and --kind.")
    else:
        distinct = np.zeros((len(found), len(keys)), bool)
        for row, labels in zip(distinct, found, strict=True):
            row[labels] = True
    merged = [key for key in keys if len(spellings[key]) > 1]
    notes = [
        f"Labels with merged spellings: {len(merged):,}, such as {shown(names[key])} for "
        f"{', '.join(map(shown, list(spellings[key])[:5]))}."
        for key in merged[:1]
    ]
    if counts[""]:
        notes.append(f"Rows whose empty cell counts as no labels: {counts['']:,}.")
    places = {cell: place for place, cell in enumerate(counts)}
    return [names[key] for key in keys], distinct[[places[cell] for cell in cells]], notes


def _natural(key: str) -> tuple[Any, ...]:
    """-1, 2, 10, class 2, class 10."""
    if re.fullmatch(r"[-+]?\d+(\.\d+)?", key):
        return 0, float(key), key
    return 1, re.sub(r"\d+", lambda digits: digits[0].zfill(20), key), key
