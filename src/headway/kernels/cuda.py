"""Forms of `plain` operations for NVIDIA's cards."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from headway.kernels import plain
from headway.kernels.layout import Layout

_LOGITS_WORTH_COMPILING = 1 << 26


@cache
def _has_flash(device: torch.device) -> bool:
    """Builds for Windows lack it."""
    is_recent = bool(torch.version.cuda) and torch.cuda.get_device_capability(device) >= (8, 0)
    return is_recent and torch.backends.cuda.is_flash_attention_available()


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
    """Without padding, where flash attention can do it."""
    device, d_k = query.device, query.shape[-1]
    fits = value.dtype == torch.bfloat16 and bias is None and d_k % 8 == 0 and d_k <= 128
    if not (fits and _has_flash(device)):
        return plain.packed_attention(query, key, value, queries, keys, causal, reach, scale, bias)
    from torch.nn.attention.varlen import varlen_attn

    key, value = plain.for_each_head(query, key), plain.for_each_head(query, value)
    back = -1 if reach is None else reach
    found = varlen_attn(
        query.bfloat16(), key.bfloat16(), value,
        queries.offsets_on(device), keys.offsets_on(device), queries.longest, keys.longest,
        scale=scale, window_size=(back, 0 if causal else back),
    )  # fmt: skip
    assert isinstance(found, Tensor)
    return found


@cache
def _quickest_cross_entropy(device: torch.device) -> Callable[..., Tensor]:
    try:
        from headway.kernels.triton_loss import cross_entropy

        row = torch.zeros(1, 2, device=device)
        cross_entropy(row, row[:, 0].long(), True, 0.0)
    except Exception:  # Triton needs Linux, a C compiler and a recent card
        return plain.cross_entropy
    return cross_entropy


def cross_entropy(
    logits: Tensor, targets: Tensor, gradient: bool, smoothing: float = 0.0
) -> Tensor:
    is_large = logits.numel() >= _LOGITS_WORTH_COMPILING and logits.stride(1) == 1
    form = _quickest_cross_entropy(logits.device) if is_large else plain.cross_entropy
    return form(logits, targets, gradient, smoothing)
