"""Texts or pairs of any length, each cut into windows that fit the model."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from headway.data.batches import Arrays, even_cuts, with_filler
from headway.kernels import Layout
from headway.nn import Packed
from headway.text.windows import Window, Windows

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
class Documents(Arrays):
    ids: np.ndarray  # [tokens]
    offsets: np.ndarray  # [windows + 1], into ids
    seconds: np.ndarray  # [windows]: the place in each at which a pair's second text begins
    firsts: np.ndarray  # [documents + 1], into the windows

    @classmethod
    def encode(cls, cutter: Windows, texts: Sequence[str], pairs: Sequence[str] | None) -> Self:
        sizes = np.fromiter(map(len, texts), np.int64) + 100
        parts = (slice(*bounds) for bounds in pairwise(even_cuts(sizes, _CHARACTERS_AT_ONCE)))
        return cls.of(chain.from_iterable(cutter.cut(texts[x], pairs and pairs[x]) for x in parts))

    @classmethod
    def of(cls, documents: Iterable[list[Window]]) -> Self:
        ids, offsets, seconds, firsts = array("i"), [0], [], [0]
        for windows in documents:
            for row, second in windows:
                ids.extend(row)
                offsets.append(len(ids))
                seconds.append(second)
            firsts.append(len(seconds))
        return cls(*map(np.asarray, (ids, offsets, seconds, firsts)))

    def __len__(self) -> int:
        return len(self.firsts) - 1

    @property
    def tokens(self) -> int:
        return len(self.ids)

    def lengths(self, chosen: np.ndarray) -> np.ndarray:
        return self.offsets[self.firsts[chosen + 1]] - self.offsets[self.firsts[chosen]]

    def batches(
        self, chosen: np.ndarray, max_tokens: int, jitter: float = 0, filled: bool = True
    ) -> Iterator[DocumentBatch]:
        """Whole documents, about `max_tokens` at a time. A much longer one comes in parts."""
        for first, last in pairwise(even_cuts(self.lengths(chosen), max_tokens)):
            documents = chosen[first:last]
            layout = Layout(self.firsts[documents + 1] - self.firsts[documents])
            windows = self.firsts[documents][layout.rows.numpy()] + layout.columns.numpy()
            lengths = self.offsets[windows + 1] - self.offsets[windows]
            size = int(lengths.sum())
            cuts = even_cuts(lengths, max_tokens if size > 2 * max_tokens else size)
            parts = [(self._pack(windows[a:b], filled), b - a) for a, b in pairwise(cuts)]
            yield DocumentBatch(parts, layout, documents, size)

    def _pack(self, windows: np.ndarray, filled: bool) -> Packed:
        lengths = self.offsets[windows + 1] - self.offsets[windows]
        layout, source = with_filler(lengths) if filled else (Layout(lengths), slice(None))
        rows, columns = windows[source][layout.rows.numpy()], layout.columns.numpy()
        ids: Tensor = torch.from_numpy(self.ids[self.offsets[rows] + columns]).long()
        segments = torch.from_numpy(columns >= self.seconds[rows]).long()
        return Packed(ids, layout.columns, layout, segments)
