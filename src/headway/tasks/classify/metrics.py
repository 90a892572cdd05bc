"""Scores of predictions, as scikit-learn and SciPy define them. All but RMSE are percentages."""

from typing import Any

import numpy as np

METRICS = {  # the first of each kind is the default for --best-by
    "single": ["macro_f1", "accuracy", "macro_recall", "loss"],
    "multi": ["macro_f1", "micro_f1", "accuracy", "macro_recall", "loss"],
    "number": ["rmse", "pearson", "spearman", "loss"],
}
HIGHER_IS_BETTER = {
    name: name not in ("loss", "rmse") for each in METRICS.values() for name in each
}
_TINY = 1e-12


def measure(
    odds: np.ndarray, targets: np.ndarray, kind: str, thresholds: np.ndarray, labels: list[str]
) -> dict[str, Any]:
    """With `baseline`, the scores of always giving the commonest answer, and `classes`."""
    if kind == "number":
        baseline = {"rmse": float(targets.std())}
        return of_numbers(odds[:, 0], targets) | {"baseline": baseline}
    if kind == "single":
        every = np.arange(len(labels))
        truth, chosen = targets[:, None] == every, odds.argmax(1)[:, None] == every
        likelihood = odds[truth]
    else:
        truth, chosen = targets, odds >= thresholds
        likelihood = np.where(truth, odds, 1 - odds)
    commonest = np.broadcast_to(np.arange(len(labels)) == truth.sum(0).argmax(), truth.shape)
    precision, recall, f1 = _by_class(chosen, truth)
    classes = {
        label: {"precision": p, "recall": r, "f1": f, "examples": count}
        for label, p, r, f, count in zip(
            labels, *(x.tolist() for x in (precision, recall, f1, truth.sum(0))), strict=True
        )
    }
    return _of_labels(chosen, truth, kind) | {
        "loss": float(-np.log(likelihood.clip(_TINY)).mean()),
        "baseline": _of_labels(commonest, truth, kind),
        "classes": classes,
    }


def _by_class(chosen: np.ndarray, truth: np.ndarray) -> list[np.ndarray]:
    right, said, wanted = (chosen & truth).sum(0), chosen.sum(0), truth.sum(0)
    return [100 * right / np.maximum(total, 0.5) for total in (said, wanted, (said + wanted) / 2)]


def _of_labels(chosen: np.ndarray, truth: np.ndarray, kind: str) -> dict[str, float]:
    _, recall, f1 = _by_class(chosen, truth)
    met = (chosen | truth).any(0)  # a label that neither side uses has no score
    scores = {
        "accuracy": 100 * (chosen == truth).all(1).mean(),
        "macro_f1": f1[met].sum() / max(met.sum(), 1),
        "macro_recall": recall[met].sum() / max(met.sum(), 1),
    }
    if kind == "multi":
        scores["micro_f1"] = _by_class(chosen.flatten(), truth.flatten())[2]
    return {name: float(value) for name, value in scores.items()}


def of_numbers(values: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    error = float(((values - targets) ** 2).mean())
    return {
        "pearson": _correlation(values, targets),
        "spearman": _correlation(_ranks(values), _ranks(targets)),
        "rmse": error**0.5,
        "loss": error,
    }


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    """Zero where either is constant."""
    return float(100 * np.corrcoef(a, b)[0, 1]) if np.ptp(a) and np.ptp(b) else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share their mean rank."""
    _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[group]
