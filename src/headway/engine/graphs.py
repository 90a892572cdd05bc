"""Steps of decoding as CUDA graphs: launched one by one, their kernels would wait for Python."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from headway.config import Config
from headway.engine.slots import SlotPool, Slots, Step
from headway.kernels.products import OneDNNWeights

_RUNS_BEFORE_RECORDING = 2  # a recording costs about as much
# cuDNN's attention would first be compiled for each shape.
_ALL_BUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_one_at_a_time = threading.RLock()  # a recording, and the choice of attention, are process-wide


@dataclass
class _Shape:
    inputs: list[Tensor]  # a graph reads and writes the same places each time
    output: Any = None
    graph: torch.cuda.CUDAGraph | None = None
    runs: int = 0


class Graphs(OneDNNWeights):
    """It serves one decoding loop at a time, of a network whose weights do not change."""

    def __init__(self, config: Config, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.pool, self._device = SlotPool(config, dtype, device), device
        self._shapes: dict[tuple[torch.Size, ...], _Shape] = {}
        self._slots = 0  # in the pool that the graphs know

    def run(self, layers: Callable[..., Tensor], *arguments: Any) -> Tensor:
        stack, x, tokens, causal, _, _, rotations, bias, cache, _ = arguments
        if not isinstance(cache, Slots) or cache.attention:
            return layers(*arguments)
        tables = [table.padded() for table in cache.tables if len(table.lengths)]
        by_row = [x, *(each for pair in rotations.values() for each in pair)]
        shape = self._shape(tables, by_row, others := [] if bias is None else [bias])
        for place, each in zip(shape.inputs, tables + by_row + others, strict=True):
            place[: len(each)].copy_(each, non_blocking=True)

        def step() -> Tensor:
            inputs = iter(shape.inputs)
            cache.attention = [Step(next(inputs)) for _ in tables]
            x = next(inputs)
            turns = {local: (next(inputs), next(inputs)) for local in rotations}
            with _one_at_a_time, sdpa_kernel(_ALL_BUT_CUDNN):
                return layers(
                    stack, x, tokens, causal, None, None, turns, next(inputs, None), cache, None
                )

        if shape.graph:
            shape.graph.replay()
            return shape.output[: len(x)].clone()
        output, shape.runs = step(), shape.runs + 1
        if shape.runs >= _RUNS_BEFORE_RECORDING and x.is_cuda:
            shape.graph = self._record(step, shape)
        return output[: len(x)]

    def _shape(self, tables: list[Tensor], by_row: list[Tensor], others: list[Tensor]) -> _Shape:
        if self._slots != self.pool.memory.shape[1]:  # it has grown, and so moved
            self._shapes, self._slots = {}, self.pool.memory.shape[1]
        if (key := tuple(table.shape for table in tables)) not in self._shapes:
            padded = [x.new_zeros(len(tables[0]), *x.shape[1:]) for x in by_row]
            inputs = [x.to(self._device, copy=True) for x in (*tables, *padded, *others)]
            self._shapes[key] = _Shape(inputs)
        return self._shapes[key]

    def _record(self, step: Callable[[], Tensor], shape: _Shape) -> torch.cuda.CUDAGraph:
        """Graphs never run at once, so they share their working memory."""
        memory = next((x.graph.pool() for x in self._shapes.values() if x.graph), None)
        graph = torch.cuda.CUDAGraph()
        with _one_at_a_time, torch.cuda.stream(_recording_stream(self._device)):
            graph.capture_begin(memory, capture_error_mode="thread_local")
            try:
                shape.output = step()
            finally:
                graph.capture_end()
        return graph


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, as cuBLAS keeps memory for each stream."""
    return torch.cuda.Stream(device)
