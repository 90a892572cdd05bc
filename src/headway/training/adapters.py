"""Training only part of a pretrained network. Both ways are applied from outside the blocks."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from headway.nn import Transformer
from headway.nn.linear import Linear


def freeze(network: Transformer, layers: int) -> None:
    """Fix the embeddings and this many of the lowest layers. With 0, every weight is trained."""
    for stack in network.stacks if layers else ():
        stack.requires_grad_(False)
        for module in *stack.layers[layers:], stack.final_norm:
            module.requires_grad_(True)
    if layers:
        _fix_vocabulary(network)


def _fix_vocabulary(network: Transformer) -> None:
    if network.config.head == "vocabulary":
        network.head.requires_grad_(False)


def free_vocabulary(network: Transformer) -> None:
    for module in network.head, *(stack.embedding for stack in network.stacks):
        module.requires_grad_(True)


class LoRA(nn.Module):
    """x W + x A B, where W is fixed and A and B are thin (Hu et al., 2021). B starts at zero."""

    def __init__(self, fixed: Linear, rank: int) -> None:
        super().__init__()
        self.fixed, (outputs, inputs) = fixed, fixed.weight.shape
        self.down = nn.Parameter(torch.randn(rank, inputs).to(fixed.weight) / inputs**0.5)
        self.up = nn.Parameter(fixed.weight.new_zeros(outputs, rank))
        self.scale = 4 / rank**0.5  # so that one learning rate suits every rank

    def forward(self, x: Tensor, outputs: slice | None = None) -> Tensor:
        y, up = self.fixed(x, outputs), self.up if outputs is None else self.up[outputs]
        thin = F.linear(x, self.down) * self.scale
        if y.dim() == 2:  # the same, added in place
            return y.addmm_(thin, up.T.to(y.dtype))
        return y + F.linear(thin, up)

    @torch.no_grad()
    def merged(self) -> Linear:
        self.fixed.weight.addmm_(self.up, self.down, alpha=self.scale)
        return self.fixed


def add_lora(network: Transformer, rank: int) -> None:
    """Adapt each matrix of the layers that are not frozen, and fix all else but a label head."""
    for stack in network.stacks:
        adapted = [
            (name, module)
            for name, module in stack.named_modules()
            if isinstance(module, Linear) and module.weight.requires_grad
        ]
        stack.requires_grad_(False)
        for name, module in adapted:
            stack.set_submodule(name, LoRA(module, rank))
    _fix_vocabulary(network)


def make_plain(network: Transformer) -> None:
    """Merge any adapters, and let every weight be trained again."""
    for name, module in list(network.named_modules()):
        if isinstance(module, LoRA):
            network.set_submodule(name, module.merged())
    network.requires_grad_(True)
    for stack in network.stacks:
        stack.embedding.sparse = False
