"""Which words drove a result, by Kernel SHAP (Lundberg and Lee, 2017).

A word's weight is its Shapley value: what it adds on average, over all orders of putting the words
in. It needs only results for texts with words left out, so any model and precision will do.
"""

from collections.abc import Iterator
from itertools import compress, product
from math import comb
from typing import Any

import numpy as np

from headway.data.inputs import Inputs
from headway.tasks.classify.predict import Classification, Classifier, Contribution
from headway.text.passages import read_passages
from headway.text.sentences import is_unspaced
from headway.text.windows import evenly

VARIANTS = 256  # of a text; with 8 words or fewer, these are all that there are
_MOST_PARTS = 48  # more could not be told apart by so many variants
_MOST_CHARACTERS = 20_000


def explained(model: Classifier, inputs: Inputs) -> Iterator[Any]:
    rows = list(zip(inputs.texts, *filter(None, [inputs.pairs]), strict=True))
    long = [place for place, texts in enumerate(rows) if sum(map(len, texts)) > _MOST_CHARACTERS]
    faults = dict.fromkeys(long, f"explaining takes at most {_MOST_CHARACTERS:,} characters")
    results = model.each(inputs.texts, inputs.pairs, faults | inputs.faults)
    for texts, result in zip(rows, results, strict=True):
        if not result.error:
            named = dict(zip(("text", "pair"), texts, strict=False))
            result.explanation = _explanation(model, named, result)
        yield result


def _explanation(
    model: Classifier, texts: dict[str, str], result: Classification
) -> list[Contribution]:
    if not (parts := _parts(model, texts)):
        return []
    kept, weights = _subsets(len(parts))
    first, *second = (
        [_without(text, [x for x in compress(parts, ~row) if x.part == name]) for row in kept]
        for name, text in texts.items()
    )
    odds = np.concatenate(list(model.odds(first, second[0] if second else None)))
    values = odds[:, model.labels.index(result.label) if result.label is not None else 0]
    if model.kind != "number":  # odds saturate, and would hide all that comes after a strong word
        values = np.log(values.clip(1e-15) / (1 - values).clip(1e-15))
    for part, weight in zip(parts, _shapley(kept, weights, values).tolist(), strict=True):
        part.weight = weight
    return parts


def _parts(model: Classifier, texts: dict[str, str]) -> list[Contribution]:
    words: dict[str, list[list[int]]] = {name: [] for name in texts}
    passages = read_passages(model.bundle.tokenizer, list(texts.values()))
    for (name, text), passage in zip(texts.items(), passages, strict=True):
        for start, end in zip(passage.starts.tolist(), passage.ends.tolist(), strict=True):
            if words[name] and words[name][-1][1] == start and not is_unspaced(text[start]):
                words[name][-1][1] = end  # "don't" is one word
            else:
                words[name].append([start, end])
    share = min(1, _MOST_PARTS / max(1, sum(map(len, words.values()))))
    return [
        Contribution(texts[name][run[0][0] : run[-1][1]], name, run[0][0], run[-1][1], 0.0)
        for name, own in words.items()
        for run in evenly(own, max(1, round(len(own) * share)))
        if run
    ]


def _without(text: str, parts: list[Contribution]) -> str:
    """Each goes with the space after it."""
    for part in reversed(parts):
        text = text[: part.start] + text[part.end :].lstrip(" ")
    return text.rstrip(" ") if parts else text


def _subsets(count: int) -> tuple[np.ndarray, np.ndarray]:
    """`[variants, parts]`, from none of them to all, and the weights of the rows in between."""
    if 2**count <= VARIANTS:
        kept = np.array(list(product([False, True], repeat=count)))
        sizes = kept[1:-1].sum(1).tolist()
        return kept, np.array([1 / (comb(count, n) * n * (count - n)) for n in sizes])
    # Drawn by those weights, each with its opposite, which lowers the variance.
    draws, sizes = np.random.default_rng(0), np.arange(1, count)
    odds = 1 / (sizes * (count - sizes))
    drawn = draws.choice(sizes, (VARIANTS // 2 - 1, 1), p=odds / odds.sum())
    half = draws.random((len(drawn), count)).argsort(1) < drawn
    none = np.zeros((1, count), bool)
    return np.concatenate([none, half, ~half, ~none]), np.ones(2 * len(half))


def _shapley(kept: np.ndarray, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Weighted least squares, among the sets of shares that add up to the whole effect."""
    even, inner, roots = (values[-1] - values[0]) / kept.shape[1], kept[1:-1], np.sqrt(weights)
    centred = inner - inner.mean(1, keepdims=True)
    left = values[1:-1] - values[0] - even * inner.sum(1)
    return even + np.linalg.lstsq(centred * roots[:, None], left * roots, rcond=1e-9)[0]
