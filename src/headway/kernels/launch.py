"""Calling a Numba kernel on tensors."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import torch
from torch import Tensor

from headway.errors import HeadwayError
from headway.kernels.simd import Matrix

_NOTHING = Matrix(0, 0, 0)
_one_at_a_time = threading.Lock()  # Numba's portable thread pool aborts on concurrent calls
_of_this_thread = threading.local()
_has_lost_its_threads = False


def _after_fork() -> None:
    global _one_at_a_time, _has_lost_its_threads
    _one_at_a_time = threading.Lock()
    with suppress(ValueError):  # Numba has not started any
        _has_lost_its_threads = numba.threading_layer() == "omp"


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def launch(kernel: Callable[..., None], *arguments: Any) -> None:
    """Call a kernel, giving it each tensor as `[first axis, rest]`."""
    held = [_as_rows(x) if isinstance(x, Tensor) else x for x in arguments]
    start(kernel, *(matrix(x) if x is None or isinstance(x, Tensor) else x for x in held))


def start(kernel: Callable[..., None], *arguments: Any) -> None:
    """On torch's number of threads."""
    if _has_lost_its_threads:  # Numba would kill the process, and a pool would wait for ever
        raise HeadwayError(
            "OpenMP's threads do not survive a fork. Start processes with "
            'multiprocessing.get_context("spawn"), or pass all the texts in one list.'
        )
    threads = torch.get_num_threads()
    with _one_at_a_time:
        if getattr(_of_this_thread, "threads", None) != threads:
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
            _of_this_thread.threads = threads
        kernel(*arguments)
    if torch.get_num_threads() != threads:  # starting Numba's pool resets OpenMP's count
        torch.set_num_threads(threads)


def matrix(x: Tensor | None) -> Matrix:
    return _NOTHING if x is None else Matrix(x.data_ptr(), x.stride(0) * x.itemsize, x.itemsize)


def _as_rows(x: Tensor) -> Tensor:
    if x.is_contiguous() or x[0].is_contiguous():
        return x
    return x.contiguous()
