"""Documents with their right answers, as a run keeps them on disk."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors.numpy import load_file, save
from torch import Tensor

from headway.data.documents import Documents
from headway.nn.heads import LabelHead
from headway.tasks.classify.fitting import Affine

_SMOOTHING = float(os.environ.get("LS", 0.1))
_BAL = float(os.environ.get("BAL", 0.5))
_POS = float(os.environ.get("POS", 0.0))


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
        return Affine(*self.scale.tolist())

    def loss(self, head: LabelHead, logits: Tensor, chosen: np.ndarray) -> Tensor:
        targets, kind = self.targets[chosen], head.config.label_kind
        if kind == "number":
            targets = ((targets - self.scale[1]) / self.scale[0]).astype(np.float32)
        if kind == "multi":
            return torch.nn.functional.binary_cross_entropy_with_logits(
                logits,
                torch.from_numpy(targets).to(logits),
                pos_weight=torch.from_numpy(self.weights),
                reduction="sum",
            )
        losses = head.loss(logits, torch.from_numpy(targets).to(logits.device), _SMOOTHING)
        if kind == "single":
            return losses @ torch.from_numpy(self.weights[targets]).to(losses)
        return losses.sum() * logits.shape[1]


def class_weights(targets: np.ndarray, kind: str, classes: int) -> np.ndarray:
    """A class four times as rare counts double. Full balance would make the scores untrue."""
    if kind == "multi":
        p = (targets.sum(0) + 1) / (len(targets) + 2)
        return (((1 - p) / p) ** _POS).astype(np.float32)
    if kind != "single":
        return np.ones(classes, np.float32)
    weights = np.bincount(targets, minlength=classes).clip(1) ** -_BAL
    return (weights / weights[targets].mean()).astype(np.float32)


def number_scale(targets: np.ndarray, kind: str, has_bias: bool) -> np.ndarray:
    if kind != "number":
        return np.array([1.0, 0.0])
    centre = targets.mean() if has_bias else 0.0  # only a bias could put it back
    return np.array([np.sqrt(((targets - centre) ** 2).mean()) or 1.0, centre])
