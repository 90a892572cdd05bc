"""Recording what the layers do, as steps for `kernels.program`.

The model's own `forward` runs once, on symbols in place of tensors. A `Tape` stands in for the
kernels, and writes down each call. Activations and residuals join the product before them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from math import sumprod
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from headway.engine.memory import aligned, workspace
from headway.engine.panels import Panels, whole_vectors
from headway.kernels import matmul, paged, program
from headway.kernels.launch import start
from headway.kernels.products import Weights
from headway.kernels.simd import LANES

# What is counted anew for each run: three kinds of rows, then the sequences of attention's plans.
TOKENS, SOURCE, CHOSEN, OWN_PLAN, SOURCE_PLAN, CHOSEN_PLAN = range(6)
_EVERYWHERE = 1 << 40
type View = tuple[int, int]  # an address, and the bytes of a row


@dataclass(eq=False)
class Buffer:
    rows: int  # TOKENS, SOURCE or CHOSEN
    row_bytes: int
    name: str | None = None  # of one that the caller brings


@dataclass(frozen=True)
class Symbol:
    """Some columns of a buffer. It has as much of `Tensor` as the layers use."""

    tape: Tape
    buffer: Buffer
    width: int
    first: int = 0
    head: int = 0  # the width of each, once it has been split into heads

    def split(self, widths: list[int], dim: int) -> list[Self]:
        firsts = accumulate(widths, initial=self.first)
        return [replace(self, first=a, width=b) for a, b in zip(firsts, widths, strict=False)]

    def chunk(self, count: int, dim: int) -> list[Self]:
        return self.split([self.width // count] * count, dim)

    def unflatten(self, dim: int, sizes: tuple[int, int]) -> Self:
        return replace(self, head=sizes[1])

    def flatten(self, dim: int) -> Self:
        return replace(self, head=0)

    def __getitem__(self, rows: Tensor) -> Symbol:
        out, chosen = self.tape.new(self, rows=CHOSEN), self.tape.given("only")
        return self.tape.add(program.GATHER, out, x=self, y=chosen)


class Tape(Weights):
    def __init__(self, panels_of: Callable[[Tensor], Panels], attention_kind: int) -> None:
        self._panels_of, self._attention_kind = panels_of, attention_kind
        self.steps: list[dict[str, Any]] = []

    def given(self, name: str, width: int = 0, rows: int = TOKENS) -> Symbol:
        return Symbol(self, Buffer(rows, 0, name), width)

    def new(self, like: Symbol, width: int | None = None, rows: int | None = None) -> Symbol:
        width = like.width if width is None else width
        # Rows a power of two apart would all fall on the same few lines of the CPU's cache.
        buffer = Buffer(like.buffer.rows if rows is None else rows, aligned(4 * width) | 64)
        return Symbol(self, buffer, width, head=like.head)

    def add(self, op: int, out: Symbol, **fields: Any) -> Symbol:
        usual = {"op": op, "out": out, "rows": out.buffer.rows, "width": out.width}
        self.steps.append(usual | fields)
        return out

    def _latest(self, out: Symbol, *ops: int) -> dict[str, Any] | None:
        last = self.steps[-1] if self.steps else None
        return last if last and last["op"] in ops and last["out"] == out else None

    def rms_norm(self, x: Symbol, eps: float, gain: Tensor | None) -> Symbol:
        settings = {"size": x.head or x.width, "number": eps, "weight": gain}
        return self.add(program.RMS_NORM, self.new(x), x=x, **settings)

    def layer_norm(self, x: Symbol, eps: float, gain: Tensor | None, bias: Tensor | None) -> Symbol:
        out = self.rms_norm(x, eps, gain)
        self.steps[-1].update(op=program.LAYER_NORM, bias=bias)
        return out

    def rotate(self, x: Symbol, cos: Symbol, sin: Symbol) -> Symbol:
        """In place, and in one step for queries and keys that lie side by side."""
        last = self.steps[-1]
        same = last["op"] == program.ROTATE and last["x"].buffer is x.buffer
        if same and last["x"].first + last["width"] == x.first:
            last["width"] += x.width
            return x
        return self.add(program.ROTATE, x, x=x, y=cos, z=sin, size=x.head)

    def linear(self, x: Symbol, weight: Tensor, bias: Tensor | None, outputs: slice | None) -> Any:
        """Outputs are rounded outward to whole panels."""
        panels = self._panels_of(weight)
        first, end, _ = (outputs or slice(None)).indices(panels.outputs)
        skipped, count = first // LANES, -(-end // LANES) - first // LANES
        operand = self.new(x, (matmul.HEADER + panels.row_bytes) // 4)
        if not self._latest(x, program.RMS_NORM, program.LAYER_NORM):
            self.add(program.NARROW, x, x=x)
        self.steps[-1].update(operand=operand, inputs=panels.inputs, kind=panels.kind)
        self.steps[-1].update(factors=panels.factors, centre=panels.centre)
        return self.add(
            program.MULTIPLY,
            self.new(x, count * LANES),
            x=operand,
            weight=panels.address + skipped * panels.size,
            size=panels.size,
            scales=panels.scales[skipped:],
            bias=None if bias is None else whole_vectors(bias)[skipped * LANES :],
            kind=panels.kind,
        )

    def activate(self, x: Symbol, kind: str, gated: bool) -> Symbol:
        product = self._latest(x, program.MULTIPLY)
        assert product, "an activation follows a product"
        out = self.new(x, x.width // (1 + gated))
        product.update(out=out, width=out.width, gate=gated * out.width // LANES)
        product["activation"] = matmul.ACTIVATIONS.index(kind)
        return out

    def dropout(self, x: Symbol, rate: float, residual: Symbol | None) -> Symbol:
        if residual is not None:
            product = self._latest(x, program.MULTIPLY)
            assert product, "a residual is added to a product"
            product["y"] = residual
        return x

    def packed_attention(
        self, query: Symbol, key: Symbol, value: Symbol, queries: Any, keys: Any, *settings: Any
    ) -> Symbol:
        own = CHOSEN_PLAN if query.buffer.rows == CHOSEN else OWN_PLAN
        plan = SOURCE_PLAN if key.buffer.rows == SOURCE else own
        return self.attend(plan, 0, query, (key, value), key.width, *settings)

    def attend(
        self, plan: int, layer: int, query: Symbol, new: tuple[Symbol | None, Symbol | None],
        key_width: int, causal: bool, reach: int | None, scale: float, bias: Symbol | None,
    ) -> Symbol:  # fmt: skip
        back = _EVERYWHERE if reach is None else reach
        return self.add(
            program.ATTEND, self.new(query), x=query, y=new[0], z=new[1], extra=bias,
            rows=plan, plan=self.given(f"plan {plan}"), queries=query.buffer.rows, layer=layer,
            size=query.head, group=query.width // key_width, number=scale,
            back=back, ahead=0 if causal else back, kind=self._attention_kind,
        )  # fmt: skip


class Program:
    """A finished tape. Buffers whose contents are no longer needed are used again."""

    def __init__(self, tape: Tape, result: Symbol) -> None:
        result.buffer.name, self.rows, self.width = "result", result.buffer.rows, result.width
        slot_of, slots = _slots(tape.steps)
        self._row_bytes, self._starts = [0, 0, 0], []  # by kind of row: of all slots, before each
        for rows, size in slots:
            self._starts.append(self._row_bytes.copy())
            self._row_bytes[rows] += size

        symbols = [x for step in tape.steps for x in step.values() if isinstance(x, Symbol)]
        self.names = list(dict.fromkeys(x.buffer.name for x in symbols if x.buffer.name))
        places: dict[Any, int] = {name: place for place, name in enumerate([None, *self.names])}
        self._held: list[Tensor] = []
        self.steps = np.zeros(len(tape.steps), program.STEP)
        for record, step in zip(self.steps, tape.steps, strict=True):
            for field, value in step.items():
                if isinstance(value, Symbol):
                    buffer = value.buffer
                    key = buffer.name or (slot_of[buffer], 4 * value.first)
                    value = places.setdefault(key, len(places))
                elif isinstance(value, Tensor):
                    self._held.append(value.detach().float().contiguous())
                    value = self._held[-1].data_ptr()
                record[field] = value or 0
        # A row keeps its place whatever the slot holds, as other rows may be at another step.
        self._views = [(*key, slots[key[0]][1]) for key in places if isinstance(key, tuple)]
        self._widest = int(self.steps["inputs"].max())
        self._d_k = int(self.steps["size"][self.steps["op"] == program.ATTEND].max(initial=0))

    def run(self, given: dict[str, View], bounds: list[list[int]], longest: int = 0) -> Tensor:
        """`bounds` has, for each kind of row, where every share begins and the last one ends."""
        counts = bounds[-1][:OWN_PLAN]  # plans have no buffers
        result = torch.empty(counts[self.rows], self.width, dtype=torch.float32, device="cpu")
        given["result"] = result.data_ptr(), 4 * self.width
        threads = torch.get_num_threads()
        scratch = aligned(max(paged.scratch_bytes(longest, self._d_k), 4 * self._widest) + 4096)
        before = (len(bounds) - 1) * program.COUNTERS + threads * scratch
        _held, address = workspace(before + int(sumprod(self._row_bytes, counts)))
        views = [(0, 0), *map(given.__getitem__, self.names)]
        starts = [address + before + int(sumprod(each, counts)) for each in self._starts]
        views += [(starts[slot] + first, row_bytes) for slot, first, row_bytes in self._views]
        tables = np.array(views, np.int64), np.array(bounds, np.int64)
        start(program.run, self.steps, *tables, address, scratch, threads)
        return result


def _slots(steps: list[dict[str, Any]]) -> tuple[dict[Buffer, int], list[tuple[int, int]]]:
    """Each buffer's slot, and each slot's kind of rows and bytes for a row."""
    used = [
        dict.fromkeys(
            x.buffer for x in step.values() if isinstance(x, Symbol) and not x.buffer.name
        )
        for step in steps
    ]
    last_use = {buffer: number for number, buffers in enumerate(used) for buffer in buffers}
    slot_of: dict[Buffer, int] = {}
    slots: list[tuple[int, int]] = []
    free: list[int] = []
    for number, buffers in enumerate(used):
        for buffer in (each for each in buffers if each not in slot_of):
            fitting = [
                n for n in free if slots[n][0] == buffer.rows and slots[n][1] >= buffer.row_bytes
            ]
            slot_of[buffer] = min(fitting, key=slots.__getitem__, default=len(slots))
            if fitting:
                free.remove(slot_of[buffer])
            else:
                slots.append((buffer.rows, buffer.row_bytes))
        free += [slot_of[buffer] for buffer in buffers if last_use[buffer] == number]
    return slot_of, slots
