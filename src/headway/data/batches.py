"""Cutting a corpus into windows that fit the model, and packing windows into batches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise, starmap
from pathlib import Path
from typing import Protocol, Self

import numpy as np
import torch
from safetensors.numpy import load_file, save
from torch import Tensor

from headway.data.corpus import Corpus
from headway.kernels import Layout, sent
from headway.nn import Packed
from headway.nn.transformer import IGNORE


class Batch(Protocol):
    """What goes through the network in one pass."""

    @property
    def count(self) -> int:
        """Of the targets that the loss is summed over."""

    @property
    def size(self) -> int:
        """In tokens."""

    def to(self, device: torch.device) -> Self: ...


class Sized(Protocol):
    @property
    def tokens(self) -> int:
        """That a pass over all examples reads."""

    def __len__(self) -> int: ...


class Examples(Sized, Protocol):
    """What the trainer needs of a task's data."""

    def lengths(self, chosen: np.ndarray) -> np.ndarray:
        """In tokens."""

    def batches(self, chosen: np.ndarray, max_tokens: int, jitter: float) -> Iterator[Batch]:
        """The chosen examples. `jitter`, from 0 to 1, is drawn anew for each epoch."""


class Arrays:
    """A dataclass of arrays, which a run keeps on disk."""

    def save(self, path: Path) -> None:
        path.write_bytes(save({k: x for k, x in vars(self).items() if isinstance(x, np.ndarray)}))

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**load_file(path))


def even_cuts(sizes: np.ndarray, most: int) -> list[int]:
    """Bounds of even runs that each add up to about `most`, with no small one left over."""
    total = sizes.sum()
    if total <= most:
        return [0, len(sizes)]
    runs = (sizes.cumsum() - sizes // 2 - 1) * max(1, round(total / most)) // total
    return [0, *(np.flatnonzero(np.diff(runs)) + 1).tolist(), len(sizes)]


def to_round_number(tokens: int) -> int:
    """How many to add. oneDNN compiles a product for each new shape, so we use few sizes."""
    return -tokens % (64 if tokens > 1280 else 32 if tokens > 768 else 16)


def with_filler(lengths: np.ndarray) -> tuple[Layout, np.ndarray]:
    """These sequences, then copies of the longest one's start, up to a round number of tokens.

    Also returns the sequence that each is read from.
    """
    longest = int(lengths.argmax())
    whole, part = divmod(to_round_number(int(lengths.sum())), lengths[longest])
    filler = np.array([lengths[longest]] * whole + [part] * bool(part), np.int64)
    source = np.append(np.arange(len(lengths)), np.full_like(filler, longest))
    return Layout(np.append(lengths, filler)), source


@dataclass(frozen=True)
class TokenBatch:
    tokens: Packed
    labels: Tensor
    count: int  # of labels that count

    @property
    def size(self) -> int:
        return self.count

    def to(self, device: torch.device) -> Self:
        return replace(self, tokens=self.tokens.to(device), labels=sent(self.labels, device))


class _Windows:
    """Windows of at most `length` targets. None crosses from one sequence into the next."""

    def __init__(self, corpus: Corpus, length: int) -> None:
        self.corpus, self.length, self.tokens = corpus, length, 0
        self._ends = np.empty(corpus.sequences, np.min_scalar_type(-2 * len(corpus.tokens)))
        for first in range(0, corpus.sequences, step := 1 << 20):  # in parts, to spare memory
            targets = np.diff(corpus.offsets[first : first + step + 1]) - 1
            self._ends[first : first + step] = counts = self._count(targets)
            self.tokens += int(counts @ np.minimum(targets, length))
        self._ends.cumsum(out=self._ends)

    def __len__(self) -> int:
        return int(self._ends[-1])

    def _count(self, targets: np.ndarray) -> np.ndarray:
        """How many windows a sequence with this many targets has."""
        raise NotImplementedError

    def _place(
        self, number: np.ndarray, targets: np.ndarray, jitter: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Where a sequence's window of this number starts, and how many of its targets to skip."""
        raise NotImplementedError

    def _sequences(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of these windows: their numbers, where they start, and their counts of targets."""
        sequence = np.searchsorted(self._ends, chosen.astype(self._ends.dtype), side="right")
        offsets = self.corpus.offsets[sequence]
        return sequence, offsets, self.corpus.offsets[sequence + 1] - offsets - 1

    def lengths(self, chosen: np.ndarray) -> np.ndarray:
        return np.minimum(self._sequences(chosen)[2], self.length)

    def batches(
        self, chosen: np.ndarray, max_tokens: int, jitter: float = 0
    ) -> Iterator[TokenBatch]:
        sequence, offsets, targets = self._sequences(chosen)
        number = chosen - self._ends[sequence] + self._count(targets)
        starts, skips = self._place(number, targets, jitter)
        lengths = np.minimum(targets, self.length)
        for rows in starmap(slice, pairwise(even_cuts(lengths, max_tokens))):
            yield self._pack((offsets + starts)[rows], lengths[rows], skips[rows])

    def _pack(self, starts: np.ndarray, lengths: np.ndarray, skips: np.ndarray) -> TokenBatch:
        count = int((lengths - skips).sum())
        layout = Layout(lengths)
        if not layout.is_rectangle:
            layout, source = with_filler(lengths)
            starts, skips = starts[source], np.append(skips, layout.lengths[len(skips) :])
        rows, columns = layout.rows.numpy(), layout.columns.numpy()
        places = starts[rows] + columns
        ids, labels = self.corpus.read(np.stack([places, places + 1]))  # labels are moved by one
        labels[columns < skips[rows]] = IGNORE
        tokens = Packed(torch.from_numpy(ids), layout.columns, layout)
        return TokenBatch(tokens, torch.from_numpy(labels), count)


class TrainingWindows(_Windows):
    """Full windows that cover each sequence. Their edges move with each epoch's jitter."""

    def _count(self, targets: np.ndarray) -> np.ndarray:
        spare = targets > 4 * self.length  # room to move, where it adds little
        return -(-targets // self.length) + spare

    def _place(
        self, number: np.ndarray, targets: np.ndarray, jitter: float
    ) -> tuple[np.ndarray, np.ndarray]:
        slack = np.minimum(self._count(targets) * self.length - targets, self.length)
        starts = number * self.length - (slack * jitter).astype(np.int64)
        return starts.clip(0, np.maximum(targets - self.length, 0)), np.zeros_like(starts)


class ScoringWindows(_Windows):
    """Overlapping windows. Each target counts once, with at least half a window before it."""

    def _count(self, targets: np.ndarray) -> np.ndarray:
        beyond = np.maximum(targets - self.length, 0)
        return -(-beyond // (self.length // 2)) + (targets > 0)

    def _place(
        self, number: np.ndarray, targets: np.ndarray, jitter: float
    ) -> tuple[np.ndarray, np.ndarray]:
        stride = self.length // 2
        starts = np.minimum(number * stride, np.maximum(targets - self.length, 0))
        already_scored = np.where(number > 0, self.length + (number - 1) * stride, 0)
        return starts, already_scored - starts
