"""From documents to logits, and from logits to results."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headway.checkpoint.folder import Bundle
from headway.config import Config
from headway.data.documents import Documents
from headway.data.inputs import blank_faults
from headway.engine import Inference
from headway.errors import DataError, ModelError
from headway.runtime import Runtime
from headway.tasks.reading import outputs
from headway.tasks.results import around_faults
from headway.text.windows import Windows

_TEXTS_AT_ONCE = 4096


@dataclass
class Contribution:
    text: str  # a word or, in a long text, a run of them
    part: str  # "text" or "pair"
    start: int
    end: int
    weight: float  # what it adds to the label's log odds, or to the value


@dataclass
class Classification:
    """Fields that do not apply to the model's kind are None."""

    label: str | None = None  # the likeliest
    score: float | None = None
    scores: dict[str, float] | None = None  # by label, likeliest first
    labels: list[str] | None = None  # all that reach their thresholds
    value: float | None = None
    explanation: list[Contribution] | None = None
    error: str | None = None  # why an item of a list has no result


def odds(logits: Tensor, kind: str) -> np.ndarray:
    """Probabilities, or for a number the values themselves."""
    squash = {"single": lambda x: x.softmax(-1), "multi": torch.sigmoid, "number": lambda x: x}
    return squash[kind](logits.double()).numpy()


def taken(
    texts: list[str], pairs: list[str] | None, rows: list[int]
) -> tuple[list[str], list[str] | None]:
    return [texts[row] for row in rows], pairs and [pairs[row] for row in rows]


def check_can_classify(config: Config) -> None:
    if config.head != "labels":
        raise ModelError(
            "This model has not been trained to classify, so its answers would be random. "
            "Train it first: headway train classify DATA --base MODEL"
        )
    if config.label_kind == "number" and config.num_labels > 1:
        raise ModelError(f"This model predicts {config.num_labels} numbers; one is supported.")


class Classifier:
    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        config, info = bundle.network.config, bundle.info
        check_can_classify(config)
        self.bundle, self.runtime, self.kind = bundle, runtime, config.label_kind
        self.labels: list[str] = info["labels"]
        self.thresholds = np.array(info.get("thresholds", 0.5))
        self.window = info.get("window", config.max_len)
        self.like = info["data"] | {"kind": self.kind}

    def each(
        self, texts: list[str], pairs: list[str] | None, faults: dict[int, str]
    ) -> Iterator[Any]:
        """A result for each row, or `Unusable` for one that is blank or has a fault."""
        faults = blank_faults(texts, pairs) | faults
        found = self.odds(*taken(texts, pairs, [n for n in range(len(texts)) if n not in faults]))
        return around_faults(len(texts), faults, chain.from_iterable(map(self.results, found)))

    def odds(self, texts: Sequence[str], pairs: Sequence[str] | None) -> Iterator[np.ndarray]:
        """In order, some thousands of rows at a time."""
        columns, network = self.like.get("columns"), self.bundle.network
        if columns and texts and bool(columns["pair"]) != bool(pairs):
            raise DataError(
                "This model reads single texts, not pairs."
                if pairs
                else "This model reads pairs. Pass a table with both texts, --pair TEXT, or in "
                "Python a dict of text and pair."
            )
        cutter = Windows(self.bundle.tokenizer, self.window, bool(pairs))
        characters = sum(map(len, [*texts, *(pairs or ())]))
        inference = Inference(network, self.runtime, characters / 4)
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            part = slice(first, first + _TEXTS_AT_ONCE)
            documents = Documents.encode(cutter, texts[part], pairs and pairs[part])
            yield odds(outputs(inference, documents), self.kind)

    def results(self, rows: np.ndarray) -> Iterator[Classification]:
        if self.kind == "number":
            yield from (Classification(value=value) for value in rows[:, 0].tolist())
            return
        for row, reached in zip(rows, rows >= self.thresholds, strict=True):
            order = (-row).argsort(kind="stable")
            names = [self.labels[index] for index in order.tolist()]
            scores = dict(zip(names, row[order].tolist(), strict=True))
            result = Classification(names[0], scores[names[0]], scores)
            if self.kind == "multi":
                result.labels = [self.labels[index] for index in order[reached[order]].tolist()]
            yield result
