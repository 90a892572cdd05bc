"""The position-wise feed-forward network: section 3.3 of the paper."""

from torch import Tensor, nn

from headway import kernels
from headway.config import Activation
from headway.errors import OptionError
from headway.kernels.plain import ACTIVATIONS
from headway.nn.linear import Linear


class PositionwiseFeedForward(nn.Module):
    """FFN(x) = max(0, x W₁ + b₁) W₂ + b₂, for each token on its own.

    With `gated`, the activation is multiplied by a second projection, x V (Shazeer, 2020).
    """

    def __init__(
        self,
        d_model: int,
        d_ff: int,
        *,
        activation: Activation = "relu",
        bias: bool = True,
        gated: bool = False,
    ) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise OptionError(f"activation must be one of {', '.join(ACTIVATIONS)}.")
        self.activation, self.gated = activation, gated
        self.expand = Linear(d_model, 2 * d_ff if gated else d_ff, bias=bias)
        self.output = Linear(d_ff, d_model, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(kernels.activate(self.expand(x), self.activation, self.gated))
