"""The few hot operations. On the CPU, each runs its plain definition unless `tuned()` is on."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from types import ModuleType
from typing import Any

from torch import Tensor

from headway.kernels import cuda, plain
from headway.kernels.cached import is_compiled, mark_compiled
from headway.kernels.layout import Layout
from headway.kernels.layout import sent as sent

_forms: ContextVar[Any] = ContextVar("kernel forms", default=plain)


@cache
def _tuned_forms() -> ModuleType:
    from headway.kernels import cpu
    from headway.kernels.check import agrees_with_plain

    if agrees_with_plain(cpu):
        mark_compiled("training")
        return cpu
    warnings.warn("The CPU kernels are wrong on this machine; using plain PyTorch.", stacklevel=1)
    return plain


@contextmanager
def using(forms: Any) -> Iterator[None]:
    token = _forms.set(forms)
    try:
        yield
    finally:
        _forms.reset(token)


def tuned(enabled: bool = True) -> AbstractContextManager[None]:
    """Use the Numba kernels in this block. They compile on first use and are cached on disk."""
    return using(_tuned_forms() if enabled else plain)


def are_tuned() -> bool:
    return _forms.get() is not plain


def compiled() -> bool:
    """Whether the Numba kernels are in their cache, so that `tuned()` starts at once."""
    return is_compiled("training")


def rms_norm(x: Tensor, eps: float, gain: Tensor | None = None) -> Tensor:
    return _forms.get().rms_norm(x, eps, gain)


def layer_norm(x: Tensor, eps: float, gain: Tensor | None, bias: Tensor | None) -> Tensor:
    return _forms.get().layer_norm(x, eps, gain, bias)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _forms.get().rotate(x, cos, sin)


def activate(x: Tensor, kind: str, gated: bool = False) -> Tensor:
    return _forms.get().activate(x, kind, gated)


def dropout(x: Tensor, rate: float, residual: Tensor | None = None) -> Tensor:
    return _forms.get().dropout(x, rate, residual)


def _forms_for(x: Tensor) -> Any:
    return cuda if (forms := _forms.get()) is plain and x.is_cuda else forms


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: Layout,
    keys: Layout,
    causal: bool = False,
    reach: int | None = None,
    scale: float | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    forms = _forms_for(query)
    return forms.packed_attention(query, key, value, queries, keys, causal, reach, scale, bias)


def cross_entropy(
    logits: Tensor, targets: Tensor, gradient: bool, smoothing: float = 0.0
) -> Tensor:
    return _forms_for(logits).cross_entropy(logits, targets, gradient, smoothing)


def total_norm(tensors: list[Tensor]) -> Tensor:
    return _forms.get().total_norm(tensors)


def adam(slots: list[plain.AdamSlot], step: plain.AdamStep) -> None:
    _forms.get().adam(slots, step)
