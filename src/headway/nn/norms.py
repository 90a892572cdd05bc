"""Normalisation, which keeps each token's vector at a steady size."""

import torch
from torch import Tensor, nn

from headway import kernels
from headway.config import Config


class LayerNorm(nn.LayerNorm):
    """(x - mean) / sqrt(variance), with a learned gain and bias."""

    def forward(self, x: Tensor) -> Tensor:
        return kernels.layer_norm(x, self.eps, self.weight, self.bias)


class RMSNorm(nn.Module):
    """x / sqrt(mean(x²)): layer normalisation without the centring."""

    def __init__(self, width: int, eps: float, gain: bool) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width)) if gain else None

    def forward(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.eps, self.weight)


def make_norm(config: Config, width: int | None = None) -> nn.Module:
    width = width or config.d_model
    if config.norm == "rms":
        return RMSNorm(width, config.norm_eps, config.norm_gain)
    return LayerNorm(width, config.norm_eps, config.norm_gain, config.has_bias("norm"))
