"""Muon for the layers' matrices, and AdamW for everything else.

`torch.optim`'s classes would add two seconds of imports to every run, and its Muon takes one
matrix at a time, always in bf16, with queries, keys and values as one.
"""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

_MUON_RATE = 4.0  # times Adam's
_MOMENTUM = 0.9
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
        self, network: nn.Module, kind: str, weight_decay: float, dtype: torch.dtype
    ) -> None:
        self.kind, self.weight_decay, self.dtype = kind, weight_decay, dtype
        self.weights = {name: w for name, w in network.named_parameters() if w.requires_grad}
        self.state: dict[str, Tensor] = {}  # flat, so that a checkpoint can hold it
        self.muon_groups: dict[tuple[int, int], list[str]] = defaultdict(list)  # by shape
        self.adam_groups: dict[bool, list[str]] = defaultdict(list)  # by whether they decay
        for name, weight in self.weights.items():
            self.state[f"{name}.mean"] = torch.zeros_like(weight)
            if kind == "muon" and weight.dim() == 2 and ".layers." in name:
                stacked = 3 if name.endswith("qkv.weight") else 1
                self.muon_groups[len(weight) // stacked, weight.shape[1]].append(name)
            else:
                self.adam_groups[weight.dim() > 1].append(name)
                self.state[f"{name}.variance"] = torch.zeros_like(weight)
                self.state[f"{name}.step"] = weight.new_zeros(())

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Apply the gradients, and clear them."""
        for shape, names in self.muon_groups.items():
            self._muon(names, shape, lr)
        for decays, names in self.adam_groups.items():
            self._adam(names, lr, self.weight_decay if decays else 0.0)
        for weight in self.weights.values():
            weight.grad = None

    def _gather(self, names: list[str]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        weights: list[Tensor] = [self.weights[name] for name in names]
        grads = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
        return weights, grads, [self.state[f"{name}.mean"] for name in names]

    def _muon(self, names: list[str], shape: tuple[int, int], lr: float) -> None:
        """Momentum, then a step of equal size in each of its directions (Jordan et al., 2024)."""
        weights, grads, means = self._gather(names)
        for grad, mean in zip(grads, means, strict=True):
            grad.lerp_(mean.lerp_(grad, 1 - _MOMENTUM), _MOMENTUM)  # Nesterov's look-ahead
        updates = orthogonalize(torch.cat([grad.to(self.dtype).view(-1, *shape) for grad in grads]))
        rate = lr * _MUON_RATE * math.sqrt(max(1, shape[0] / shape[1]))
        counts = [len(weight) // shape[0] for weight in weights]
        for weight, update in zip(weights, updates.split(counts), strict=True):
            weight.mul_(1 - lr * self.weight_decay).view(-1, *shape).add_(update, alpha=-rate)

    def _adam(self, names: list[str], lr: float, weight_decay: float) -> None:
        adam(
            *self._gather(names),
            [self.state[f"{name}.variance"] for name in names],
            [],
            [self.state[f"{name}.step"] for name in names],
            lr=lr,
            beta1=0.8 if self.kind == "muon" else 0.9,
            beta2=0.95,
            eps=1e-10,
            weight_decay=weight_decay,
            decoupled_weight_decay=self.kind != "adam",
            fused=True,
            amsgrad=False,
            maximize=False,
        )
