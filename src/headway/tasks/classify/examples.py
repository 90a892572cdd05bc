"""Documents with their right answers, as a run keeps them on disk."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors.numpy import load_file, save
from torch import Tensor
from torch.nn import functional as F

from headway.data.documents import Documents
from headway.tasks.classify.fitting import Affine

_SMOOTHING = 0.1  # calibration makes the scores sharp again


@dataclass
class Examples(Documents):
    targets: np.ndarray
    weights: np.ndarray  # of each class in the loss
    scale: np.ndarray  # the spread and centre of numbers, which the network learns without

    def save(self, path: Path) -> None:
        path.write_bytes(save(vars(self)))

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**load_file(path))

    @property
    def to_units(self) -> Affine:
        """From what the network learns to numbers, or to odds without the labels' weights."""
        if self.targets.ndim == 2:
            return Affine(1.0, -torch.from_numpy(self.weights).log())
        return Affine(*self.scale.tolist())

    def loss(self, logits: Tensor, chosen: np.ndarray, kind: str) -> Tensor:
        """Summed over the chosen examples."""
        targets, weights = self.targets[chosen], torch.from_numpy(self.weights).to(logits)
        if kind == "single":
            classes = torch.from_numpy(targets).to(logits.device)
            losses = F.cross_entropy(logits, classes, reduction="none", label_smoothing=_SMOOTHING)
            return losses @ weights[classes]
        wanted = torch.from_numpy((targets - self.scale[1]) / self.scale[0]).to(logits)
        if kind == "number":
            return F.mse_loss(logits[:, 0], wanted, reduction="sum")
        return F.binary_cross_entropy_with_logits(
            logits, wanted, pos_weight=weights, reduction="sum"
        )


def class_weights(targets: np.ndarray, kind: str, classes: int, has_bias: bool) -> np.ndarray:
    """A class four times as rare counts double. Full balance would make the scores untrue."""
    if kind == "multi" and has_bias:  # the bias takes the weights out again
        share = (targets.sum(0) + 1) / (len(targets) + 2)
        return np.sqrt((1 - share) / share).astype(np.float32)
    if kind != "single":
        return np.ones(classes, np.float32)
    weights = np.bincount(targets, minlength=classes).clip(1) ** -0.5
    return (weights / weights[targets].mean()).astype(np.float32)


def number_scale(targets: np.ndarray, kind: str, has_bias: bool) -> np.ndarray:
    if kind != "number":
        return np.array([1.0, 0.0])
    centre = targets.mean() if has_bias else 0.0  # only a bias could put it back
    return np.array([np.sqrt(((targets - centre) ** 2).mean()) or 1.0, centre])
