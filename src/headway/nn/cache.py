"""Keys and values of the tokens read so far, so that each new token costs one token's work."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from headway.kernels import Layout
from headway.kernels.plain import by_distance
from headway.nn.packed import Packed

_CHUNK = 32  # positions are allocated this many at a time


class Cache:
    """Owned by the caller. It has a row for each sequence, and rows can join, leave and be copied.

    An encoder-decoder's sources are kept apart, so that the copies of a row share one.
    """

    def __init__(self) -> None:
        self.own, self.sources = _Shelf(), _Shelf()
        self._source_of: list[int] = []  # by row

    @property
    def lengths(self) -> Tensor:
        return self.own.lengths

    @property
    def longest(self) -> int:
        return self.own.longest

    def extend(self, tokens: Packed, source: Packed | None = None) -> Packed:
        """Count new tokens, a sequence for each row, and give them the positions that come next.

        Any source comes with the first tokens, and only then.
        """
        layout, device = tokens.layout, tokens.ids.device
        added = torch.from_numpy(layout.lengths)
        if goes_on := len(self.lengths):
            tokens, added = tokens.after(self.lengths), self.lengths + added
        self.own.lengths = added
        self.own.ask(layout, last=layout.pad(tokens.positions))
        self.own.is_triangle = not goes_on

        if source is not None:
            self.sources.lengths = torch.from_numpy(source.layout.lengths)
            self._source_of = list(range(len(added)))
        if self._source_of:  # all the queries to one source go together
            of_token = np.repeat(self._source_of, layout.lengths)
            order = torch.from_numpy(of_token.argsort(kind="stable")).to(device)
            last = self.sources.lengths[:, None].to(device) - 1
            self.sources.ask(Layout(np.bincount(of_token)), last, order)
        return tokens

    def layer(self, index: int) -> tuple[LayerCache, LayerCache | None]:
        """For self-attention, and for any cross-attention."""
        crossing = LayerCache(self.sources, index) if self._source_of else None
        return LayerCache(self.own, index), crossing

    def best_order(self, rows: list[int]) -> list[int]:
        """For items that want these rows, to be passed to `keep`."""
        return fewest_moves(rows)

    def keep(self, rows: list[int]) -> None:
        """Keep these rows, in this order. A row that keeps its place is not copied."""
        self.own.keep(rows)
        if self._source_of:
            wanted = [self._source_of[row] for row in rows]
            distinct = list(dict.fromkeys(wanted))
            sources = [distinct[index] for index in fewest_moves(distinct)]
            self.sources.keep(sources)
            places = {source: place for place, source in enumerate(sources)}
            self._source_of = [places[source] for source in wanted]

    def join(self, other: Cache) -> None:
        """Take over the rows of another cache, after our own."""
        self._source_of += [len(self.sources.lengths) + source for source in other._source_of]
        self.own.join(other.own)
        self.sources.join(other.sources)


def fewest_moves(rows: list[int]) -> list[int]:
    """An order for the items that want these rows, in which as many as can keep their places."""
    staying = {row: item for item, row in enumerate(rows) if row < len(rows)}
    moving = (item for item, row in enumerate(rows) if staying.get(row) != item)
    return [staying[place] if place in staying else next(moving) for place in range(len(rows))]


class _Shelf:
    """Rows of keys and values, padded to one length."""

    def __init__(self) -> None:
        self.lengths = torch.zeros(0, dtype=torch.int64)
        self.is_triangle = False  # as a prompt's mask is, which would be huge if written out
        self.layers: list[Tensor] = []  # each [keys and values, rows, heads, positions, d_k]

    def ask(self, queries: Layout, last: Tensor, order: Tensor | None = None) -> None:
        """The coming queries: how they fall to rows once in `order`, and the last key each sees."""
        self.queries, self.last, self.order = queries, last, order
        self.longest = int(self.lengths.max())
        self.mask: Tensor | None = None  # every layer has the same

    def _masked(self, bias: Tensor | None) -> Tensor | None:
        """`[rows, heads or 1, queries, keys]`"""
        if self.mask is None and not (self.is_triangle and bias is None):
            hidden = (
                torch.arange(self.longest, device=self.last.device) > self.last[:, None, :, None]
            )
            self.mask = torch.where(hidden, -torch.inf, 0.0).float()
            if bias is not None:
                self.mask = self.mask + by_distance(bias, self.last, self.longest)
        return self.mask

    def store(self, layer: int, k: Tensor, v: Tensor, tokens: Packed) -> None:
        if layer == len(self.layers):
            self.layers.append(k.new_zeros(2, 0, k.shape[1], 0, k.shape[2], dtype=torch.float32))
        memory = self._room(layer, len(self.lengths), self.longest)
        memory[:, tokens.layout.rows, :, tokens.positions] = torch.stack([k, v], dim=1).float()

    def attend(self, layer: int, q: Tensor, scale: float, bias: Tensor | None) -> Tensor:
        keys, values = self.layers[layer][:, : len(self.lengths), :, : self.longest]
        queries = self.queries.pad((q if self.order is None else q[self.order]).float())
        with torch.autocast(q.device.type, enabled=False):  # it would convert the whole cache
            attended = F.scaled_dot_product_attention(
                queries.transpose(1, 2),  # [rows, heads, queries, d_k]
                keys,
                values,
                mask := self._masked(bias),
                is_causal=mask is None,
                scale=scale,
                enable_gqa=q.shape[1] != keys.shape[1],
            )
        heads = self.queries.unpad(attended.transpose(1, 2)).to(q.dtype)
        return heads if self.order is None else heads.index_copy(0, self.order, heads)

    def keep(self, rows: list[int]) -> None:
        self.lengths = self.lengths[rows]
        if not rows:
            self.layers = []
        elif places := [place for place, row in enumerate(rows) if place != row]:
            to, origin = torch.tensor(places), torch.tensor([rows[place] for place in places])
            longest = int(self.lengths[to].max())
            for layer in range(len(self.layers)):
                filled = self._room(layer, len(rows), longest)[:, :, :, :longest]
                filled[:, to] = filled[:, origin]

    def join(self, other: _Shelf) -> None:
        first, rows = len(self.lengths), len(other.lengths)
        self.lengths = torch.cat([self.lengths, other.lengths])
        if not first:
            self.layers = other.layers
            return
        for layer, theirs in enumerate(other.layers):
            ours = self._room(layer, first + rows, theirs.shape[3])
            ours[:, first : first + rows, :, : theirs.shape[3]] = theirs[:, :rows]

    def _room(self, layer: int, rows: int, positions: int) -> Tensor:
        memory = self.layers[layer]
        more_rows = max(0, rows - memory.shape[1])
        more_positions = max(0, -(-positions // _CHUNK) * _CHUNK - memory.shape[3])
        if more_rows or more_positions:
            self.layers[layer] = F.pad(memory, (0, 0, 0, more_positions, 0, 0, 0, more_rows))
        return self.layers[layer]


class LayerCache(NamedTuple):
    """One attention block's part of a cache. All tensors are `[tokens, heads, d_k]`."""

    shelf: _Shelf
    layer: int

    def store(self, k: Tensor, v: Tensor, tokens: Packed) -> None:
        self.shelf.store(self.layer, k, v, tokens)

    def attend(self, q: Tensor, scale: float, bias: Tensor | None = None) -> Tensor:
        return self.shelf.attend(self.layer, q, scale, bias)
