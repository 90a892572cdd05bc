"""The position-wise feed-forward network: section 3.3 of the paper."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional as F

from headway import kernels
from headway.config import Activation
from headway.errors import OptionError

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "relu2": kernels.squared_relu,
    "gelu": F.gelu,
}


class PositionwiseFeedForward(nn.Module):
    """FFN(x) = max(0, x W₁ + b₁) W₂ + b₂, for each token on its own."""

    def __init__(
        self, d_model: int, d_ff: int, *, activation: Activation = "relu", bias: bool = True
    ) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise OptionError(f"activation must be one of {', '.join(ACTIVATIONS)}.")
        self.expand = nn.Linear(d_model, d_ff, bias=bias)
        self.activation = ACTIVATIONS[activation]
        self.output = nn.Linear(d_ff, d_model, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.activation(self.expand(x)))
