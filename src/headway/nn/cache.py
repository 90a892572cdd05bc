"""Keys and values of the tokens read so far, so that each new token costs one token's work."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from headway.nn.packed import Packed

LayerCache = Callable[[Tensor, Tensor, Tensor, Packed], Tensor]
_CHUNK = 64  # positions are allocated this many at a time


class Cache:
    """Owned by the caller. It has a row for each sequence, and rows can join and leave."""

    def __init__(self) -> None:
        self.lengths = torch.zeros(0, dtype=torch.int64)
        self._memory: list[Tensor] = []  # by layer: [keys and values, rows, heads, positions, d_k]

    def extend(self, tokens: Packed) -> Packed:
        """Count new tokens, a sequence for each row, and give them the positions that come next."""
        added = torch.from_numpy(tokens.layout.lengths)
        if len(self.lengths):
            tokens, added = tokens.after(self.lengths), self.lengths + added
        self.lengths = added
        places = torch.arange(int(added.max()), device=tokens.ids.device)
        self._visible = places <= tokens.layout.pad(tokens.positions)[:, None, :, None]
        return tokens

    def layer(self, index: int) -> LayerCache:
        return partial(self._attend, index)

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, tokens: Packed) -> Tensor:
        """Store the new keys and values, then attend causally. All are `[tokens, heads, d_k]`."""
        layout, rows, longest = tokens.layout, len(self.lengths), self._visible.shape[-1]
        if layer == len(self._memory):
            self._memory.append(k.new_zeros(2, 0, k.shape[1], 0, k.shape[2], dtype=torch.float32))
        memory = self._room(layer, rows, longest)
        memory[:, layout.rows, :, tokens.positions] = torch.stack([k, v], dim=1).float()
        keys, values = memory[:, :rows, :, :longest]
        queries = layout.pad(q.float()).transpose(1, 2)  # [rows, heads, new, d_k]
        with torch.autocast(q.device.type, enabled=False):  # it would convert the whole cache
            attended = F.scaled_dot_product_attention(
                queries, keys, values, self._visible, enable_gqa=q.shape != k.shape
            )
        return layout.unpad(attended.transpose(1, 2)).to(q.dtype)

    def keep(self, rows: list[int]) -> None:
        """Keep these rows, in this order. A row that keeps its place is not copied."""
        self.lengths = self.lengths[rows]
        places = [place for place, row in enumerate(rows) if place != row]
        for memory in self._memory:
            memory[:, places] = memory[:, [rows[place] for place in places]]

    def join(self, other: "Cache") -> None:
        """Take over the rows of another cache, after our own."""
        first, rows = len(self.lengths), len(other.lengths)
        self.lengths = torch.cat([self.lengths, other.lengths])
        if not first:
            self._memory = other._memory
            return
        for layer, theirs in enumerate(other._memory):
            ours = self._room(layer, first + rows, theirs.shape[3])
            ours[:, first : first + rows, :, : theirs.shape[3]] = theirs[:, :rows]

    def _room(self, layer: int, rows: int, positions: int) -> Tensor:
        memory = self._memory[layer]
        more_rows = max(0, rows - memory.shape[1])
        more_positions = max(0, -(-positions // _CHUNK) * _CHUNK - memory.shape[3])
        if more_rows or more_positions:
            self._memory[layer] = F.pad(memory, (0, 0, 0, more_positions, 0, 0, 0, more_rows))
        return self._memory[layer]
