"""The position-wise feed-forward network: section 3.3 of the paper."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from headway import kernels
from headway.config import Activation
from headway.errors import OptionError
from headway.nn.linear import Linear

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu2": kernels.squared_relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "tanh": F.tanh,
}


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
        self.kind, self.gated = activation, gated
        self.expand = Linear(d_model, 2 * d_ff if gated else d_ff, bias=bias)
        self.activation = ACTIVATIONS[activation]
        self.output = Linear(d_ff, d_model, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.kind in ("silu", "gelu_tanh"):  # the same as below, in one pass
            return self.output(kernels.smooth_relu(self.expand(x), self.kind, self.gated))
        if self.gated:
            gate, value = self.expand(x).chunk(2, dim=-1)
            return self.output(self.activation(gate) * value)
        return self.output(self.activation(self.expand(x)))
