"""Cross-entropy over a vocabulary that never holds the logits of all tokens at once."""

from typing import Any

import torch
from torch import Tensor

from headway import kernels

_LOGITS_AT_ONCE = {"cpu": 1 << 22}  # few enough to stay in the last-level cache
_LOGITS_AT_ONCE_ELSEWHERE = 1 << 27


def vocabulary_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The sum of `cross_entropy(hidden @ weight.T, targets)`; negative targets do not count."""
    if torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad):
        return _LossWithGradient.apply(hidden, weight, targets)
    counted = targets >= 0
    with torch.autocast(hidden.device.type, enabled=False):  # scores come from fp32 logits
        losses = [
            kernels.cross_entropy(rows @ weight.float().T, wanted, gradient=False).sum()
            for rows, wanted in _chunks(weight, hidden[counted].float(), targets[counted])
            if len(rows)
        ]
    return sum(losses, start=torch.zeros((), device=weight.device))


def _chunks(weight: Tensor, *tensors: Tensor) -> Any:
    logits = _LOGITS_AT_ONCE.get(weight.device.type, _LOGITS_AT_ONCE_ELSEWHERE)
    rows = max(256, logits // len(weight) // 64 * 64)
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


class _LossWithGradient(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand, so none is kept for later."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        matrix = weight.to(dtype)
        total, weight_grad, hidden_grads = weight.new_zeros(()), torch.zeros_like(weight), []
        for rows, wanted in _chunks(weight, hidden.to(dtype), targets):
            logits = rows @ matrix.T
            total += kernels.cross_entropy(logits, wanted, gradient=True).sum()
            hidden_grads.append(logits @ matrix)
            weight_grad += logits.T @ rows
        ctx.save_for_backward(torch.cat(hidden_grads).to(hidden.dtype), weight_grad)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden_grad, weight_grad = ctx.saved_tensors
        return hidden_grad * grad, weight_grad * grad, None
