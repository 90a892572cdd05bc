"""Texts without answers: those to use a model on, and those that teach it to write."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from headway.data.cells import Table, is_empty, plain
from headway.data.columns import Finder, find_columns, locate, remembered
from headway.data.table import is_table, read_table
from headway.errors import DataError
from headway.options import Data, DataOptions


@dataclass
class Inputs:
    table: Table
    texts: list[Any]  # one for every row: text, or the messages of a chat
    pairs: list[str] | None  # second texts, or the contexts of questions
    faults: dict[int, str]  # by the row's index
    notes: list[str]
    columns: dict[str, Any]

    @classmethod
    def of(cls, texts: list[Any], pairs: list[str] | None = None) -> Inputs:
        return cls(Table("The list", [], [], []), texts, pairs, {}, [], {})

    def usable(self, faults: dict[int, str]) -> list[int]:
        return [row for row in range(len(self.texts)) if row not in faults]


def read_inputs(data: Data, options: DataOptions, like: dict[str, Any] | None = None) -> Inputs:
    """`like` is the summary of the model's training data."""
    paired = bool(((like or {}).get("columns") or {}).get("pair"))
    return inputs_of(read_table(data, options, remembered(like), paired), options, like)


def inputs_of(
    table: Table, options: DataOptions, like: dict[str, Any] | None, names: Sequence[str] = ()
) -> Inputs:
    """`names` are usual for the text's column."""
    finder = Finder(table, like)
    if not options.text and not finder.remembered("text") and (usual := finder.named(*names)):
        options = replace(options, text=[table.name_of(usual[0])])
    columns = find_columns(table, options, like)
    return Inputs(table, *columns.read(table), table.notes, columns.names(table))


def single(like: dict[str, Any]) -> dict[str, Any]:
    """For a task that reads no pairs, whatever columns the model remembers."""
    return like | {"columns": (like.get("columns") or {}) | {"pair": None}}


def parts_of(
    items: Any, like: dict[str, Any] | None, blanks: bool = False
) -> tuple[list[str], list[str] | None]:
    """The texts and pairs of a Python call: strings, dicts or a frame. `blanks` allows None."""
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise DataError(f"Expected a list of texts or dicts, not {type(items).__name__}.")
    if isinstance(items, list | tuple) or not is_table(items, DataOptions()):
        items = [
            None if blanks and item is None else _as_record(number, item, like)
            for number, item in enumerate(items, 1)
        ]
        if not items:
            return [], None
        if len({len(item) for item in items if item}) > 1:
            raise DataError("Some items have a `pair` and some have none. Pass them apart.")
        like = None
    inputs = read_inputs(items, DataOptions(), like)
    for place, fault in inputs.faults.items():
        raise DataError(f"Item {place + 1} cannot be used: {fault}.")
    return inputs.texts, inputs.pairs


def with_blanks(items: Iterable[Any]) -> tuple[list[Any], dict[int, str]]:
    """A frame's column has None, NaN or NA for an empty cell. Returns their faults too."""
    items = list(items)
    gaps = {
        place: "the text is blank"
        for place, item in enumerate(items)
        if all(map(_is_gap, item.values() if isinstance(item, Mapping) and item else [item]))
    }
    blank = None if any(isinstance(item, Mapping) for item in items) else ""  # a row, or a text
    return [blank if place in gaps else item for place, item in enumerate(items)], gaps


def _is_gap(cell: Any) -> bool:
    return plain(cell) is None or type(cell).__name__ in ("NAType", "NaTType")


def _as_record(number: int, item: Any, like: dict[str, Any] | None) -> dict[str, str]:
    """Each item may be keyed in its own way, so each is brought to `text` and `pair`."""
    columns = (like or {}).get("columns") or {}
    item = {"text": item} if isinstance(item, str) else item
    if not isinstance(item, Mapping):
        raise DataError(f"Item {number} is {type(item).__name__}, not text or a dict.")
    cells = {str(key).casefold(): value for key, value in item.items()}
    own = [name.casefold() for name in columns.get("text", [])]
    keys = own if own and set(own) <= cells.keys() else ["text"]
    seconds = [(columns.get("pair") or "pair").casefold(), "pair"]
    seconds = [key for key in seconds if key in cells and key not in keys]
    if bool(seconds) != bool(columns.get("pair")) and columns:
        wanted = "a dict of `text` and `pair`" if columns.get("pair") else "one text, with no pair"
        raise DataError(f"Item {number} does not fit this model, which takes {wanted}.")
    for key in keys + seconds[:1]:
        if not isinstance(cells.get(key), str):
            names = " and ".join(map(repr, own if key not in cells and own else [key]))
            raise DataError(f"Item {number} needs text under {names}. It has {list(item)[:20]}.")
    texts = [cells[key] for key in keys]
    record = {"text": texts[0] if len(texts) == 1 else "\n".join(filter(str.strip, texts))}
    return record | {"pair": cells[seconds[0]]} if seconds else record


@contextmanager
def or_as_plain_text(data: Data) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        if isinstance(data, str | os.PathLike) and os.path.isfile(data):  # noqa: PTH113
            raise DataError(f"{error} To read it as plain text, pass --format text.") from None
        raise


def read_examples(
    table: Table, options: DataOptions, like: dict[str, Any] | None
) -> tuple[list[str], dict[str, Any], list[dict[str, Any]]]:
    """A table's usable texts, the columns that they came from, and the rows skipped."""
    inputs = inputs_of(table, options, single(like or {}))
    if inputs.pairs is not None:
        raise DataError("--pair has no use here. To join columns, pass --text for each.")
    faults = blank_faults(inputs.texts, None) | inputs.faults
    texts = [text for place, text in enumerate(inputs.texts) if place not in faults]
    return texts, inputs.columns, skipped_rows(inputs.table, faults)


def blank_faults(texts: list[str], pairs: list[str] | None) -> dict[int, str]:
    return {
        place: f"the {what} is blank"
        for column, what in ((pairs or [], "second text"), (texts, "text"))
        for place, text in enumerate(column)
        if not text or text.isspace()
    }


def without_blank_rows(inputs: Inputs, data: Data) -> Inputs:
    """For tasks that can use a typed "", but should invent nothing for a table's empty cell."""
    blanks = blank_faults(inputs.texts, None)
    if isinstance(data, list | tuple):
        table, rows = inputs.table, inputs.table.rows
        columns = [locate(table, name, "--text") for name in inputs.columns["text"]]
        blanks = {n: blanks[n] for n in blanks if all(plain(rows[n][i]) is None for i in columns)}
    return replace(inputs, faults=blanks | inputs.faults)


def skipped_rows(table: Table, faults: dict[int, str]) -> list[dict[str, Any]]:
    filled = (place for place in sorted(faults) if not is_empty(table.rows[place]))
    return [{"row": table.numbers[place], "reason": faults[place]} for place in filled]


def skipped_notes(skipped: list[dict[str, Any]]) -> list[str]:
    return [
        f"Rows skipped: {len(skipped):,}, such as row {first['row']}, because {first['reason']}."
        for first in skipped[:1]
    ]
