"""Headway: from a data file to a trained, scored transformer in one command."""

import importlib
from typing import TYPE_CHECKING, Any

from headway.errors import (
    DataError,
    HeadwayError,
    LimitError,
    ModelError,
    OptionError,
    TrainingFailed,
)

if TYPE_CHECKING:
    from headway import nn
    from headway.api import Model, check, load, train

__version__ = "0.1.0"
__all__ = [
    "DataError",
    "HeadwayError",
    "LimitError",
    "Model",
    "ModelError",
    "OptionError",
    "TrainingFailed",
    "check",
    "load",
    "nn",
    "train",
]


def __getattr__(name: str) -> Any:
    """Import torch only when it is needed, so that `headway --help` is quick."""
    if name == "nn":
        return importlib.import_module("headway.nn")
    if name in __all__:
        return getattr(importlib.import_module("headway.api"), name)
    raise AttributeError(f"module 'headway' has no attribute {name!r}")
