"""Texts with their right answers."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from headway.data.cells import Table, shown
from headway.data.columns import find_columns
from headway.data.dataset import firsts_of, group_column, length_summary, read_with_target, text_key
from headway.data.inputs import blank_faults, skipped_notes, skipped_rows
from headway.data.labels import Kind, encode, label_key, read_answers
from headway.errors import DataError, OptionError
from headway.options import Data, LabelOptions

__all__ = ["Labelled", "label_key", "read_labelled"]

_TOTAL = re.compile(r"(grand )?(total|sum|average|mean):?\s*", re.IGNORECASE)


@dataclass(eq=False)
class Labelled:
    texts: list[str]
    pairs: list[str] | None
    kind: Kind
    labels: list[str]
    targets: np.ndarray  # [n] indexes of labels, [n, labels] marks, or [n] numbers
    groups: list[str] | None  # an empty one is no group
    skipped: list[dict[str, Any]]
    columns: dict[str, Any]
    label_separator: str | None
    notes: list[str]
    table: Table
    places: list[int]  # of the examples, in table.rows

    @cached_property
    def summary(self) -> dict[str, Any]:
        """It is published with the model, so it quotes no row and no path."""
        counts: list[int] = []
        if self.kind != "number":
            several = self.kind == "multi"
            counts = (self.targets.sum(0) if several else np.bincount(self.targets)).tolist()
        return {
            "examples": len(self.texts),
            "skipped": len(self.skipped),
            "kind": self.kind,
            "columns": self.columns,
            "label_separator": self.label_separator,
            "labels": dict(zip(self.labels, counts, strict=True)),
        }

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(np.ascontiguousarray(self.targets).data)
        for part in (
            [self.kind, *map(label_key, self.labels)],
            self.texts,
            self.pairs,
            self.groups,
        ):
            for start in range(0, len(part or []), 1000):
                digest.update(json.dumps((part or [])[start : start + 1000]).encode())
            digest.update(b"\n")
        return digest.hexdigest()

    @cached_property
    def characters(self) -> int:
        return sum(map(len, self.texts)) + sum(map(len, self.pairs or ()))

    def text_keys(self) -> Iterator[str]:
        """Equal for texts that differ at most in case and spacing."""
        keys = map(text_key, self.texts)
        if self.pairs is None:
            return keys
        return map("\n".join, zip(keys, map(text_key, self.pairs), strict=True))

    @cached_property
    def originals(self) -> np.ndarray:
        """For each example, the first with the same key."""
        return firsts_of(self.text_keys())

    @cached_property
    def duplicates(self) -> int:
        return int((self.originals != np.arange(len(self.texts))).sum())

    @cached_property
    def conflicts(self) -> list[dict[str, Any]]:
        """The rows of each text that has different answers, and those answers."""
        differs = (self.targets != self.targets[self.originals]).reshape(len(self.texts), -1)
        found: dict[int, dict[str, Any]] = {}
        for index in np.flatnonzero(np.isin(self.originals, self.originals[differs.any(1)])):
            conflict = found.setdefault(self.originals[index], {"rows": [], "labels": []})
            conflict["rows"].append(self.table.numbers[self.places[index]])
            conflict["labels"].append(self.answer(index))
        return list(found.values())

    def answer(self, index: int | np.integer) -> str | list[str] | float:
        target = self.targets[index]
        if self.kind == "multi":
            return [self.labels[label] for label in np.flatnonzero(target)]
        return self.labels[target] if self.kind == "single" else float(target)

    def report(self) -> dict[str, Any]:
        words = np.array([len(text.split()) for text in self.texts])
        words += [len(pair.split()) for pair in self.pairs] if self.pairs else 0
        return self.summary | {
            "skipped": self.skipped,
            "lengths": length_summary(words),
            "duplicates": self.duplicates,
            "conflicts": self.conflicts,
        }


def read_labelled(
    data: Data,
    options: LabelOptions,
    like: dict[str, Any] | None = None,
) -> Labelled:
    """Options that are left out follow `like`, the summary of earlier data."""
    like, separator = like or {}, options.label_separator
    if separator is not None and (not separator or options.kind not in (None, "multi")):
        raise OptionError("--label-separator must not be empty, and goes with --kind multi.")
    table, target, aligned = read_with_target(data, options, like)
    grouping = group_column(table, options)
    columns = find_columns(table, options, like, target, grouping, labelled=True)
    assert columns.target is not None
    texts, pairs, faults = columns.read(table)
    faults = blank_faults(texts, pairs) | faults

    cells = list(map(str.strip, table.column(columns.target)))
    answers = read_answers(
        Counter(cell for place, cell in enumerate(cells) if place not in faults),
        options.kind or ("multi" if separator else like.get("kind")),
        separator or like.get("label_separator"),
    )
    faults = {i: answers.faults[c] for i, c in enumerate(cells) if c in answers.faults} | faults
    places = [place for place in range(len(cells)) if place not in faults]
    if answers.kind == "number" and places and _TOTAL.fullmatch(texts[places[-1]]):
        faults[places.pop()] = "it is a total"
    skipped = skipped_rows(table, faults)
    if not places:
        hint = "Check --text, --target and --kind."
        raise DataError(
            " ".join([f"{table.name} has no usable row.", *skipped_notes(skipped), hint])
        )

    def usable(column: list[str]) -> list[str]:
        return [column[place] for place in places]

    labels, targets, notes = encode(answers, usable(cells))
    found = Labelled(
        texts=usable(texts),
        pairs=None if pairs is None else usable(pairs),
        kind=answers.kind,
        labels=labels,
        targets=targets,
        groups=None if grouping is None else list(map(label_key, usable(table.column(grouping)))),
        skipped=skipped,
        columns=columns.names(table) | ({"target": None} if aligned else {}),
        label_separator=answers.separator,
        notes=table.notes + notes + skipped_notes(skipped),
        table=table,
        places=places,
    )
    if lone := [label for label, count in found.summary["labels"].items() if count == 1]:
        found.notes.append(f"Labels with one example: {len(lone):,}, such as {shown(lone[0])}.")
    if found.duplicates:
        found.notes.append(f"Rows that repeat an earlier text: {found.duplicates:,}.")
    for first in found.conflicts[:1]:
        found.notes.append(
            f"Texts with conflicting labels: {len(found.conflicts):,}, such as in rows "
            f"{', '.join(map(str, first['rows'][:5]))}."
        )
    return found
