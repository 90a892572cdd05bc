"""Products with weights that stay fixed for a while, and so can be laid out once for the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.nn import functional as F

Prepared = dict[tuple[int, int, torch.dtype], Tensor]  # by address, rows and type

_prepared: ContextVar[Prepared | None] = ContextVar("prepared weights", default=None)
_USUAL_ROWS = 128
# oneDNN's operators are private, so they are reached from this file alone.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and all(
    hasattr(torch.ops.mkldnn, name) for name in ("_reorder_linear_weight", "_linear_pointwise")
)


@contextmanager
def fixed_weights(prepared: Prepared | None) -> Iterator[None]:
    """Keep prepared copies in `prepared`, which its owner must drop before any weight changes."""
    token = _prepared.set(prepared)
    try:
        yield
    finally:
        _prepared.reset(token)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    prepared = _prepared.get()
    if prepared is None or torch.is_grad_enabled() or not (_HAS_ONEDNN and x.is_cpu):
        return F.linear(x, weight, bias)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype
    if (key := (weight.data_ptr(), len(weight), dtype)) not in prepared:
        prepared[key] = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), _USUAL_ROWS)
    bias = None if bias is None else bias.to(dtype)
    return torch.ops.mkldnn._linear_pointwise(x.to(dtype), prepared[key], bias, "none", [], "")
