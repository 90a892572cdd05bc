"""Texts or pairs of any length, each cut into windows that fit the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from headway.data.batches import with_filler
from headway.kernels import Layout
from headway.nn import Packed
from headway.text.windows import Windows

_CHARACTERS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class DocumentBatch:
    parts: list[tuple[Packed, int]]  # with the number of windows in each; any others are filler
    windows: Layout  # which windows make up each document
    chosen: np.ndarray  # the documents' numbers
    size: int  # in tokens

    @property
    def count(self) -> int:
        return len(self.chosen)

    def to(self, device: torch.device) -> Self:
        return replace(self, parts=[(tokens.to(device), real) for tokens, real in self.parts])


@dataclass
class Documents:
    ids: np.ndarray  # [tokens]
    offsets: np.ndarray  # [windows + 1], into ids
    seconds: np.ndarray  # [windows]: the place in each at which a pair's second text begins
    firsts: np.ndarray  # [documents + 1], into the windows

    @classmethod
    def encode(cls, cutter: Windows, texts: Sequence[str], pairs: Sequence[str] | None) -> Self:
        sizes = np.fromiter(map(len, texts), np.int64) + 100
        ids, lengths, seconds, counts = [], [0], [], [0]
        for first, last in pairwise(_cuts(sizes, _CHARACTERS_AT_ONCE)):
            documents = cutter.cut(texts[first:last], pairs and pairs[first:last])
            windows = list(chain.from_iterable(documents))
            ids.append(np.fromiter(chain.from_iterable(row for row, _ in windows), np.int32))
            lengths += [len(row) for row, _ in windows]
            seconds += [second for _, second in windows]
            counts += map(len, documents)
        return cls(np.concatenate(ids), np.cumsum(lengths), np.array(seconds), np.cumsum(counts))

    def __len__(self) -> int:
        return len(self.firsts) - 1

    @property
    def tokens(self) -> int:
        return len(self.ids)

    def lengths(self, chosen: np.ndarray) -> np.ndarray:
        return self.offsets[self.firsts[chosen + 1]] - self.offsets[self.firsts[chosen]]

    def batches(
        self, chosen: np.ndarray, max_tokens: int, jitter: float = 0
    ) -> Iterator[DocumentBatch]:
        """Whole documents, about `max_tokens` at a time. A much longer one comes in parts."""
        for first, last in pairwise(_cuts(self.lengths(chosen), max_tokens)):
            documents = chosen[first:last]
            layout = Layout(self.firsts[documents + 1] - self.firsts[documents])
            windows = self.firsts[documents][layout.rows.numpy()] + layout.columns.numpy()
            lengths = self.offsets[windows + 1] - self.offsets[windows]
            size = int(lengths.sum())
            cuts = _cuts(lengths, max_tokens if size > 2 * max_tokens else size)
            parts = [(self._pack(windows[a:b]), b - a) for a, b in pairwise(cuts)]
            yield DocumentBatch(parts, layout, documents, size)

    def _pack(self, windows: np.ndarray) -> Packed:
        lengths = self.offsets[windows + 1] - self.offsets[windows]
        layout, source = with_filler(lengths)
        rows, columns = windows[source][layout.rows.numpy()], layout.columns.numpy()
        ids: Tensor = torch.from_numpy(self.ids[self.offsets[rows] + columns]).long()
        segments = torch.from_numpy(columns >= self.seconds[rows]).long()
        return Packed(ids, layout.columns, layout, segments)


def _cuts(sizes: np.ndarray, most: int) -> list[int]:
    """Bounds of even runs that each add up to about `most`, with no small one left over."""
    total = sizes.sum()
    runs = (sizes.cumsum() - sizes // 2 - 1) * max(1, round(total / most)) // total
    return [0, *(np.flatnonzero(np.diff(runs)) + 1).tolist(), len(sizes)]
