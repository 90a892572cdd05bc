"""Cross-entropy over a vocabulary that never holds the logits of all tokens at once."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from headway import kernels
from headway.kernels.products import linear

_LOGITS_AT_ONCE = {"cpu": 1 << 22}  # few enough to stay in the last-level cache
_LOGITS_AT_ONCE_ELSEWHERE = 1 << 27
_FEWEST_ROWS = 512  # each chunk adds to the whole of the weight's gradient
_TOKENS_AT_ONCE = 2048  # of the vocabulary


def vocabulary_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    smoothing: float = 0.0,
) -> Tensor:
    """The sum of `cross_entropy(hidden @ weight.T + bias, targets)` where targets are not negative.

    Label `smoothing` changes the gradient, and not the loss that is returned.
    """
    if torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad):
        return _LossWithGradient.apply(hidden, weight, bias, targets, smoothing)
    counted = targets >= 0
    with torch.autocast(hidden.device.type, enabled=False):  # scores come from fp32 logits
        losses = [
            kernels.cross_entropy(linear(rows, weight, bias), wanted, gradient=False).sum()
            for rows, wanted in _chunks(weight, hidden[counted].to(weight.dtype), targets[counted])
            if len(rows)
        ]
    return sum(losses, start=torch.zeros((), device=weight.device))


def _chunks(weight: Tensor, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    logits = _LOGITS_AT_ONCE.get(weight.device.type, _LOGITS_AT_ONCE_ELSEWHERE)
    rows = max(_FEWEST_ROWS, logits // len(weight) // 64 * 64)
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def _blocks(weight: Tensor) -> Iterator[slice]:
    """Of its rows, each small enough to stay in the CPU's cache from one operation to the next."""
    rows = _TOKENS_AT_ONCE if weight.is_cpu else len(weight)
    return (slice(first, first + rows) for first in range(0, len(weight), rows))


def _centred(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Less a vector common to all rows, which moves all of a token's logits alike.

    GPT-2's logits lie near -100, where bf16 could not tell two apart that differ by under a half.
    """
    if dtype == weight.dtype:
        return weight
    centre, matrix = (
        weight[:: 1 + len(weight) // 1024].mean(0),
        torch.empty_like(weight, dtype=dtype),
    )
    for block in _blocks(weight):
        matrix[block] = weight[block] - centre
    return matrix


class _LossWithGradient(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand, so none is kept for later."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        smoothing: float,
    ) -> Tensor:
        device = hidden.device.type
        casting = torch.is_autocast_enabled(device)
        matrix = _centred(weight, torch.get_autocast_dtype(device) if casting else weight.dtype)
        # A GPU's quickest products need round sizes, which a vocabulary such as GPT-2's lacks.
        more = -len(weight) % 64 if weight.is_cuda else 0
        matrix = F.pad(matrix, (0, 0, 0, more)) if more else matrix
        padded_bias = None if bias is None else F.pad(bias, (0, more))
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        bias_grad = weight.new_zeros(len(weight)) if ctx.needs_input_grad[2] else None
        total, hidden_grads = weight.new_zeros(()), list[Tensor]()
        for rows, wanted in _chunks(weight, hidden.to(matrix.dtype), targets):
            padded = F.linear(rows, matrix, padded_bias)
            logits = padded[:, : len(weight)]
            total += kernels.cross_entropy(logits, wanted, True, smoothing).sum()
            if weight_grad is not None:
                for block in _blocks(matrix):
                    add = weight_grad[block].add_ if hidden_grads else weight_grad[block].copy_
                    add((padded[:, block].T @ rows)[: len(weight)])
            if bias_grad is not None:
                bias_grad += logits.sum(0, dtype=bias_grad.dtype)
            hidden_grads.append(padded @ matrix)
        ctx.grads = torch.cat(hidden_grads).to(hidden.dtype), weight_grad, bias_grad
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = [None if each is None else each.mul_(grad) for each in ctx.grads]
        del ctx.grads  # so that autograd can take them over without a copy
        return *grads, None, None
