"""What each hot operation computes, in plain PyTorch. Tuned forms are tested against these."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim.adam import adam as torch_adam

from headway.kernels.layout import Layout

_WEIGHTS_AT_ONCE = 1 << 25  # of a step of Adam, which makes fp32 copies of what is kept in bf16


def rms_norm(x: Tensor, eps: float, gain: Tensor | None = None) -> Tensor:
    """gain * x / sqrt(mean(x²) + eps), over the last axis."""
    x = F.rms_norm(x, x.shape[-1:], eps=eps)
    return x if gain is None else (x * gain).to(x.dtype)


def layer_norm(x: Tensor, eps: float, gain: Tensor | None, bias: Tensor | None) -> Tensor:
    """gain * (x - mean) / sqrt(variance + eps) + bias, over the last axis."""
    return F.layer_norm(x, x.shape[-1:], gain, bias, eps)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn the pairs (i, i + d_k/2) of x `[..., heads, d_k]` by the angles `[..., d_k/2]`."""
    first, second = x.chunk(2, dim=-1)
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu2": lambda x: (positive := F.relu(x)) * positive,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "tanh": F.tanh,
}


def activate(x: Tensor, kind: str, gated: bool = False) -> Tensor:
    """If `gated`, of the first half of the last axis, times the second half."""
    if gated:
        gate, value = x.chunk(2, dim=-1)
        return ACTIVATIONS[kind](gate) * value
    return ACTIVATIONS[kind](x)


def for_each_head(query: Tensor, shared: Tensor) -> Tensor:
    """Keys or values `[..., heads, d_k]`, repeated for the query heads that share each."""
    group = query.shape[-2] // shared.shape[-2]
    return shared if group == 1 else shared.repeat_interleave(group, dim=-2)


def by_distance(bias: Tensor, queries: Tensor, keys: int) -> Tensor:
    """`[..., heads, queries, keys]` for queries at these positions, from a bias for each distance.

    That is `[heads, 2n - 1]`, for a query that is from n - 1 places before its key to n - 1 after.
    """
    distances = queries.unsqueeze(-1) - torch.arange(keys, device=bias.device)
    return bias[:, distances + bias.shape[1] // 2].movedim(0, -3)


def dropout(x: Tensor, rate: float, residual: Tensor | None = None) -> Tensor:
    """Dropout of x, added to `residual` if there is one."""
    x = F.dropout(x, rate) if rate else x
    return x if residual is None else residual + x


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Layout,
    keys: Layout,
    causal: bool,
    reach: int | None = None,
    scale: float | None = None,
    bias: Tensor | None = None,  # see by_distance
) -> Tensor:
    """Attention within each sequence, on `[tokens, heads, d_k]`, to keys within any `reach`."""
    q = queries.pad(query).transpose(1, 2)  # [sequences, heads, longest, d_k]
    k, v = (keys.pad(for_each_head(query, x)).transpose(1, 2) for x in (key, value))
    # Padding lies in the future, so the causal mask already hides it.
    mask = None if causal or keys.is_rectangle else keys.mask(key.device)[:, None, None]
    if reach is not None and reach < keys.longest - 1:
        near = torch.ones(keys.longest, keys.longest, dtype=torch.bool, device=key.device)
        near = near.tril(0 if causal else reach).triu(-reach)
        itself = near.tril().triu()  # so that no row of padding sees nothing, which can give NaN
        mask, causal = near if mask is None else near & mask | itself, False
    if bias is not None:
        places = torch.arange(keys.longest, device=bias.device)
        added = by_distance(bias, places, keys.longest)[None].to(q.dtype)
        mask, causal = places <= places[:, None] if causal else mask, False
        mask = added if mask is None else added.where(mask, -math.inf)
    attended = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale)
    return queries.unpad(attended.transpose(1, 2))


def cross_entropy(
    logits: Tensor, targets: Tensor, gradient: bool, smoothing: float = 0.0
) -> Tensor:
    """Each row's loss, zero where the target is negative.

    With `gradient`, the logits are overwritten by softmax minus the target's odds: 1 at the target,
    of which `smoothing` is spread over the vocabulary. The loss is given without smoothing.
    """
    counted, chosen = (targets >= 0)[:, None], targets.clamp(min=0)[:, None]
    log_odds = logits.log_softmax(-1, dtype=torch.float32)
    losses = -log_odds.gather(1, chosen) * counted
    if gradient:
        odds = logits.softmax(-1, dtype=torch.float32).sub_(smoothing / logits.shape[1])
        odds.scatter_add_(1, chosen, torch.full_like(losses, smoothing - 1))
        torch.mul(odds, counted, out=logits)
    return losses.squeeze(1)


