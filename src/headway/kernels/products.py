"""Products with weights that stay fixed for a while, and so can be laid out once for the CPU."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_USUAL_ROWS = 128
# oneDNN's operators are private, so they are reached from this file alone.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and all(
    hasattr(torch.ops.mkldnn, name) for name in ("_reorder_linear_weight", "_linear_pointwise")
)
_LAYS_OUT_BF16 = _HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported()


class Weights:
    """As they are. Subclasses keep copies, and must be dropped before any weight changes."""

    def linear(self, x: Any, weight: Tensor, bias: Tensor | None, outputs: slice | None) -> Any:
        return F.linear(x, *_rows(weight, bias, outputs))

    def run(self, layers: Callable[..., Tensor], *arguments: Any) -> Tensor:
        return layers(*arguments)


class OneDNNWeights(Weights):
    """Copies in the type of the products and, on a CPU that has it, in oneDNN's layout."""

    def __init__(self) -> None:
        self._copies: dict[tuple[int, int, torch.dtype], Tensor] = {}  # by address, rows and type

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, outputs: slice | None) -> Any:
        weight, bias = _rows(weight, bias, outputs)
        casting = torch.is_autocast_enabled(x.device.type)
        lays_out = x.is_cpu and (_LAYS_OUT_BF16 if casting else _HAS_ONEDNN)
        if not (casting or lays_out):
            return F.linear(x, weight, bias)
        dtype = torch.get_autocast_dtype(x.device.type) if casting else weight.dtype
        if (key := (weight.data_ptr(), len(weight), dtype)) not in self._copies:
            copy = weight.to(dtype)
            self._copies[key] = (
                torch.ops.mkldnn._reorder_linear_weight(copy, _USUAL_ROWS) if lays_out else copy
            )
        copy, bias = self._copies[key], None if bias is None else bias.to(dtype)
        if not lays_out:
            return F.linear(x, copy, bias)
        return torch.ops.mkldnn._linear_pointwise(x.to(dtype), copy, bias, "none", [], "")


def _rows(weight: Tensor, bias: Tensor | None, rows: slice | None) -> tuple[Tensor, Tensor | None]:
    if rows is None:
        return weight, bias
    return weight[rows], None if bias is None else bias[rows]


_AS_THEY_ARE = Weights()
_weights: ContextVar[Weights] = ContextVar("fixed weights", default=_AS_THEY_ARE)


@contextmanager
def fixed_weights(weights: Weights) -> Iterator[None]:
    token = _weights.set(weights)
    try:
        yield
    finally:
        _weights.reset(token)


def placeholder(weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Of the same shape, in no memory."""
    return weight.new_full((), torch.nan, dtype=dtype).expand_as(weight)


def casting(device: str, bf16: bool) -> AbstractContextManager[Any]:
    """Autocast on or off. It takes a share of a token's time, so only if it would matter."""
    if not (bf16 or torch.is_autocast_enabled(device)):
        return nullcontext()
    return torch.autocast(device, torch.bfloat16, bf16, cache_enabled=False)


def _in_force() -> Weights:
    return _AS_THEY_ARE if torch.is_grad_enabled() else _weights.get()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, outputs: slice | None = None) -> Tensor:
    return _in_force().linear(x, weight, bias, outputs)


def replayable[Method: Callable[..., Tensor]](layers: Method) -> Method:
    """Lets `headway.engine` record what this does once, and then repeat it without Python."""

    @wraps(layers)
    def run(*arguments: Any) -> Tensor:
        return _in_force().run(layers, *arguments)

    return run  # type: ignore[return-value]
