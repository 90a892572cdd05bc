"""What lies behind a model's scores, for a report to show. Each task fills in what applies."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

_MISTAKES, _SAMPLES, _CHARACTERS = 20, 8, 700


class Case(NamedTuple):
    given: str
    wanted: str
    said: str
    confidence: float | None = None
    row: int | None = None  # in its file


@dataclass
class Findings:
    trivial: str = ""  # how the baseline gets its results
    baseline: dict[str, Any] = field(default_factory=dict)  # its scores
    confusions: Counter[tuple[str, str]] = field(default_factory=Counter)  # wanted, then said
    calibration: tuple[np.ndarray, np.ndarray] | None = None  # confidences, and which were right
    numbers: tuple[np.ndarray, np.ndarray] | None = None  # wanted, then said
    mistakes: list[Case] = field(default_factory=list)  # the worst first
    samples: list[Case] = field(default_factory=list)


class Scored(NamedTuple):
    scores: dict[str, Any]
    data: dict[str, Any]  # its summary
    findings: Findings | None  # if a report was asked for


def worst(badness: np.ndarray) -> list[int]:
    """The places of the highest values above zero."""
    order = (-badness).argsort(kind="stable")[:_MISTAKES]
    return order[badness[order] > 0].tolist()


def spread(count: int, most: int = _SAMPLES) -> list[int]:
    """Places from all through the data, chosen without a look at the results."""
    return np.linspace(0, count, min(most, count), endpoint=False).astype(int).tolist()


def excerpt(*texts: str) -> str:
    room = _CHARACTERS // len(texts)
    return "\n\n".join(text[:room] + " …" * (len(text) > room) for text in texts)