def log_odds(logits: Tensor) -> Tensor:
    """The logits may be overwritten."""
    return logits.log_softmax(dim=-1)


def likeliest(scores: Tensor, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's highest scores, the best first, and their places."""
    top = scores.topk(count)
    return top.values.numpy(force=True), top.indices.numpy(force=True)


def sample(
    logits: Tensor, draws: list[float], temperature: float, top_k: int, top_p: float
) -> list[int]:
    """A token for each row, given a uniform draw from [0, 1) for each."""
    # A GPU sums in no fixed order, so in fp32 a total could seem to rise at a token without odds.
    odds = (logits / temperature).softmax(dim=-1, dtype=None if logits.is_cpu else torch.float64)
    if top_k or top_p < 1:
        # NumPy sorts values without their indices, many times faster than torch sorts both.
        rising = torch.from_numpy(np.sort(odds.numpy())) if odds.is_cpu else odds.sort().values
        falling = rising[:, -top_k:].flip(-1)
        odds *= odds >= falling.gather(1, _reaching(falling, top_p))
    return _reaching(odds, odds.new_tensor(draws)[:, None]).flatten().tolist()


def _reaching(odds: Tensor, share: Tensor | float) -> Tensor:
    """`[rows, 1]`: the first place where the running total reaches this share of the whole."""
    running_total = odds.cumsum(dim=-1)
    wanted = running_total[:, -1:] * share
    return torch.searchsorted(running_total, wanted.clamp(min=1e-30))  # never a place without odds


def total_norm(tensors: list[Tensor]) -> Tensor:
    kinds = dict.fromkeys(x.dtype for x in tensors)  # a GPU takes all of one kind at once
    groups = ([x for x in tensors if x.dtype == kind] for kind in kinds)
    return torch.stack([y for x in groups for y in torch._foreach_norm(x, 2, torch.float32)]).norm()


class AdamSlot(NamedTuple):
    weight: Tensor
    grad: Tensor
    mean: Tensor
    variance: Tensor
    step: Tensor
    copy: Tensor | None = None  # of the weight in bf16, to be kept up to date


class AdamStep(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool  # AdamW's decay, which is not part of the gradient
    grad_scale: Any  # a number or, where reading it would mean a wait, a tensor


def adam(slots: list[AdamSlot], step: AdamStep) -> None:
    """One step, in place. The gradients may be overwritten."""
    if not slots:
        return
    if slots[1:] and sum(slot.weight.numel() for slot in slots) > _WEIGHTS_AT_ONCE:
        adam(slots[: len(slots) // 2], step)
        adam(slots[len(slots) // 2 :], step)
        return
    means, variances = _in_fp32([x.mean for x in slots]), _in_fp32([x.variance for x in slots])
    torch._foreach_mul_(grads := _in_fp32([x.grad for x in slots]), step.grad_scale)
    torch_adam(
        [slot.weight for slot in slots],
        grads,
        means,
        variances,
        [],
        [slot.step for slot in slots],
        lr=step.lr,
        beta1=step.beta1,
        beta2=step.beta2,
        eps=step.eps,
        weight_decay=step.weight_decay,
        decoupled_weight_decay=step.decoupled,
        fused=True,
        amsgrad=False,
        maximize=False,
    )
    kept = [x.mean for x in slots] + [x.variance for x in slots] + [x.copy for x in slots]
    _copy_each(kept, means + variances + [x.weight for x in slots])


def _in_fp32(tensors: list[Tensor]) -> list[Tensor]:
    wide = [
        x if x.dtype == torch.float32 else torch.empty_like(x, dtype=torch.float32) for x in tensors
    ]
    _copy_each(wide, tensors)
    return wide


def _copy_each(places: Sequence[Tensor | None], tensors: list[Tensor]) -> None:
    """In one call, as a GPU would spend longer on launching each copy than on making it."""
    pairs = [(x, y) for x, y in zip(places, tensors, strict=True) if x is not None and x is not y]
    if pairs:
        torch._foreach_copy_([x for x, _ in pairs], [y for _, y in pairs])
