"""Where sequences begin and end when they are laid end to end, without padding."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def sent(x: Any, device: torch.device | str) -> Any:
    """On the device. Unless told not to, a copy to CUDA waits for all the work that is queued."""
    x = torch.from_numpy(x) if isinstance(x, np.ndarray) else x
    if isinstance(x, Tensor):
        return x.to(device, non_blocking=torch.device(device).type not in ("cpu", "mps"))
    return x.to(device)


class Layout:
    def __init__(self, lengths: ArrayLike) -> None:
        self.lengths = np.asarray(lengths, dtype=np.int64)
        self.offsets = np.concatenate([[0], self.lengths.cumsum()])
        self.longest = int(self.lengths.max())
        self.is_rectangle = self.longest * len(self.lengths) == int(self.offsets[-1])
        self._sent_offsets: dict[torch.device, Tensor] = {}

    @cached_property
    def rows(self) -> Tensor:
        """For each token, the sequence that it belongs to."""
        return torch.from_numpy(np.repeat(np.arange(len(self.lengths)), self.lengths))

    @cached_property
    def columns(self) -> Tensor:
        """For each token, its place within its sequence."""
        starts = np.repeat(self.offsets[:-1], self.lengths)
        return torch.from_numpy(np.arange(len(starts)) - starts)

    def offsets_on(self, device: torch.device) -> Tensor:
        if device not in self._sent_offsets:
            self._sent_offsets[device] = sent(self.offsets.astype(np.int32), device)
        return self._sent_offsets[device]

    def mask(self, device: torch.device) -> Tensor:
        """`[sequences, longest]`, true at real tokens."""
        return sent(np.arange(self.longest) < self.lengths[:, None], device)

    def pad(self, packed: Tensor) -> Tensor:
        """`[tokens, ...]` to `[sequences, longest, ...]`, with zeros after each sequence."""
        shape = (len(self.lengths), self.longest, *packed.shape[1:])
        if self.is_rectangle:
            return packed.view(shape)
        flat = packed.new_zeros(shape).flatten(0, 1)
        return flat.index_copy_(0, sent(self._places, flat.device), packed).view(shape)

    def unpad(self, padded: Tensor) -> Tensor:
        flat = padded.flatten(0, 1)
        return flat if self.is_rectangle else flat.index_select(0, sent(self._places, flat.device))

    def means(self, packed: Tensor) -> Tensor:
        """`[tokens, width]` to each sequence's mean, `[sequences, width]`."""
        if self.longest == 1 and self.is_rectangle:
            return packed
        sums = packed.new_zeros(len(self.lengths), packed.shape[1])
        sums = sums.index_add(0, sent(self.rows, packed.device), packed)
        return sums / sent(self.lengths, sums.device)[:, None]

    @cached_property
    def _places(self) -> Tensor:
        return self.rows * self.longest + self.columns
