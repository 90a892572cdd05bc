"""Documents with their right answers, as a run keeps them on disk."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from headway.data.documents import Documents
from headway.kernels import sent
from headway.tasks.classify.fitting import Affine, calibrate, fit_line

_SMOOTHING = 0.1  # calibration makes the scores sharp again


@dataclass
class Examples(Documents):
    targets: np.ndarray
    weights: np.ndarray  # of each label in the loss
    lean: np.ndarray  # added to each calibrated logit
    scale: np.ndarray  # the spread and centre of numbers, which the network learns without

    latest: Any = field(default=None, init=False)  # the logits of the last validation
    rows: Any = field(default=None, init=False)  # of those that are scored, for the report

    def to_results(self, kind: str, logits: Tensor | None = None) -> Affine:
        """From outputs to numbers or true odds. Calibrated, if given the logits of these rows."""
        if logits is not None and not logits.isfinite().all():
            logits = None
        if kind == "number":
            (spread, centre), line = self.scale.tolist(), Affine()
            if logits is not None and centre:  # without a centre, there may be no bias to shift
                line = fit_line(logits[:, 0].numpy(), (self.targets - centre) / spread)
            return Affine(spread * line.scale, spread * line.shift + centre)
        log_weights = torch.from_numpy(self.weights).log()
        scale, shift = Affine(1.0, -log_weights)
        if logits is not None:
            scale, shift = calibrate(logits, torch.from_numpy(self.targets), kind, log_weights)
        return Affine(scale, shift + torch.from_numpy(self.lean))

    def loss(self, logits: Tensor, chosen: np.ndarray, kind: str) -> Tensor:
        """Summed over the chosen examples."""
        targets, weights = self.targets[chosen], sent(self.weights, logits.device)
        if kind == "single":
            classes = sent(targets, logits.device)
            losses = F.cross_entropy(logits, classes, reduction="none", label_smoothing=_SMOOTHING)
            return losses @ weights[classes]
        wanted = sent(np.float32((targets - self.scale[1]) / self.scale[0]), logits.device)
        if kind == "number":
            return F.mse_loss(logits[:, 0], wanted, reduction="sum")
        return F.binary_cross_entropy_with_logits(
            logits, wanted, pos_weight=weights, reduction="sum"
        )


def class_weights(targets: np.ndarray, kind: str, classes: int, has_bias: bool) -> np.ndarray:
    """A label four times as rare counts double. Only a bias can take that out again afterwards."""
    if kind == "number" or not has_bias:
        return np.ones(classes, np.float32)
    if kind == "multi":
        share = (targets.sum(0) + 1) / (len(targets) + 2)
        return np.sqrt((1 - share) / share).astype(np.float32)
    weights = np.bincount(targets, minlength=classes).clip(1) ** -0.5
    return (weights / weights[targets].mean()).astype(np.float32)


def lean_for(weights: np.ndarray, kind: str, best_by: str | None) -> np.ndarray:
    """Macro recall counts all classes alike, so it is best with odds for equally common ones."""
    return 2 * np.log(weights) * (kind == "single" and best_by == "macro_recall")


def number_scale(targets: np.ndarray, kind: str, has_bias: bool) -> np.ndarray:
    if kind != "number":
        return np.array([1.0, 0.0])
    centre = targets.mean() if has_bias else 0.0  # only a bias could put it back
    return np.array([np.sqrt(((targets - centre) ** 2).mean()) or 1.0, centre])
