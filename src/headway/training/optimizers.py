"""Muon for the layers' matrices, and AdamW for everything else.

`torch.optim`'s classes would add two seconds of imports to every run, and its Muon takes one
matrix at a time, always in bf16, with queries, keys and values as one.
"""

import math
import mmap
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from headway import kernels
from headway.kernels.plain import AdamSlot, AdamStep
from headway.team import Team
from headway.training.spread import Replicas

_MAX_GRADIENT_NORM = 1.0
_MUON_RATE = 4.0  # times Adam's
_MOMENTUM = 0.9
_FEW_PASSES = 16
# Odd quintics that, in turn, carry singular values from 0.01 and above to near 1. They are those
# of "The Polar Express" (Amsel et al., 2025).
_QUINTICS = [
    (8.2051, -22.9019, 16.4607),
    (4.0664, -2.8612, 0.5184),
    (3.9096, -2.8234, 0.5250),
    (3.2856, -2.4153, 0.4853),
]


def orthogonalize(matrices: Tensor) -> Tensor:
    """Roughly U Vᵀ for each U S Vᵀ of `[count, rows, columns]`, by Newton-Schulz steps."""
    if tall := matrices.shape[1] > matrices.shape[2]:
        matrices = matrices.mT  # the Gram matrix is then the smaller one
    size = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x = matrices / (size + 1e-12)
    for a, b, c in _QUINTICS:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Optimizer:
    def __init__(
        self,
        network: nn.Module,
        kind: str,
        weight_decay: float,
        dtype: torch.dtype,
        head_rate: float = 1.0,
        spread: Replicas | None = None,
    ) -> None:
        self.kind, self.weight_decay, self.dtype = kind, weight_decay, dtype
        self.network, self.spread = network, spread or Replicas(Team())
        self.parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        # This process's part of each, always in fp32.
        self.weights = {name: self.spread.local(p.data) for name, p in self.parameters.items()}
        self._by_rows = _lookup_tables(network)
        self.state: dict[str, Tensor] = {}  # flat, so that a checkpoint can hold it
        self.muon_groups: dict[tuple[int, int], list[str]] = defaultdict(list)  # by shape
        self.adam_groups: dict[tuple[bool, float], list[str]] = defaultdict(list)  # decay, rate
        for name, weight in self.weights.items():
            is_matrix = weight.dim() == 2 and ".layers." in name
            # Each step moves Adam's means by 5% or more, which bf16 can follow in half the memory.
            moments = dtype if is_matrix and kind != "muon" else weight.dtype
            self.state[f"{name}.mean"] = _zeros_like(weight, moments)
            if kind == "muon" and is_matrix:
                rows, columns = self.parameters[name].shape
                stacked = 3 if name.endswith("qkv.weight") and rows == 3 * columns else 1
                self.muon_groups[rows // stacked, columns].append(name)
            else:
                rate = head_rate if name.startswith("head.projection.") else 1.0
                self.adam_groups[weight.dim() > 1, rate].append(name)
                self.state[f"{name}.variance"] = _zeros_like(weight, moments)
                self.state[f"{name}.step"] = weight.new_zeros(())

    @contextmanager
    def working_copies(self, passes: float) -> Iterator[None]:
        """Give the layers bf16 matrices, which each step updates, rather than convert them and
        their gradients in every pass. A sum of many passes' gradients would be too coarse in bf16.
        """
        wanted = self.dtype == torch.bfloat16 and self.kind != "muon" and passes <= _FEW_PASSES
        wanted &= not self.spread.is_split
        exact = [
            (module.weight, module.weight.data)
            for name, module in self.network.named_modules()
            if wanted and isinstance(module, nn.Linear) and ".layers." in name
        ]
        for parameter, weight in exact:
            parameter.data = weight.to(self.dtype)
        try:
            yield
        finally:
            for parameter, weight in exact:
                parameter.grad, parameter.data = None, weight

    @torch.no_grad()
    def step(self, lr: float) -> Tensor:
        """Apply the gradients, clipped, and clear them. Returns their norm.

        If that is not finite, the weights may be spoilt: on a GPU, a look at it would mean a wait.
        """
        grads = {name: self._take_gradient(name) for name in self.parameters}
        norm = self.spread.norm([g.values() if g.is_sparse else g for g in grads.values()])
        scale: Any = (_MAX_GRADIENT_NORM / (norm + 1e-6)).clamp(max=1)
        if norm.is_cpu:
            if not math.isfinite(size := norm.item()):
                return norm
            scale = min(1.0, _MAX_GRADIENT_NORM / (size + 1e-6))
        for shape, names in self.muon_groups.items():
            # Shards are gathered for it, so then only one matrix goes at a time.
            for group in ([name] for name in names) if self.spread.is_split else [names]:
                self._muon({name: grads[name].mul_(scale) for name in group}, shape, lr)
        for (decays, rate), names in self.adam_groups.items():
            beta1, decay = 0.8 if self.kind == "muon" else 0.9, self.weight_decay * decays
            step = AdamStep(lr * rate, beta1, 0.95, 1e-10, decay, self.kind != "adam", scale)
            self._adam([self._slot(name, grads[name]) for name in names], step)
        return norm

    def _take_gradient(self, name: str) -> Tensor:
        parameter = self.parameters[name]
        grad, parameter.grad = parameter.grad, None
        grad = self.spread.local(torch.zeros_like(parameter) if grad is None else grad)
        if name in self._by_rows and not grad.is_sparse:  # processes exchange it dense
            return grad.to_sparse(1)
        return grad.coalesce() if grad.is_sparse else grad

    def _muon(self, grads: dict[str, Tensor], shape: tuple[int, int], lr: float) -> None:
        """Momentum, then a step of equal size in each of its directions (Jordan et al., 2024)."""
        for name, grad in grads.items():
            mean = self.state[f"{name}.mean"].lerp_(grad, 1 - _MOMENTUM)
            grad.lerp_(mean, _MOMENTUM)  # Nesterov's look-ahead
        wholes = [self.spread.whole(x.to(self.dtype)).view(-1, *shape) for x in grads.values()]
        updates = orthogonalize(torch.cat(wholes)).split(list(map(len, wholes)))
        rate = lr * _MUON_RATE * math.sqrt(max(1, shape[0] / shape[1]))
        for name, update in zip(grads, updates, strict=True):
            weight = self.weights[name].mul_(1 - lr * self.weight_decay)
            weight.add_(self.spread.own(update.flatten(0, 1)), alpha=-rate)

    def _slot(self, name: str, grad: Tensor) -> AdamSlot:
        weight, parameter = self.weights[name], self.parameters[name]
        mean, variance, step = (self.state[f"{name}.{x}"] for x in ("mean", "variance", "step"))
        copy = None if parameter.dtype == weight.dtype else parameter.data
        return AdamSlot(weight, grad, mean, variance, step, copy)

    def _adam(self, slots: list[AdamSlot], step: AdamStep) -> None:
        kernels.adam([x for x in slots if not x.grad.is_sparse and x.weight.numel()], step)
        for weight, grad, mean, variance, count, _ in (x for x in slots if x.grad.is_sparse):
            used = grad.values().any(1)  # an embedding table: only this step's tokens move
            rows, values = grad.indices()[0, used], grad.values()[used]
            if not len(rows):
                count += 1
                continue
            kernels.adam(
                [part := AdamSlot(weight[rows], values, mean[rows], variance[rows], count)], step
            )
            weight[rows], mean[rows], variance[rows] = part.weight, part.mean, part.variance


def _lookup_tables(network: nn.Module) -> set[str]:
    """The weights that get only sparse gradients."""
    modules = list(network.modules())
    sparse = {id(x.weight) for x in modules if isinstance(x, nn.Embedding) and x.sparse}
    sparse -= {id(x.weight) for x in modules if isinstance(x, nn.Linear)}
    return {name for name, weight in network.named_parameters() if id(weight) in sparse}


def _zeros_like(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Fresh pages take no memory until they are written, and most of a vocabulary's never are."""
    if not (weight.is_cpu and weight.numel()):
        return torch.zeros_like(weight, dtype=dtype)
    pages = mmap.mmap(-1, weight.numel() * dtype.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=dtype).view(weight.shape)
