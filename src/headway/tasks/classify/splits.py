"""Which rows are trained on, and which are scored."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from headway.checkpoint.files import read_json, write_json
from headway.data.labelled import Labelled
from headway.errors import OptionError
from headway.options import TrainOptions
from headway.runtime import Runtime
from headway.tasks.classify.labels import targets_for
from headway.tasks.classify.predict import taken
from headway.tasks.findings import excerpt
from headway.tasks.finetuning import held_out, note_overlap


class Rows(NamedTuple):
    texts: list[str]
    pairs: list[str] | None
    targets: np.ndarray
    numbers: list[int]  # in their file

    @classmethod
    def of(cls, data: Labelled, targets: np.ndarray) -> Rows:
        return cls(data.texts, data.pairs, targets, [data.table.numbers[x] for x in data.places])

    def at(self, places: np.ndarray) -> Rows:
        texts, numbers = taken(self.texts, self.pairs, places.tolist()), np.array(self.numbers)
        return Rows(*texts, self.targets[places], numbers[places].tolist())

    def save(self, path: Path) -> None:
        """As much as a report quotes."""
        parts = (each and list(map(excerpt, each)) for each in (self.texts, self.pairs))
        write_json(path, [*parts, self.numbers])

    @classmethod
    def load(cls, path: Path, targets: np.ndarray) -> Rows:
        texts, pairs, numbers = read_json(path)
        return cls(texts, pairs, targets, numbers)


def given_splits(sources: dict[str, Labelled], runtime: Runtime) -> dict[str, Rows]:
    data, splits = sources["train"], {}
    for name, each in sources.items():
        if (each.pairs is None) != (data.pairs is None):
            raise OptionError(f"--{name} and the training data must both be pairs, or neither.")
        splits[name] = Rows.of(each, targets_for(each, data.labels, "the training data"))
    note_overlap(sources, runtime)
    return splits


def with_validation(
    splits: dict[str, Rows], data: Labelled, options: TrainOptions, affordable: float
) -> dict[str, Rows]:
    """`affordable` is about how many rows the budget can train on."""
    wanted = 1000 if data.kind == "multi" else 500  # several labels each need a threshold too
    if not (held := held_out(data, len(data.texts), options, affordable, wanted)).any():
        return splits
    whole = splits["train"]
    return splits | {
        "train": whole.at(np.flatnonzero(~held)),
        "valid": whole.at(np.flatnonzero(held)),
    }
