"""Sequences laid end to end, so that no work is spent on padding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from headway.kernels import Layout, sent


@dataclass(frozen=True)
class Packed:
    """Takes the place of a mask: each token may attend only within its own sequence."""

    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    layout: Layout
    segments: Tensor | None = None  # [tokens]: 1 in the second text of a pair

    @classmethod
    def of(cls, sequences: Sequence[ArrayLike]) -> Self:
        rows = [np.asarray(sequence, dtype=np.int64) for sequence in sequences]
        layout = Layout([len(row) for row in rows])
        return cls(torch.from_numpy(np.concatenate(rows)), layout.columns, layout)

    def after(self, lengths: Tensor) -> Self:
        """The same tokens, as the continuation of sequences that already have these lengths."""
        earlier = lengths[self.layout.rows].to(self.positions.device)
        return replace(self, positions=self.positions + earlier)

    def to(self, device: torch.device | str) -> Self:
        if self.ids.device == device:
            return self
        tensors = {k: sent(x, device) for k, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **tensors)


type Mask = Tensor | Packed | None
