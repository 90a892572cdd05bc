"""SQuAD's official scores, for versions 1.1 and 2.0."""

import re
import string
from collections import Counter

import numpy as np

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(given: list[str], wanted: list[str]) -> float:
    if not given or not wanted:
        return float(given == wanted)
    return 2 * (Counter(given) & Counter(wanted)).total() / (len(given) + len(wanted))


def marks(answer: str | None, references: list[str]) -> tuple[float, float]:
    """The exact match and F1 with the nearest reference. With none, only no answer is right."""
    given = _words(answer or "")
    wanted = list(filter(None, map(_words, references))) or [[]]
    return float(given in wanted), max(_f1(given, each) for each in wanted)


def measure(answers: list[str | None], references: list[list[str]]) -> dict[str, float]:
    each = 100 * np.array([marks(*pair) for pair in zip(answers, references, strict=True)])
    scores = dict(zip(("exact_match", "f1"), each.mean(0).tolist(), strict=True))
    answerable = np.array(list(map(bool, references)))
    if answerable.any() and not answerable.all():
        scores["answerable_f1"] = float(each[answerable, 1].mean())
        scores["unanswerable_f1"] = float(each[~answerable, 1].mean())
    return scores


def best_threshold(doubts: np.ndarray, gains: np.ndarray) -> float:
    """Questions are answered up to this doubt. `gains` is what answering each adds to the F1."""
    order = doubts.argsort()
    edges = np.concatenate([[doubts.min() - 1], doubts[order], [doubts.max() + 1]])
    answered = int(np.concatenate([[0], gains[order].cumsum()]).argmax())
    return float(edges[answered : answered + 2].mean())
