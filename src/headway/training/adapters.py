"""Training only part of a pretrained network. Both ways are applied from outside the blocks."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from headway.nn import Transformer


def freeze(network: Transformer, layers: int) -> None:
    """Fix the embeddings and this many of the lowest layers. With 0, every weight is trained."""
    for stack in network.stacks if layers else ():
        stack.requires_grad_(False)
        for module in *stack.layers[layers:], stack.final_norm:
            module.requires_grad_(True)


class LoRA(nn.Module):
    """x W + x A B, where W is fixed and A and B are thin (Hu et al., 2021). B starts at zero."""

    def __init__(self, fixed: nn.Linear, rank: int) -> None:
        super().__init__()
        self.fixed, (outputs, inputs) = fixed, fixed.weight.shape
        self.down = nn.Parameter(torch.randn(rank, inputs).to(fixed.weight) / inputs**0.5)
        self.up = nn.Parameter(fixed.weight.new_zeros(outputs, rank))
        self.scale = 4 / rank**0.5  # so that one learning rate suits every rank

    def forward(self, x: Tensor) -> Tensor:
        return self.fixed(x) + F.linear(F.linear(x, self.down) * self.scale, self.up)

    @torch.no_grad()
    def merged(self) -> nn.Linear:
        self.fixed.weight.addmm_(self.up, self.down, alpha=self.scale)
        return self.fixed


def add_lora(network: Transformer, rank: int) -> None:
    """Adapt each matrix of the layers that are not frozen, and fix all else below the head."""
    for stack in network.stacks:
        adapted = [
            (name, module)
            for name, module in stack.named_modules()
            if isinstance(module, nn.Linear) and module.weight.requires_grad
        ]
        stack.requires_grad_(False)
        for name, module in adapted:
            stack.set_submodule(name, LoRA(module, rank))


def make_plain(network: Transformer) -> None:
    """Merge any adapters, and let every weight be trained again."""
    for name, module in list(network.named_modules()):
        if isinstance(module, LoRA):
            network.set_submodule(name, module.merged())
    network.requires_grad_(True)
