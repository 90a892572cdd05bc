"""Small convex fits around training: a first head before it, and calibration after it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from headway.nn.heads import LabelHead

_LEAST_SPREAD = 0.1
_PENALTY = 0.1  # on the first head's squared weights, for each feature


def minimize(loss: Callable[..., Tensor], *starts: Tensor) -> list[Tensor]:
    """By L-BFGS. SciPy's spares us the seconds that `torch.optim` takes to import."""
    from scipy import optimize

    def unflatten(flat: Tensor) -> list[Tensor]:
        parts = flat.split([start.numel() for start in starts])
        return [part.view_as(start) for part, start in zip(parts, starts, strict=True)]

    @torch.enable_grad()
    def with_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        flat = torch.tensor(point, dtype=torch.float32, requires_grad=True)
        value = loss(*unflatten(flat))
        return value.item(), torch.autograd.grad(value, flat)[0].double().numpy()

    first = torch.cat([start.flatten() for start in starts]).double().numpy()
    found = optimize.minimize(
        with_gradient, first, jac=True, method="L-BFGS-B", options={"maxiter": 60}
    )
    return unflatten(torch.from_numpy(found.x).float())


@torch.no_grad()
def fit_projection(head: LabelHead, features: Tensor, loss: Callable[[Tensor], Tensor]) -> None:
    """Fit a new head to fixed features, so that its first gradients do not spoil the layers below
    (Kumar et al., 2022). `loss` sums over the examples' logits.
    """
    projection = head.projection
    has_bias = projection.bias is not None
    centre = features.mean(0) * has_bias
    # Where features hardly differ, weights that tell them apart would magnify the first steps.
    spread = (features - features.mean(0)).std().clamp(min=_LEAST_SPREAD)
    x = (features - centre) / spread
    penalty = _PENALTY * x.shape[1]

    def objective(weight: Tensor, bias: Tensor) -> Tensor:
        total = loss(F.linear(x, weight, bias * has_bias))
        return (total + penalty * weight.square().sum() + 0.01 * bias.square().sum()) / len(x)

    outputs = projection.out_features
    weight, bias = minimize(objective, x.new_zeros(outputs, x.shape[1]), x.new_zeros(outputs))
    projection.weight.copy_(weight / spread)
    if has_bias:
        projection.bias.copy_(bias - weight @ centre / spread)


class Affine(NamedTuple):
    """logits * scale + shift. It can be folded into a head, so it holds wherever that is loaded."""

    scale: float = 1.0
    shift: Tensor | float = 0.0

    def __call__(self, logits: Tensor) -> Tensor:
        return logits.double() * self.scale + self.shift

    @torch.no_grad()
    def fold_into(self, head: LabelHead) -> None:
        head.projection.weight.mul_(self.scale)
        if (bias := head.projection.bias) is not None:
            bias.copy_(self(bias.cpu()))


def calibrate(logits: Tensor, targets: Tensor, kind: str, has_bias: bool) -> Affine:
    """A temperature, and with several labels a shift for each, under which scores are true odds.

    Targets are softened by one example's worth (Platt, 1999), or a small validation set without
    mistakes would make every score 1.
    """
    doubt = 1 / (len(logits) + 2)

    def objective(log_scale: Tensor, shift: Tensor) -> Tensor:
        scaled = logits * log_scale.exp()
        if kind == "single":
            loss = F.cross_entropy(scaled, targets, reduction="sum", label_smoothing=2 * doubt)
        else:
            soft = targets.float().lerp(targets.float().mean().expand_as(scaled), 2 * doubt)
            loss = F.binary_cross_entropy_with_logits(
                scaled + shift * has_bias, soft, reduction="sum"
            )
        # The priors keep what few examples cannot decide near to what training gave.
        prior = (
            log_scale.square() + (shift - shift.mean()).square().sum() + shift.mean().square() / 8
        )
        return (loss + prior) / len(logits)

    log_scale, shift = minimize(objective, torch.zeros(()), torch.zeros(logits.shape[1]))
    return Affine(log_scale.exp().item(), shift)


def fit_thresholds(odds: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """With calibrated scores, a label's F1 peaks at a threshold of half that F1 (Lipton et al.,
    2014). That is far steadier than the best cut itself, and the scores stand in for half of the
    truth, so that labels with few examples get a threshold too.
    """
    expected = np.take_along_axis((truth + odds) / 2, (-odds).argsort(axis=0), axis=0)
    chosen = np.arange(1, len(odds) + 1)[:, None]
    best_f1 = (2 * expected.cumsum(0) / (chosen + expected.sum(0))).max(0)
    return (best_f1 / 2).clip(0.05, 0.5)
