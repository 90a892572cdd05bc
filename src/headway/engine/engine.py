"""A network's weights in panels, and its layers as recorded programs."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from headway import kernels
from headway.config import Config
from headway.engine import tape
from headway.engine.memory import Store
from headway.engine.pages import Plan, Pool
from headway.engine.panels import Bf16Embedding, Int8Embedding, Panels, whole_vectors
from headway.engine.tape import Program, Tape, View
from headway.kernels import Layout, ranking
from headway.kernels.paged import PAGE
from headway.kernels.products import Weights, fixed_weights, placeholder
from headway.kernels.simd import HAS_BF16, LANES
from headway.kernels.tiles import BF16, FP32, INT8
from headway.nn import Packed, Transformer
from headway.nn.linear import Linear
from headway.nn.stack import Stack

# In a deep pre-norm encoder, rounding in the lower layers or in attention's scores grows until it
# flips over 1% of labels.
_DEEP, _TOP_LAYERS_IN_INT8 = 10, 6
_LEAST_SHARE = 96  # tokens; each share reads all the weights


class Engine(Weights):
    """It serves one network, whose weights must not change while it lives."""

    ranking = ranking

    def __init__(self, config: Config, arithmetic: str) -> None:
        self.config, half = config, BF16 if HAS_BF16 else FP32
        self.kind = {"fp32": FP32, "bf16": half, "int8": INT8}[arithmetic]
        self._spared_kind = FP32 if self.kind == FP32 else half
        is_deep = config.encoder_layers > _DEEP and not config.decoder_layers
        self._is_delicate = is_deep and config.norm_first
        self.attention_kind = FP32 if self._is_delicate else self._spared_kind
        # With other sizes, the layers run in PyTorch, and only their products here.
        self.replays = not (config.d_k % PAGE or config.d_model % LANES or config.d_ff % LANES)
        self._store, self._lock = Store(), threading.Lock()
        self._panels: dict[Tensor, Panels] = {}
        self._matrices: set[Tensor] = set()
        self._spared: dict[Stack, set[Tensor]] = {}  # from int8
        self._programs: dict[Any, Program] = {}

    def panels_of(self, weight: Tensor) -> Panels:
        if weight not in self._panels:
            spared = any(weight in each for each in self._spared.values())
            with torch.autocast("cpu", enabled=False):
                kind = self._spared_kind if spared else self.kind
                # A CPU that cannot multiply in bf16 can still store in it.
                halved = self.kind == INT8 and kind == FP32
                stored = weight.detach().bfloat16() if halved else weight
                self._panels[weight] = Panels(stored, kind, self._store)
        return self._panels[weight]

    def _spare(self, stack: Stack) -> None:
        if self._is_delicate and stack not in self._spared:
            scoring = {x for name, x in stack.named_parameters() if ".qkv." in name}
            self._spared[stack] = scoring | set(stack.layers[:-_TOP_LAYERS_IN_INT8].parameters())

    def take_over(self, network: Transformer, weight: Tensor) -> None:
        """Keep our copy of this weight, if we would make one, and free the weight itself."""
        self._matrices = self._matrices or {
            module.weight for module in network.modules() if isinstance(module, Linear)
        }
        self._spare(network.stacks[0])
        tables = [x for x in network.stacks if getattr(x.embedding, "weight", None) is weight]
        if multiplies := weight in self._matrices:
            self.panels_of(weight)
        if replaced := bool(tables) and (self.kind == INT8 or weight.dtype != torch.float32):
            embedding: Any = (Int8Embedding if self.kind == INT8 else Bf16Embedding)(weight.data)
            for stack in tables:
                stack.embedding = embedding
        if replaced if tables else multiplies:
            weight.data = placeholder(weight, torch.float32)

    def pool(self) -> Pool:
        return Pool(self.config, self.attention_kind)

    def _program(self, key: Any, record: Callable[[Tape], Any]) -> Program:
        with self._lock:
            if key not in self._programs:
                recording = Tape(self.panels_of, self.attention_kind)
                with kernels.using(recording), fixed_weights(recording):
                    self._programs[key] = Program(recording, record(recording))
                recording.steps.clear()  # they point back to it, and it would keep us alive
            return self._programs[key]

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, outputs: slice | None) -> Any:
        first, end, _ = (outputs or slice(None)).indices(len(weight))
        rows = whole_vectors(x.reshape(-1, x.shape[-1]))
        program = self._program(
            (id(weight), first, end), lambda x: x.linear(x.given("x"), weight, bias, outputs)
        )
        found = program.run({"x": _view(rows)}, [[0, 0, 0], [len(rows), 0, 0]])
        found = found[:, first % LANES : first % LANES + end - first]
        return found if x.dim() == 2 else found.unflatten(0, x.shape[:-1])

    def run(self, layers: Callable[..., Tensor], *arguments: Any) -> Tensor:
        stack, x, tokens, causal, memory, source, rotations, bias, cache, only = arguments
        self._spare(stack)
        if not (self.replays and isinstance(tokens, Packed)):
            return layers(*arguments)
        tensors = {"x": x, "memory": memory}
        for local, (cos, sin) in rotations.items():
            tensors |= {f"cos {local}": cos, f"sin {local}": sin}
        if bias is not None:  # by the key's place minus the query's, with room for idle lanes
            tensors["bias"] = F.pad(bias.flip(1), (0, LANES))
        held = {name: x.float().contiguous() for name, x in tensors.items() if x is not None}
        given = {name: _view(x) for name, x in held.items()}
        if bias is not None:
            given["bias"] = given["bias"][0] + 4 * (bias.shape[1] // 2), given["bias"][1]
        if only is not None:
            given["only"] = (only := only.contiguous()).data_ptr(), 0

        plans = _plans(tokens, source, only) if cache is None else cache.plans
        counts = [len(x), *(0 if each is None else len(each) for each in (memory, only)), 0, 0, 0]
        for number, plan in plans.items():
            counts[number] = len(plan.table)
            given[f"plan {number}"] = plan.table.ctypes.data, plan.table.strides[0]

        def record(recording: Tape) -> Any:
            symbol, width = recording.given, self.config.d_model
            turns = {local: (symbol(f"cos {local}"), symbol(f"sin {local}")) for local in rotations}
            read = None if memory is None else symbol("memory", width, tape.SOURCE)
            added = None if bias is None else symbol("bias")
            return layers(
                stack, symbol("x", width), tokens, causal, read, source, turns, added, cache, only
            )

        program = self._program((id(stack), causal, cache is None, *given), record)
        common_sources = cache is not None and tape.SOURCE_PLAN in plans  # as beams do
        bounds = [[0] * 6, *(() if common_sources else _cuts(tokens, source)), counts]
        return program.run(given, bounds, max(plan.longest for plan in plans.values()))


def _view(x: Tensor) -> View:
    return x.data_ptr(), 4 * x.shape[1]


def _cuts(tokens: Packed, source: Packed | None) -> list[list[int]]:
    """Where each share but the first begins, in each kind of row."""
    offsets, sequences = tokens.layout.offsets, len(tokens.layout.lengths)
    shares = min(torch.get_num_threads(), sequences, int(offsets[-1]) // _LEAST_SHARE)
    if shares < 2:
        return []
    middles = offsets[:-1] + tokens.layout.lengths / 2
    firsts = set(middles.searchsorted(offsets[-1] / shares * np.arange(1, shares)).tolist())
    read = (source or tokens).layout.offsets
    return [[offsets[n], read[n], n, n, n, n] for n in sorted(firsts - {0, sequences})]


def _plans(tokens: Packed, source: Packed | None, only: Tensor | None) -> dict[int, Plan]:
    plans = {tape.OWN_PLAN: Plan.of(tokens.layout, tokens.layout)}
    if source is not None:
        plans[tape.SOURCE_PLAN] = Plan.of(tokens.layout, source.layout)
    if only is not None:
        plans[tape.CHOSEN_PLAN] = Plan.of(Layout(np.ones(len(only))), tokens.layout)
    return plans
