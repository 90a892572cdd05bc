"""Holding text out for validation."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np

from headway.data.dataset import Dataset
from headway.data.labelled import Labelled
from headway.data.text import Piece, Text

_SMALLEST_TO_SPLIT = 4096  # bytes
_MANY_FILES = 100
_BINS = 10  # of equal counts, for numbers
_WORD_END = re.compile(r"(?<=\S)\s")


def default_fraction(size: float) -> float:
    """2% of `size` bytes; more of small data, to steady the score, and less of large, for speed."""
    if size < _SMALLEST_TO_SPLIT:
        return 0.0
    return min(0.1, max(0.02, 16_000 / size), 250_000 / size)


class Split:
    """Lines, and files when there are many, are held out whole. Running text gives its tail."""

    def __init__(self, text: Text, fraction: float, seed: int) -> None:
        self.text, self.fraction, self.salt = text, fraction, seed.to_bytes(8)
        self.by_example = text.unit == "line" or text.examples >= _MANY_FILES
        self.threshold, self.too_common = b"", set[bytes]()
        if self.by_example and fraction:
            # A threshold taken from the data gives both sides examples, however few there are.
            whole = (piece for piece in islice(text.pieces(), 20_000) if _is_whole(piece))
            copies = Counter(map(self._lot, whole))
            most = max(1, fraction * copies.total())  # more copies would fill the held-out side
            self.too_common = {lot for lot, count in copies.items() if count > most}
            lots = sorted(copies.keys() - self.too_common)
            if len(lots) > 1:
                self.threshold = lots[min(max(1, round(fraction * len(lots))), len(lots) - 1)]

    def pieces(self, share: float) -> Iterator[tuple[bool, Piece]]:
        """Each piece of a share of the text, and whether it is held out."""
        for piece in self.text.pieces(share):
            if self.by_example and _is_whole(piece):
                lot = self._lot(piece) if self.threshold else b""
                yield lot < self.threshold and lot not in self.too_common, piece
                continue
            cut = max(1, piece.total - int(piece.total * self.fraction)) - piece.start
            if cut <= 0 or cut >= len(piece.text):
                yield cut <= 0, piece
                continue
            if word_end := _WORD_END.search(piece.text, cut, cut + 64):
                cut = word_end.start()
            yield False, piece._replace(text=piece.text[:cut])
            yield True, Piece(piece.text[cut:], piece.start + cut, piece.total)

    def _lot(self, piece: Piece) -> bytes:
        """Copies of a text draw the same lot, so they fall on the same side."""
        text = piece.text.strip().casefold()
        return hashlib.blake2s(text.encode(), digest_size=8, salt=self.salt).digest()


def _is_whole(piece: Piece) -> bool:
    return len(piece.text) == piece.total


def hold_out(data: Labelled | Dataset, fraction: float, seed: int) -> np.ndarray:
    """A mask of the examples to validate on. It is empty if none can be spared."""
    if not fraction:
        return np.zeros(len(data.originals), bool)
    random = np.random.default_rng(seed)
    _, units, sizes = np.unique(_units(data), return_inverse=True, return_counts=True)
    lots = random.permutation(len(sizes))
    examples, classes = _classes(data)
    counts = np.bincount(classes)

    # A unit counts under its rarest class. Rare classes choose first, and equal ones by lot.
    ranks = np.lexsort((random.random(len(counts)), counts)).argsort()
    strata = np.full(len(sizes), len(counts))
    np.minimum.at(strata, units[examples], ranks[classes])

    spare = np.ones(len(sizes), bool)
    if isinstance(data, Labelled) and data.kind == "number":
        classes = np.zeros_like(classes)
    # Each class keeps its largest unit for training.
    by_size = np.lexsort((lots, sizes))
    largest = np.full(len(counts), -1)
    np.maximum.at(largest, classes, by_size.argsort()[units[examples]])
    spare[by_size[largest[largest >= 0] if len(classes) else -1]] = False

    # What rounding leaves owed passes to the next class, so small classes give their share too.
    held, owed, current = np.zeros(len(sizes), bool), 0.0, -1
    shares = (fraction * np.bincount(strata, sizes)).tolist()
    order = np.lexsort((lots, strata))
    for unit, stratum, size in zip(
        *np.stack([order, strata[order], sizes[order]]).tolist(), strict=True
    ):
        if stratum != current:
            owed, current = owed + shares[stratum], stratum
        if size <= owed + 0.5 and spare[unit]:
            held[unit], owed = True, owed - size
    for smallest in by_size[(spare & ~held)[by_size]][:1]:
        held[smallest] = not held.any() or sizes[smallest] < 2 * owed
    return held[units]


def _classes(data: Labelled | Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Each example beside each class that it has."""
    if isinstance(data, Dataset):
        return np.arange(len(data.examples)), np.zeros(len(data.examples), np.int64)
    if data.kind == "multi":
        examples, classes = np.nonzero(data.targets)
        return examples, classes
    classes = data.targets
    if data.kind == "number":
        classes = np.searchsorted(np.quantile(classes, np.arange(1, _BINS) / _BINS), classes)
    return np.arange(len(classes)), classes


def _units(data: Labelled | Dataset) -> np.ndarray:
    """Equal for the examples that copies and groups tie together, directly or through others."""
    parents = data.originals.tolist()

    def root(example: int) -> int:
        while parents[example] != example:
            parents[example] = example = parents[parents[example]]
        return example

    firsts: dict[str, int] = {}
    for example, group in enumerate(data.groups or []):
        if group:
            parents[root(example)] = root(firsts.setdefault(group, example))
    return np.array(list(map(root, range(len(parents))))) if data.groups else data.originals
