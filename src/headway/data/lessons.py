"""Token sequences of which only some are to be learned, each perhaps with a source to read."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from headway.data.batches import Arrays, even_cuts, to_round_number
from headway.kernels import Layout, sent
from headway.nn import Packed
from headway.nn.transformer import IGNORE


class Lesson(NamedTuple):
    ids: list[int]  # what the decoder reads, and one more
    counted: list[bool]  # which of them it should predict; never the first
    source: list[int]  # empty without an encoder


@dataclass(frozen=True)
class LessonBatch:
    tokens: Packed
    source: Packed | None
    places: Tensor  # of the tokens whose successors count, then filler
    labels: Tensor  # one for each place
    count: int
    size: int

    def to(self, device: torch.device) -> Self:
        parts = {
            k: sent(x, device) for k, x in vars(self).items() if isinstance(x, Packed | Tensor)
        }
        return replace(self, **parts)


@dataclass
class Lessons(Arrays):
    ids: np.ndarray  # [tokens]
    counted: np.ndarray  # [tokens]
    offsets: np.ndarray  # [lessons + 1]
    source_ids: np.ndarray
    source_offsets: np.ndarray

    @classmethod
    def of(cls, lessons: Iterable[Lesson]) -> Self:
        ids, counted, source_ids = array("i"), array("b"), array("i")
        offsets, source_offsets = [0], [0]
        for lesson in lessons:
            ids.extend(lesson.ids)
            counted.extend(lesson.counted)
            source_ids.extend(lesson.source)
            offsets.append(len(ids))
            source_offsets.append(len(source_ids))
        return cls(*map(np.array, (ids, counted, offsets, source_ids, source_offsets)))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def tokens(self) -> int:
        return len(self.ids) - len(self) + len(self.source_ids)

    @property
    def targets(self) -> int:
        return int(self.counted.sum())

    def lengths(self, chosen: np.ndarray) -> np.ndarray:
        return np.add(*self._sides(chosen))

    def _sides(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that the decoder reads, and those that any encoder does."""
        own, source = (x[chosen + 1] - x[chosen] for x in (self.offsets, self.source_offsets))
        return own - 1, source

    def batches(
        self, chosen: np.ndarray, max_tokens: int, jitter: float = 0
    ) -> Iterator[LessonBatch]:
        lengths, sources = self._sides(chosen)
        # Each stack reads only its own side, so that is what must fit in a pass.
        for first, last in pairwise(even_cuts(np.maximum(lengths, sources), max_tokens)):
            rows, part, source = chosen[first:last], slice(first, last), None
            tokens, read = _pack(self.ids, self.offsets[rows], lengths[part])
            if len(self.source_ids):
                source, _ = _pack(self.source_ids, self.source_offsets[rows], sources[part])
            places = np.flatnonzero(self.counted[read + 1])
            filler = 0, to_round_number(len(places))
            labels = np.pad(self.ids[read[places] + 1], filler, constant_values=IGNORE)
            tensors = (torch.from_numpy(x).long() for x in (np.pad(places, filler), labels))
            size = int(lengths[part].sum() + sources[part].sum())
            yield LessonBatch(tokens, source, next(tensors), next(tensors), len(places), size)


def _pack(ids: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> tuple[Packed, np.ndarray]:
    """And where each real token was read. Filler is always one sequence, so that sides match."""
    real = Layout(lengths)
    read = starts[real.rows.numpy()] + real.columns.numpy()
    filler = 0, 1 + to_round_number(len(read) + 1)
    tokens, positions = (np.pad(x, filler) for x in (ids[read], real.columns.numpy()))
    layout = Layout(np.append(lengths, filler[1]))
    return Packed(torch.from_numpy(tokens).long(), torch.from_numpy(positions), layout), read
