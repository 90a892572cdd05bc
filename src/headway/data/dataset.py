"""Texts with right answers that are more than a label: other texts, or stretches of their own."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from headway.data.cells import Table, is_empty
from headway.data.columns import locate, matches, remembered
from headway.data.files import is_folder
from headway.data.inputs import skipped_notes, skipped_rows
from headway.data.labels import label_key
from headway.data.table import is_table, read_table
from headway.errors import DataError
from headway.options import Data, DataOptions, LabelOptions, as_path


class Example(NamedTuple):
    """All its parts can be written as JSON."""

    text: Any  # or the messages of a chat
    answers: list[Any]
    context: str = ""  # of a question

    @property
    def characters(self) -> int:
        return len(str(self.text)) + len(self.context)


@dataclass(eq=False)
class Dataset:
    examples: list[Example]
    table: Table
    places: list[int]  # of the examples, in table.rows
    faults: dict[int, str]  # of the other rows
    columns: dict[str, Any]
    groups: list[str] | None
    notes: list[str]
    facts: dict[str, Any] = field(default_factory=dict)  # for the summary

    @classmethod
    def of(
        cls,
        table: Table,
        example_at: Callable[[int], Example],  # raises DataError with the row's fault
        faults: dict[int, str],
        columns: dict[str, Any],
        group: int | None,
    ) -> Dataset:
        found, faults = {}, dict(faults)
        for place in range(len(table.rows)):
            try:
                if place not in faults:
                    found[place] = example_at(place)
            except DataError as error:
                faults[place] = str(error)
        notes = skipped_notes(skipped_rows(table, faults))
        if not found:
            raise DataError(" ".join([f"{table.name} has no usable row.", *notes]))
        cells = None if group is None else table.column(group)
        groups = cells and [label_key(cells[place]) for place in found]
        examples = list(found.values())
        return cls(examples, table, list(found), faults, columns, groups, table.notes + notes)

    @cached_property
    def skipped(self) -> list[dict[str, Any]]:
        return skipped_rows(self.table, self.faults)

    @property
    def summary(self) -> dict[str, Any]:
        """It is published with the model, so it quotes no row and no path."""
        counts = {"examples": len(self.examples), "skipped": len(self.skipped)}
        return counts | {"columns": self.columns} | self.facts

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(json.dumps(self.groups).encode())
        for part in compact(self.examples):
            digest.update(json.dumps(part).encode())
        return digest.hexdigest()

    @cached_property
    def originals(self) -> np.ndarray:
        """For each example, the first that shares its context or, without one, its text."""
        if not isinstance(self.examples[0].text, str):
            return _longest_forms([example.text for example in self.examples])
        return firsts_of(map(cache(text_key), (x.context or x.text for x in self.examples)))

    def text_keys(self) -> Iterator[tuple[str, str]]:
        return ((text_key(str(each.text)), each.context) for each in self.examples)

    def report(self) -> dict[str, Any]:
        in_context = cache(lambda context: len(context.split()))
        words = [len(str(x.text).split()) + in_context(x.context) for x in self.examples]
        return {
            **{"labels": {}} | self.summary,
            "skipped": self.skipped,
            "lengths": length_summary(np.array(words)),
            "duplicates": len(self.examples) - len(set(self.text_keys())),
        }


def compact(examples: list[Example]) -> Iterator[list[Any]]:
    """For JSON. A context that came before is the number of the example that had it."""
    firsts: dict[str, int] = {}
    for number, (text, answers, context) in enumerate(examples):
        first = firsts.setdefault(context, number)
        yield [text, answers, context if first == number else first]


def expanded(rows: list[list[Any]]) -> list[Example]:
    return [Example(a, b, c if isinstance(c, str) else rows[c][2]) for a, b, c in rows]


def _longest_forms(chats: list[Any]) -> np.ndarray:
    """Logs often hold one chat at several lengths, and those count as copies."""
    longest, ends = dict[int, int](), [0] * len(chats)  # by the hash of a chat's first messages
    for number in sorted(range(len(chats)), key=lambda n: -len(chats[n])):
        for message in chats[number]:
            ends[number] = hash((ends[number], message["role"], text_key(message["content"])))
            longest.setdefault(ends[number], number)
    return firsts_of(str(longest[end]) for end in ends)


def text_key(text: str) -> str:
    return " ".join(text.casefold().split())


def firsts_of(keys: Iterable[str]) -> np.ndarray:
    firsts: dict[str, int] = {}
    return np.array([firsts.setdefault(key, index) for index, key in enumerate(keys)])


def length_summary(words: np.ndarray) -> dict[str, int]:
    lengths = np.percentile(words, [0, 50, 95, 100], method="nearest").tolist()
    return dict(zip(("min", "median", "p95", "max"), lengths, strict=True))


def group_column(table: Table, options: LabelOptions) -> int | None:
    return None if options.group is None else locate(table, str(options.group), "--group")


def read_with_target(
    data: Data, options: LabelOptions, like: dict[str, Any], usual: Iterable[str] = ()
) -> tuple[Table, int | None, bool]:
    """The table, the column that --target gives, and whether that came from a file of its own."""
    target = None if options.target is None else str(options.target)
    is_file = target is not None and os.access(as_path(target), os.F_OK) and not is_folder(target)
    names = [*usual, *remembered(like), str(options.group or ""), "" if is_file else target or ""]
    table = read_table(data, options, names, columns_needed=not is_file)
    # A wrong guess could make a class of a column's name. Files to score get only the note, as
    # they share the training file's options.
    is_settled = target and not target.isdecimal() and matches(table, target)
    if table.doubt and not like and not is_settled:
        raise DataError(table.doubt)
    if target is None:
        return table, None, False
    if matches(table, target) or (target.isdecimal() and is_table(data, options)) or not is_file:
        if not matches(table, target) and not target.isdecimal() and set(target) & set("./\\"):
            raise DataError(f"--target {target} is neither a file nor a column of {table.name}.")
        return table, locate(table, target, "--target"), False

    unit = options.unit if table.is_plain else None
    answers = read_table(target, DataOptions(format="text", encoding=options.encoding, unit=unit))
    for longer, shorter in ((table, answers), (answers, table)):
        while len(longer.rows) > len(shorter.rows) and is_empty(longer.rows[-1]):
            longer.rows.pop()
    if len(table.rows) != len(answers.rows):
        row = "line" if table.is_plain else "row"
        raise DataError(
            f"{table.name} has {len(table.rows):,} {row}s and {answers.name} has "
            f"{len(answers.rows):,} lines. They must match one for one."
        )
    rows = [(*row, *answer) for row, answer in zip(table.rows, answers.rows, strict=True)]
    name = "target" if "label" in table.header else "label"
    return replace(table, header=[*table.header, name], rows=list(rows)), len(table.header), True
