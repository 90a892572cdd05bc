"""The operations of `plain` on Numba kernels, with their gradients.

Kernels read raw memory, so each operation checks here that it has shapes and types they can
take, and otherwise uses its plain form.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional as F

from headway.kernels import flash, plain, rowwise
from headway.kernels.launch import launch
from headway.kernels.layout import Layout
from headway.kernels.simd import LANES

# Both are x σ(a x + b x³), since (1 + tanh(y)) / 2 = σ(2y).
_SIGMOID_OF = {"silu": (1.0, 0.0), "gelu_tanh": (1.5957691216, 1.5957691216 * 0.044715)}


def _fits(multiple: int, *tensors: Tensor) -> bool:
    return all(
        x.is_cpu and x.dtype in (torch.float32, torch.bfloat16) and x.shape[-1] % multiple == 0
        for x in tensors
    )


def _new_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _shape(x: Tensor) -> tuple[int, int]:
    return x.shape[0], x.numel() // x.shape[0]


class _RMSNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float, gain: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, row := None if gain is None else gain[None])
        ctx.sizes = *_shape(x), x.shape[-1], eps
        launch(rowwise.rms_norm, x, row, out := _new_like(x), *ctx.sizes)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
        (x, gain), threads = ctx.saved_tensors, torch.get_num_threads()
        out = _new_like(x)
        shares = gain.new_zeros(threads, x.shape[-1]) if ctx.needs_input_grad[2] else None
        launch(rowwise.rms_norm_backward, x, gain, grad, out, shares, *ctx.sizes, threads)
        return out, None, None if shares is None else shares.sum(0)


def rms_norm(x: Tensor, eps: float, gain: Tensor | None = None) -> Tensor:
    gain_fits = gain is None or (_fits(LANES, gain) and gain.shape == x.shape[-1:])
    if not (_fits(LANES, x) and gain_fits) or x.dim() < 2:
        return plain.rms_norm(x, eps, gain)
    return _RMSNorm.apply(x, eps, gain)


layer_norm = plain.layer_norm


class _Rotate(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
        ctx.turn_back = cos, sin, -sign
        launch(rowwise.rotate, x, cos, sin, out := _new_like(x), *_shape(x), cos.shape[1], sign)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Rotate.apply(grad, *ctx.turn_back), None, None, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if not _fits(LANES, x, cos, sin) or x.dim() != 3 or cos.shape != (len(x), x.shape[2] // 2):
        return plain.rotate(x, cos, sin)
    return _Rotate.apply(x, cos, sin, 1)


class _SquaredReLU(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        launch(rowwise.relu_times, x, x, out := _new_like(x), *_shape(x), 1.0)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        launch(rowwise.relu_times, x, grad, out := _new_like(x), *_shape(x), 2.0)
        return out


class _SmoothReLU(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: str, gated: bool) -> Tensor:
        ctx.save_for_backward(x)
        out = x.new_empty(len(x), x.shape[1] // (1 + gated))
        ctx.job = *out.shape, gated, *_SIGMOID_OF[kind]
        launch(rowwise.smooth_relu, x, out, *ctx.job)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        launch(rowwise.smooth_relu_backward, x, grad, out := _new_like(x), *ctx.job)
        return out, None, None


def activate(x: Tensor, kind: str, gated: bool = False) -> Tensor:
    if _fits(LANES * (1 + gated), x) and x.dim() == 2 and kind in _SIGMOID_OF:
        return _SmoothReLU.apply(x, kind, gated)
    if _fits(LANES, x) and x.dim() > 1 and kind == "relu2" and not gated:
        return _SquaredReLU.apply(x)
    return plain.activate(x, kind, gated)


class _Dropout(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float, residual: Tensor | None) -> Tensor:
        ctx.dtype, ctx.draw = x.dtype, (rate, int(torch.randint(2**31, ())) if rate else 0)
        out = _new_like(x if residual is None else residual)
        launch(rowwise.dropout, x, residual, out, *_shape(x), *ctx.draw)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
        out = grad.new_empty(grad.shape, dtype=ctx.dtype)
        launch(rowwise.dropout, grad, None, out, *_shape(grad), *ctx.draw)
        return out, None, grad if ctx.needs_input_grad[2] else None


def dropout(x: Tensor, rate: float, residual: Tensor | None = None) -> Tensor:
    if residual is None:
        fits = rate > 0 and _fits(LANES, x)
    else:
        fits = _fits(LANES, x, residual) and residual.shape == x.shape
    if not fits or x.dim() < 2:
        return plain.dropout(x, rate, residual)
    return _Dropout.apply(x, float(rate), residual)


class _PackedAttention(Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        queries: Layout,
        keys: Layout,
        causal: bool,
        reach: int | None,
        scale: float,
        bias: Tensor | None,
    ) -> Tensor:
        tokens, heads, d_k = q.shape
        ctx.threads = threads = torch.get_num_threads()
        scratch = torch.empty(threads, flash.scratch_floats(keys.longest, d_k), dtype=torch.float32)
        out, log_sums = _new_like(q), scratch.new_empty(tokens, heads)
        back = max(queries.longest, keys.longest) if reach is None else reach
        if bias is not None:  # a block's unused lanes lie past the last query
            bias = F.pad(bias.float(), (flash.BLOCK, flash.BLOCK)).contiguous()
        middle = 0 if bias is None else bias.shape[1] // 2
        sizes = queries.offsets, keys.offsets, heads, d_k
        ctx.job = *sizes, float(scale), back, 0 if causal else back, middle, scratch, threads
        ctx.save_for_backward(q, k, v, bias, log_sums)
        launch(flash.attend, q, k, v, bias, out, log_sums, *ctx.job)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, bias, log_sums = ctx.saved_tensors
        grads, shares = [_new_like(x) for x in inputs], None
        if bias is not None and ctx.needs_input_grad[-1]:
            shares = bias.new_zeros(ctx.threads * len(bias), bias.shape[1])
        launch(flash.attend_backward, *inputs, bias, grad, log_sums, *grads, shares, *ctx.job)
        if shares is not None:
            shares = shares.view(-1, *bias.shape).sum(0)[:, flash.BLOCK : -flash.BLOCK]
        return *grads, None, None, None, None, None, shares


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Layout,
    keys: Layout,
    causal: bool,
    reach: int | None = None,
    scale: float | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    key, value = plain.for_each_head(query, key), plain.for_each_head(query, value)
    fits = (
        _fits(flash.BLOCK, query, key, value)
        and (len(query), len(key)) == (queries.offsets[-1], keys.offsets[-1])
        and key.shape == value.shape
        and key.shape[1:] == query.shape[1:]
        and len(queries.lengths) == len(keys.lengths)
        and (queries is keys or (not causal and reach is None and bias is None))
        and (bias is None or bias.shape == (query.shape[1], 2 * keys.longest - 1))
    )
    attend = _PackedAttention.apply if fits else plain.packed_attention
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return attend(query, key, value, queries, keys, causal, reach, scale, bias)


def cross_entropy(
    logits: Tensor, targets: Tensor, gradient: bool, smoothing: float = 0.0
) -> Tensor:
    rows, vocabulary = logits.shape
    fits = _fits(1, logits) and logits.stride(1) == 1 and targets.shape == (rows,)
    if not fits or vocabulary < LANES or targets.max() >= vocabulary:
        return plain.cross_entropy(logits, targets, gradient, smoothing)
    losses, wanted = torch.empty(rows, dtype=torch.float32), targets.contiguous().numpy()
    launch(rowwise.cross_entropy, logits, wanted, losses, vocabulary, gradient, float(smoothing))
    return losses


def _is_matrix(*tensors: Tensor) -> bool:
    return _fits(LANES, *tensors) and all(x.dim() == 2 and x.is_contiguous() for x in tensors)


def total_norm(tensors: list[Tensor]) -> Tensor:
    parts = []
    for x in tensors:
        if _is_matrix(x):
            launch(rowwise.sum_squares, x, sums := torch.empty(len(x)), *x.shape)
            x = sums.sqrt_()
        parts.append(x.flatten().float())
    return torch.cat(parts).norm()


def adam(slots: list[plain.AdamSlot], step: plain.AdamStep) -> None:
    others = []
    for slot in slots:
        weight, grad, mean, variance, count, copy = slot
        if not _is_matrix(weight, grad) or (step.weight_decay and not step.decoupled):
            others.append(slot)
            continue
        taken = float(count.add_(1))
        root = math.sqrt(1 - step.beta2**taken)
        launch(
            rowwise.adam, weight, grad, mean, variance, copy,
            *weight.shape, step.grad_scale, step.beta1, step.beta2, step.eps * root,
            step.lr * root / (1 - step.beta1**taken), 1.0 - step.lr * step.weight_decay,
        )  # fmt: skip
    plain.adam(others, step)
