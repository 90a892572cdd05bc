"""Switching dropout off for a while."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

_lock = threading.Lock()
_readers: dict[nn.Module, int] = {}
_were_training: dict[nn.Module, list[nn.Module]] = {}


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Eval mode. Each module gets its own mode back once the last thread has left the block."""
    with _lock:
        training = [module for module in network.modules() if module.training]
        _were_training.setdefault(network, []).extend(training)
        _readers[network] = _readers.get(network, 0) + 1
        for module in training:
            module.training = False
    try:
        yield
    finally:
        with _lock:
            _readers[network] -= 1
            if not _readers[network]:
                del _readers[network]
                for module in _were_training.pop(network):
                    module.training = True
