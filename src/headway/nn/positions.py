"""Three ways to tell attention where each token stands: section 3.5 of the paper, and after."""

import torch
from torch import Tensor, nn

from headway.config import Config
from headway.errors import OptionError
from headway.nn.packed import Mask, Packed

Rotation = tuple[Tensor, Tensor]  # the cosine and sine of each token's angles, [..., d_k / 2]


def positions_of(x: Tensor, mask: Mask) -> Tensor:
    """Each token's place in its sequence. Padding takes up no places, whichever side it is on."""
    if isinstance(mask, Packed):
        return mask.positions
    if mask is not None and mask.dim() == 2 and len(mask) in (1, len(x)):
        return (mask.bool().cumsum(dim=1) - 1).clamp(min=0)
    return torch.arange(x.shape[-2], device=x.device)


def angles(positions: Tensor, width: int, base: float = 10_000.0) -> Tensor:
    """pos / base^(2i / width) for each pair i of the width: a clock with ever slower hands."""
    exponents = torch.arange(0, width, 2, device=positions.device) / width
    return positions.unsqueeze(-1) * (1 / base**exponents)


def rotation_at(positions: Tensor, config: Config) -> Rotation:
    """Rotary positions. Once queries and keys are turned, scores depend only on their distance."""
    turn = angles(positions, config.d_k, config.rotary_base)
    return turn.cos(), turn.sin()


class PositionalEncoding(nn.Module):
    """Adds PE(pos, 2i) = sin(angle), PE(pos, 2i + 1) = cos(angle), or else a learned table."""

    table: Tensor  # [max_len, d_model]

    def __init__(self, d_model: int, max_len: int = 5000, *, learned: bool = False) -> None:
        super().__init__()
        if learned:
            self.table = nn.Parameter(0.02 * torch.randn(max_len, d_model))
        else:
            turn = angles(torch.arange(max_len), d_model)
            table = torch.stack([turn.sin(), turn.cos()], dim=-1).flatten(1)[:, :d_model]
            self.register_buffer("table", table, persistent=False)

    def forward(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        """x is `[batch, length, d_model]`. Positions count from 0 unless they are given."""
        if positions is None:
            positions = positions_of(x, None)
        if positions.numel() and (length := int(positions.max()) + 1) > len(self.table):
            raise OptionError(f"{length} tokens do not fit max_len={len(self.table)}. Raise it.")
        return x + nn.functional.embedding(positions, self.table)
