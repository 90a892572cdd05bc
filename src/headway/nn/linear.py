"""x Wᵀ + b, where nearly all of a transformer's time goes."""

from torch import Tensor, nn

from headway.kernels.products import linear


class Linear(nn.Linear):
    def forward(self, x: Tensor, outputs: slice | None = None) -> Tensor:
        """All the outputs, or only these."""
        return linear(x, self.weight, self.bias, outputs)
