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


def calibrate(logits: Tensor, targets: Tensor, kind: str, log_weights: Tensor) -> Affine:
    """The temperature and shifts under which scores are true odds.

    Training raised each logit by about its label's log weight, and the fit decides by just how
    much. With several labels, each also gets a shift of its own. Targets are softened by an
    example's worth (Platt, 1999), or a small set without mistakes would make every score 1.
    """
    doubt = 2 / (len(logits) + 2)
    free = kind == "multi" and bool(log_weights.any())  # a head without a bias has no weights

    def affine(log_scale: Tensor, tilt: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        return log_scale.exp(), (tilt - 1) * log_weights + own * free

    def objective(log_scale: Tensor, tilt: Tensor, own: Tensor) -> Tensor:
        scale, shift = affine(log_scale, tilt, own)
        scaled = logits * scale + shift
        if kind == "single":
            loss = F.cross_entropy(scaled, targets, reduction="sum", label_smoothing=doubt)
        else:
            soft = targets.float().lerp(targets.float().mean().expand_as(scaled), doubt)
            loss = F.binary_cross_entropy_with_logits(scaled, soft, reduction="sum")
        # The priors keep what few examples cannot decide near to what training gave.
        prior = (
            log_scale.square()
            + tilt.square()
            + own.var(correction=0) * len(own)
            + own.mean().square() / 8
        )
        return (loss + prior) / len(logits)

    zero = torch.zeros(())
    scale, shift = affine(*minimize(objective, zero, zero, torch.zeros_like(log_weights)))
    return Affine(scale.item(), shift)


def fit_line(outputs: np.ndarray, targets: np.ndarray) -> Affine:
    """Dropout leaves a network's numbers too large or small once it is off. This is least squares,
    with ten examples' worth of belief that they need no change.
    """
    x = np.stack([outputs, np.ones_like(outputs)], axis=1).astype(np.float64)
    slope, shift = np.linalg.solve(x.T @ x + 10 * np.eye(2), x.T @ (targets - outputs)).tolist()
    return Affine(1 + slope, shift)


def fit_thresholds(odds: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """With calibrated scores, a label's F1 peaks at a threshold of half that F1 (Lipton et al.,
    2014). That is far steadier than the best cut itself, and the scores stand in for half of the
    truth, so that labels with few examples get a threshold too.
    """
    expected = np.take_along_axis((truth + odds) / 2, (-odds).argsort(axis=0), axis=0)
    chosen = np.arange(1, len(odds) + 1)[:, None]
    best_f1 = (2 * expected.cumsum(0) / (chosen + expected.sum(0))).max(0)
    return (best_f1 / 2).clip(0.05, 0.5)
