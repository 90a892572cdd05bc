"""Where a classifier goes wrong, and how sure it is when it does."""

from collections import Counter
from typing import Any

import numpy as np

from headway.tasks.classify.splits import Rows
from headway.tasks.findings import Case, Findings, excerpt, spread, worst


def findings_of(
    rows: Rows,
    odds: np.ndarray,
    kind: str,
    thresholds: np.ndarray,
    labels: list[str],
    baseline: dict[str, Any],
) -> Findings:
    targets = rows.targets
    if kind == "number":
        return of_numbers(rows, odds[:, 0], Findings("always the mean", baseline))
    found = Findings("always the commonest label", baseline)
    said: np.ndarray
    if kind == "single":
        said, confidence = odds.argmax(1), odds.max(1)
        badness, found.calibration = confidence * (said != targets), (confidence, said == targets)
        pairs = zip(targets.tolist(), said.tolist(), strict=True)
        found.confusions = Counter((labels[a], labels[b]) for a, b in pairs)
    else:  # a row is as wrong as its worst label
        said, found.calibration = odds >= thresholds, (odds.ravel(), targets.ravel())
        badness = (np.abs(odds - targets) * (said != targets)).max(1)

    def named(answer: np.ndarray) -> str:
        numbers = np.flatnonzero(answer) if answer.ndim else [answer]
        return ", ".join(labels[number] for number in numbers) or "(no label)"

    def case(place: int) -> Case:
        answers = named(targets[place]), named(said[place])
        return Case(
            _given(rows, place),
            *answers,
            float(confidence[place]) if kind == "single" else None,
            rows.numbers[place],
        )

    found.mistakes, found.samples = (
        list(map(case, x)) for x in (worst(badness), spread(len(odds)))
    )
    return found


def of_numbers(
    rows: Rows, said: np.ndarray, found: Findings, scaled: np.ndarray | None = None
) -> Findings:
    """Mistakes are ranked by `scaled`, where what was said is on a scale of its own."""

    def case(place: int) -> Case:
        values = (f"{x[place]:,.{_decimals(x)}f}" for x in (rows.targets, said))
        return Case(_given(rows, place), next(values), next(values), row=rows.numbers[place])

    errors = np.abs((said if scaled is None else scaled) - rows.targets)
    found.mistakes, found.samples = (list(map(case, x)) for x in (worst(errors), spread(len(said))))
    found.numbers = rows.targets, said
    return found


def _decimals(values: np.ndarray) -> int:
    """Enough to tell them apart."""
    return int(np.clip(2 - np.log10(np.nan_to_num(values.std()) or 1) // 1, 0, 12))


def _given(rows: Rows, place: int) -> str:
    return excerpt(rows.texts[place], *(rows.pairs or [])[place : place + 1])
