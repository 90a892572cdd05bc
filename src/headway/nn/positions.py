"""Four ways to tell attention where each token stands: section 3.5 of the paper, and after."""

import math

import torch
from torch import Tensor, nn

from headway.config import Config
from headway.errors import OptionError
from headway.kernels import sent
from headway.nn.packed import Mask, Packed

type Rotation = tuple[Tensor, Tensor]  # the cosine and sine of each token's angles, [..., d_k / 2]


def positions_of(x: Tensor, mask: Mask) -> Tensor:
    """Each token's place in its sequence. Padding takes up no places, whichever side it is on."""
    if isinstance(mask, Packed):
        return mask.positions
    if mask is not None and mask.dim() == 2 and len(mask) in (1, len(x)):
        return (mask.bool().cumsum(dim=1) - 1).clamp(min=0)
    return torch.arange(x.shape[-2], device=x.device)


def frequencies(width: int, base: float = 10_000.0) -> Tensor:
    """1 / base^(2i / width) for each pair i of the width: a clock with ever slower hands."""
    return 1 / base ** (torch.arange(0, width, 2) / width)


def stretched(speeds: Tensor, factor: float, few: float, many: float, context: float) -> Tensor:
    """For a longer context than the first one: slow by `factor` the hands that made `few` turns
    in it, keep those that made `many`, and blend between.
    """
    kept = ((speeds * context / (2 * math.pi) - few) / (many - few)).clamp(0, 1)
    return torch.lerp(speeds / factor, speeds, kept)


def rotation_at(positions: Tensor, config: Config, local: bool = False) -> Rotation:
    """Rotary positions. Once queries and keys are turned, scores depend only on their distance."""
    speeds = frequencies(config.d_k, (local and config.local_rotary_base) or config.rotary_base)
    if config.rotary_stretch:
        speeds = stretched(speeds, *config.rotary_stretch)
    turn = positions.unsqueeze(-1) * sent(speeds, positions.device)
    return turn.cos(), turn.sin()


class PositionalEncoding(nn.Module):
    """Adds PE(pos, 2i) = sin(angle), PE(pos, 2i + 1) = cos(angle), or else a learned table.

    With `sines_first`, all the sines come before all the cosines.
    """

    table: Tensor  # [max_len, d_model]

    def __init__(
        self, d_model: int, max_len: int = 5000, *, learned: bool = False, sines_first: bool = False
    ) -> None:
        super().__init__()
        if learned:
            self.table = nn.Parameter(0.02 * torch.randn(max_len, d_model))
        else:
            turn = torch.arange(max_len).unsqueeze(-1) * frequencies(d_model)
            waves = torch.stack([turn.sin(), turn.cos()], dim=-2 if sines_first else -1)
            self.register_buffer("table", waves.flatten(1)[:, :d_model], persistent=False)

    def forward(
        self, x: Tensor, positions: Tensor | None = None, bound: float = math.inf
    ) -> Tensor:
        """x is `[batch, length, d_model]`. Positions count from 0 unless they are given.

        A known `bound` on them spares looking, for which a GPU would have to be waited for.
        """
        if positions is None:
            positions = positions_of(x, None)
        unsure = bound > len(self.table) and positions.numel()
        if unsure and (length := int(positions.max()) + 1) > len(self.table):
            raise OptionError(f"{length} tokens do not fit max_len={len(self.table)}. Raise it.")
        return x + nn.functional.embedding(positions, self.table)


class RelativeBias(nn.Module):
    """A learned number for each head and distance, added to attention scores (Raffel et al., 2020).

    Near distances have a bucket each, and far ones share buckets that grow ever wider.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.reach = config.relative_reach
        self.table = nn.Parameter(0.02 * torch.randn(config.relative_buckets, config.num_heads))

    def forward(self, longest: int, causal: bool) -> Tensor:
        """`[heads, 2 longest - 1]`, by the query's place minus the key's, with 0 in the middle."""
        back = torch.arange(1 - longest, longest, device=self.table.device)
        buckets = len(self.table) if causal else len(self.table) // 2  # for each direction
        distance, exact = back.clamp(min=0) if causal else back.abs(), buckets // 2
        share = (distance.clamp(min=1) / exact).log() / math.log(self.reach / exact)
        far = (exact + (share * (buckets - exact)).long()).clamp(max=buckets - 1)
        bucket = distance.where(distance < exact, far) + (0 if causal else buckets * (back < 0))
        return self.table[bucket].T
