"""The engine's form of `nn.Cache`. A row is a list of pages, so rows join and leave for nothing,
and beams share what they have in common.
"""

from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from headway.config import Config
from headway.engine.memory import Store
from headway.engine.tape import OWN_PLAN, SOURCE_PLAN, Symbol
from headway.kernels import Layout
from headway.kernels.paged import PAGE
from headway.nn import Packed


class Plan(NamedTuple):
    """What attention does for each sequence. The columns are listed in `kernels.program`."""

    table: np.ndarray
    longest: int  # in keys
    held: Any = None  # all that the table points to

    @classmethod
    def of(cls, queries: Layout, keys: Layout) -> Plan:
        """Without a cache."""
        table = np.zeros((len(keys.lengths), 7), np.int64)
        table.T[:4] = queries.offsets[:-1], queries.lengths, keys.offsets[:-1], keys.lengths
        return cls(table, keys.longest)


class Pool:
    """A page holds PAGE positions for every layer and head."""

    def __init__(self, config: Config, kind: int) -> None:
        self.key_width = (config.kv_heads or config.num_heads) * config.d_k
        self.page_bytes = config.decoder_layers * 2 * self.key_width * PAGE * kind
        self.store, self.free = Store(), list[int]()


class Page:
    __slots__ = "address", "pool"

    def __init__(self, pool: Pool) -> None:
        self.address = pool.free.pop() if pool.free else pool.store.take(pool.page_bytes)
        self.pool = pool

    def __del__(self) -> None:
        if hasattr(self, "pool"):  # Ctrl-C may have come first
            self.pool.free.append(self.address)


@dataclass(eq=False, slots=True)
class Row:
    length: int = 0
    pages: list[Page] = field(default_factory=list)
    source: Row | None = None
    origin: Page | None = None  # the next run fills our last page from this one


class Pages:
    def __init__(self, pool: Pool) -> None:
        self.pool, self.rows = pool, list[Row]()
        self.plans: dict[int, Plan] = {}

    @property
    def lengths(self) -> np.ndarray:
        return np.array([row.length for row in self.rows], np.int64)

    @property
    def longest(self) -> int:
        return self.plans[OWN_PLAN].longest

    def extend(self, tokens: Packed, source: Packed | None = None) -> Packed:
        added = tokens.layout.lengths.tolist()
        if self.rows:
            earlier = np.repeat(self.lengths, added)
            tokens = replace(tokens, positions=torch.from_numpy(earlier + tokens.positions.numpy()))
        else:
            self.rows = [Row(source=None if source is None else Row()) for _ in added]
        self.plans = {OWN_PLAN: self._plan(self.rows, added, added)}
        if self.rows[0].source:  # neighbours with the same source ask it together
            runs = groupby(zip(self.rows, added, strict=True), lambda pair: pair[0].source)
            sources, asked = zip(*((x, sum(n for _, n in run)) for x, run in runs), strict=True)
            new = [0] * len(sources) if source is None else source.layout.lengths.tolist()
            self.plans[SOURCE_PLAN] = self._plan(sources, asked, new)
        return tokens

    def _plan(self, rows: Any, queries: Any, new: list[int]) -> Plan:
        table, addresses, origins = [], list[int](), []
        query = key = 0
        for row, asked, added in zip(rows, queries, new, strict=True):
            origin = row.origin.address if row.origin else 0
            table.append((query, asked, key, added, row.length, 8 * len(addresses), origin))
            origins.append(row.origin)
            query, key, row.length, row.origin = (
                query + asked,
                key + added,
                row.length + added,
                None,
            )
            while len(row.pages) * PAGE < row.length:
                row.pages.append(Page(self.pool))
            addresses += [page.address for page in row.pages]
        filled, pages = np.array(table, np.int64), np.array(addresses, np.int64)
        filled[:, 5] += pages.ctypes.data
        return Plan(filled, max(row.length for row in rows), (pages, origins))

    def best_order(self, rows: list[int]) -> list[int]:
        return list(range(len(rows)))

    def keep(self, rows: list[int]) -> None:
        """A row that is wanted twice is copied. The next run must add just one token to each."""
        before, self.rows, self.plans = self.rows, [], {}
        kept, taken = {number: before[number] for number in rows}, set()
        del before  # the pages of the others are free for the copies
        for number in rows:
            row = kept[number]
            if number in taken:
                row = Row(row.length, row.pages.copy(), row.source)
                if row.length % PAGE:
                    row.origin, row.pages[-1] = row.pages[-1], Page(self.pool)
            taken.add(number)
            self.rows.append(row)

    def join(self, other: Pages) -> None:
        self.rows += other.rows

    def layer(self, index: int) -> tuple[LayerPages, LayerPages | None]:
        own, source = (LayerPages(x, index, self.pool.key_width) for x in (OWN_PLAN, SOURCE_PLAN))
        return own, source if SOURCE_PLAN in self.plans else None


@dataclass
class LayerPages:
    """As `nn.cache.LayerCache`, for recording: storing and attending make one step."""

    plan: int
    layer: int
    key_width: int
    new: tuple[Symbol | None, Symbol | None] = None, None

    def store(self, k: Symbol, v: Symbol, tokens: Packed) -> None:
        self.new = k, v

    def attend(self, q: Symbol, scale: float, bias: Symbol | None = None) -> Symbol:
        settings = self.key_width, self.plan == OWN_PLAN, None, scale, bias
        return q.tape.attend(self.plan, self.layer, q, self.new, *settings)
