"""Where the marks of a report's charts go. `assets/charts.html` draws them as SVG."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 394, 12, 222  # of the plotting area, in a picture of 420 by 262
_MOST_POINTS, _MOST_CLASSES, _BINS = 1000, 100, 10


class Series(NamedTuple):
    name: str
    xs: Any
    ys: Any
    marks: str  # any of "line", "dots" and "guide"
    notes: Sequence[str] = ()  # for each dot


class _Axis:
    def __init__(self, values: np.ndarray, start: int, end: int, least_step: float = 0) -> None:
        low, high = float(values.min()), float(values.max())
        rough = max((high - low) / 5, 1e-4 * abs(high), least_step) or 1
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * each for each in (1, 2, 5, 10) if power * each >= rough * 0.999)
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        ticks = step * np.arange(first - (first == last), last + 1 + (first == last))
        self._span, self._ends = ticks[[0, -1]], (start, end)
        self.ticks = list(zip(self.place(ticks), (f"{x:,.7g}" for x in ticks), strict=True))

    def place(self, values: Any) -> list[float]:
        return np.interp(values, self._span, self._ends).round(1).tolist()


@dataclass
class Chart:
    title: str
    x_name: str
    series: list[Series]
    caption: str = ""
    box: tuple[int, ...] = field(default=(_LEFT, _RIGHT, _TOP, _BOTTOM), init=False)

    def __post_init__(self) -> None:
        xs, ys = (np.concatenate([each[side] for each in self.series]) for side in (1, 2))
        self.x = _Axis(xs, _LEFT, _RIGHT, least_step=self.x_name == "step")
        self.y = _Axis(ys, _BOTTOM, _TOP)

    def points(self, series: Series) -> list[tuple[float, float, str]]:
        notes = series.notes or [f"{x:,.6g}: {y:,.4g}" for x, y in zip(*series[1:3], strict=True)]
        return list(zip(self.x.place(series.xs), self.y.place(series.ys), notes, strict=True))


def curves(history: list[dict[str, Any]], metrics: list[str]) -> list[Chart]:
    """The losses together, then each of these validation metrics."""

    def series(name: str, key: str, marks: str) -> list[Series]:
        pairs = np.array(
            [(x["step"], x[key]) for x in history if math.isfinite(x.get(key, math.nan))]
        )
        if len(pairs) > _MOST_POINTS:
            pairs = np.array([run.mean(0) for run in np.array_split(pairs, _MOST_POINTS)])
        return (
            [Series(name, pairs[:, 0], pairs[:, 1], marks if pairs[1:].size else "dots")]
            if len(pairs)
            else []
        )

    drawn = {"loss": series("training", "loss", "line")}
    for name in metrics:
        drawn[name] = drawn.get(name, []) + series("validation", f"valid_{name}", "line dots")
    lone = {name for name, own in drawn.items() if name != "loss" and own and len(own[0].xs) < 2}
    return [
        Chart(name.replace("_", " "), "step", own)
        for name, own in drawn.items()
        if own and name not in lone
    ]


def calibration(confidence: np.ndarray, right: np.ndarray) -> Chart:
    bins = (np.nan_to_num(confidence) * _BINS).astype(int).clip(0, _BINS - 1)
    counts = np.bincount(bins)
    said, found = (
        100 * np.bincount(bins, x)[counts > 0] / counts[counts > 0]
        for x in (np.nan_to_num(confidence), right)
    )
    counts = counts[counts > 0]
    notes = [
        f"{n:,} at {a:.0f}% sure: {b:.0f}% right"
        for n, a, b in zip(counts, said, found, strict=True)
    ]
    series = [
        Series("this model", said, found, "line dots", notes),
        Series("ideal", [0, 100], [0, 100], "guide"),
    ]
    gap = np.abs(said - found) @ counts / counts.sum()
    caption = f"A score is off by {gap:.1f} points on average (expected calibration error)."
    return Chart("share that was right, %", "the model's score, %", series, caption)


def scatter(wanted: np.ndarray, said: np.ndarray) -> Chart:
    shown = slice(None, None, 1 + len(said) // _MOST_POINTS)
    return Chart(
        "the model's value",
        "the data's value",
        [Series("examples", wanted[shown], np.nan_to_num(said[shown]), "dots")],
    )


class Confusion:
    """Labels that are taken for each other are put side by side, so that clusters show."""

    def __init__(self, counts: Counter[tuple[str, str]]) -> None:
        self.totals, self.errors, involved = (
            Counter[str](),
            Counter[tuple[str, str]](),
            Counter[str](),
        )
        for (wanted, said), count in counts.items():
            self.totals[wanted] += count
            if wanted != said:
                self.errors[wanted, said] = count
            involved.update(dict.fromkeys([wanted, said], count * (wanted != said)))
        left = [label for label, _ in involved.most_common(_MOST_CLASSES)]
        self.left_out, self.labels = len(involved) - len(left), [] if left[8:] else sorted(left)
        while len(self.labels) < len(left):
            self.labels.append(max((x for x in left if x not in self.labels), key=self._pull))
        places = {label: place for place, label in enumerate(self.labels)}
        self.cells = [
            (places[wanted], places[said], count, count / self.totals[wanted])
            for (wanted, said), count in counts.items()
            if wanted in places and said in places
        ]

    def _pull(self, label: str) -> float:
        latest = enumerate(reversed(self.labels[-4:]), 1)
        return sum((self.errors[label, x] + self.errors[x, label]) / far for far, x in latest)
