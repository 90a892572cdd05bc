"""A form of `nn.Cache` whose steps have few shapes and fixed addresses, as a CUDA graph needs.

Each token's keys and values lie in a slot of one pool, and a row is a list of slots. So rows join,
leave and branch on the host, and nothing moves on the device.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from headway import kernels
from headway.config import Config
from headway.kernels import sent
from headway.kernels.plain import by_distance
from headway.nn import Packed

_FEWEST_SLOTS, _FEWEST_KEYS = 4096, 64


def rounded_up(count: int) -> int:
    return 1 << (count - 1).bit_length()


class SlotPool:
    """Slot 0 stands for padding."""

    def __init__(self, config: Config, dtype: torch.dtype, device: torch.device) -> None:
        heads = config.kv_heads or config.num_heads
        shape = config.decoder_layers, 1, 2, heads, config.d_k  # the 2 are a key and a value
        self.memory = torch.zeros(shape, dtype=dtype, device=device)
        self.users = WeakSet["Table"]()
        self._free = np.zeros(0, np.int64)

    def take(self, count: int) -> np.ndarray:
        if count > len(self._free):
            self._find_room(count)
        taken, self._free = self._free[:count], self._free[count:]
        return taken

    def _find_room(self, count: int) -> None:
        used = np.zeros(size := self.memory.shape[1], bool)
        used[0] = True
        for table in self.users:
            used[table.slots] = True
        if (needed := int(used.sum()) + count) > 0.9 * size:
            more = max(_FEWEST_SLOTS, needed * 3 // 2) - size
            self.memory = F.pad(self.memory, (0, 0, 0, 0, 0, 0, 0, more))
            used = np.pad(used, (0, more))
        self._free = np.flatnonzero(~used)


class Table:
    """The slots of each row, with zeros after them."""

    def __init__(self, pool: SlotPool) -> None:
        self.pool, self.slots, self.lengths = (
            pool,
            np.zeros((0, 0), np.int64),
            np.zeros(0, np.int64),
        )
        pool.users.add(self)

    @property
    def width(self) -> int:
        return max(_FEWEST_KEYS, rounded_up(int(self.lengths.max(initial=1))))

    def start(self, tokens: Packed) -> Tensor:
        """Returns the slot of each token."""
        layout, new = tokens.layout, self.pool.take(len(tokens.ids))
        self.lengths = layout.lengths
        self.slots = np.zeros((len(self.lengths), self.width), np.int64)
        self.slots[layout.rows.numpy(), layout.columns.numpy()] = new
        return sent(new, tokens.ids.device)

    def add_one_to_each(self) -> None:
        new, self.lengths = self.pool.take(len(self.lengths)), self.lengths + 1
        self.slots = self._fitted(self.width)
        self.slots[np.arange(len(new)), self.lengths - 1] = new

    def keep(self, rows: Sequence[int]) -> None:
        self.lengths = self.lengths[rows]
        self.slots = self.slots[rows, : self.width]

    def join(self, other: Table) -> None:
        self.lengths = np.concatenate([self.lengths, other.lengths])
        self.slots = np.concatenate([each._fitted(self.width) for each in (self, other)])

    def _fitted(self, width: int) -> np.ndarray:
        missing = width - self.slots.shape[1]
        return np.pad(self.slots, ((0, 0), (0, missing))) if missing else self.slots

    def padded(self) -> Tensor:
        """Each row's last position and then its slots, for a number of rows that is often met."""
        padded = np.zeros((rounded_up(rows := len(self.slots)), 1 + self.width), np.int64)
        padded[:rows, 0], padded[:rows, 1:] = self.lengths - 1, self.slots
        return torch.from_numpy(padded)


class Slots:
    """After its first tokens, it takes one token a row at a time, and `Graphs` runs the layers."""

    def __init__(self, pool: SlotPool) -> None:
        self.pool, self.tables = pool, (Table(pool), Table(pool))  # its own, and any sources'
        self.attention: list[Opening | Step] = []

    @property
    def lengths(self) -> np.ndarray:
        return self.tables[0].lengths

    @property
    def longest(self) -> int:
        return self.tables[0].width

    def extend(self, tokens: Packed, source: Packed | None = None) -> Packed:
        if len(lengths := self.lengths):
            self.tables[0].add_one_to_each()
            self.attention = []
            return Packed(tokens.ids, sent(lengths, tokens.ids.device), tokens.layout)
        read = zip(self.tables, filter(None, (tokens, source)), strict=False)
        self.attention = [Opening(tokens, keys, table.start(keys)) for table, keys in read]
        return tokens

    def layer(self, index: int) -> tuple[LayerSlots, LayerSlots | None]:
        own, *source = (LayerSlots(each, self.pool.memory[index]) for each in self.attention)
        return own, source[0] if source else None

    def best_order(self, rows: list[int]) -> list[int]:
        return list(range(len(rows)))

    def keep(self, rows: list[int]) -> None:
        for table in self.tables:
            table.keep(rows if len(table.lengths) else [])

    def join(self, other: Slots) -> None:
        for ours, theirs in zip(self.tables, other.tables, strict=True):
            ours.join(theirs)


@dataclass
class Opening:
    """Attention for the first tokens, whose keys are all at hand."""

    queries: Packed
    keys: Packed
    new: Tensor  # the slot of each key

    def attend(self, q: Tensor, layer: LayerSlots, scale: float, bias: Tensor | None) -> Tensor:
        layouts, causal = (self.queries.layout, self.keys.layout), self.queries is self.keys
        return kernels.packed_attention(q, *layer.latest, *layouts, causal, None, scale, bias)


class Step:
    """Attention for one token a row, from `Table.padded` on the device."""

    def __init__(self, table: Tensor) -> None:
        self._last, self._slots = table[:, :1], table[:, 1:].contiguous()
        self.new = self._slots.gather(1, self._last)[:, 0]
        self._mask: Tensor | None = None  # every layer has the same

    def attend(self, q: Tensor, layer: LayerSlots, scale: float, bias: Tensor | None) -> Tensor:
        (rows, width), memory = self._slots.shape, layer.memory
        both = memory.index_select(0, self._slots.flatten()).unflatten(0, (rows, width))
        keys, values = both.permute(2, 0, 3, 1, 4)  # [rows, heads, keys, d_k]
        grouped = q.unflatten(1, (keys.shape[1], -1))  # heads that share keys ask them together
        if self._mask is None:
            added = q.new_zeros(()) if bias is None else by_distance(bias, self._last, width)
            hidden = torch.arange(width, device=q.device) > self._last[:, None, :, None]
            mask = torch.where(hidden, -torch.inf, added.to(q.dtype))
            self._mask = mask if bias is None else mask.reshape(*grouped.shape[:3], width)
        found = F.scaled_dot_product_attention(grouped, keys, values, self._mask, scale=scale)
        return found.flatten(1, 2)


@dataclass
class LayerSlots:
    """As `nn.cache.LayerCache`."""

    attention: Opening | Step
    memory: Tensor  # [slots, key or value, heads, d_k]

    def store(self, k: Tensor, v: Tensor, tokens: Packed) -> None:
        self.latest = k.to(v.dtype), v
        self.memory.index_copy_(0, self.attention.new, torch.stack(self.latest, dim=1))

    def attend(self, q: Tensor, scale: float, bias: Tensor | None = None) -> Tensor:
        return self.attention.attend(q.to(self.memory.dtype), self, scale, bias)
