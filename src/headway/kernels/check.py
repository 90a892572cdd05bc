"""A quick trial of tuned forms, which are compiled on the user's machine, for the user's CPU."""

from types import ModuleType

import torch
from torch import Tensor

from headway.kernels import plain
from headway.kernels.layout import Layout


def agrees_with_plain(forms: ModuleType) -> bool:
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        pairs = zip(_results(forms), _results(plain), strict=True)
        return all(torch.allclose(ours, wanted, rtol=1e-3, atol=1e-3) for ours, wanted in pairs)


def _results(forms: ModuleType) -> list[Tensor]:
    """Every operation in a chain, and its gradient."""
    layout, random = Layout([37, 3]), torch.Generator().manual_seed(0)
    x, direction = torch.randn(2, 40, 2, 32, generator=random, dtype=torch.float32, device="cpu")
    x, turn = x.clone().requires_grad_(), direction[:, 0, :16]
    query = forms.rotate(forms.rms_norm(x, 1e-6, x[0, 0]), turn.cos(), turn.sin())
    value, bias = forms.activate(x, "relu2"), x.flatten()[: 2 * 73].view(2, 73)
    attended = forms.packed_attention(query, x, value, layout, layout, True, None, 0.2, bias)
    gated = forms.activate(attended.flatten(1), "gelu_tanh", True)
    out = forms.dropout(attended + gated[:, None], 0.0, x)
    logits = out.detach().flatten(1).clone()
    losses = forms.cross_entropy(logits, layout.columns, True, 0.1)
    weight, mean, variance, copy = torch.ones(4, *logits.shape, dtype=x.dtype, device="cpu")
    slot = plain.AdamSlot(weight, logits.clone(), mean, variance, weight.new_zeros(()), copy)
    forms.adam([slot], plain.AdamStep(0.1, 0.9, 0.95, 1e-8, 0.1, True, 0.5))
    gradient = torch.autograd.grad((out * direction).sum(), x)
    return [out, *gradient, losses, logits, forms.total_norm([logits]), weight, copy]
