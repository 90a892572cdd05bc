"""A matrix laid out for `kernels.matmul`, and embedding tables that take less memory."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from headway.engine.memory import Store
from headway.kernels import matmul
from headway.kernels.launch import launch
from headway.kernels.simd import LANES, Matrix
from headway.kernels.tiles import BF16, FP32, HAS_VNNI, INT8, WIDENED

_SAMPLE = 512  # rows


def whole_vectors(x: Tensor) -> Tensor:
    """In fp32, with zeros after the last axis up to a multiple of LANES."""
    x = x.detach().float().contiguous()
    return F.pad(x, (0, missing)) if (missing := -x.shape[-1] % LANES) else x


def _floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


@cache
def _signs(width: int) -> Tensor:
    """Without them, the Hadamard transform would gather a block's mean into one large value."""
    coins = torch.randint(2, (width,), generator=torch.Generator().manual_seed(0), device="cpu")
    return 2 * coins.float() - 1


def _fits_bf16(weight: Tensor) -> bool:
    """As those do that were stored in it. One row rules most others out."""
    return all((rows == rows.bfloat16()).all() for rows in (weight[0], *weight.split(_SAMPLE)))


class Panels:
    def __init__(self, weight: Tensor, kind: int, store: Store) -> None:
        is_ready = weight.dtype == torch.bfloat16 and not weight.shape[1] % LANES
        weight = weight.detach() if is_ready else whole_vectors(weight)
        self.outputs, self.inputs = weight.shape
        self.store = store
        self.centre: Tensor | None = None
        self.factors: Tensor | None = None  # on the inputs; the weights get their inverse
        if kind != FP32:
            self._balance(weight[:: 1 + len(weight) // _SAMPLE].float(), kind)
        is_widened = kind == INT8 and not HAS_VNNI
        if kind == FP32 and _fits_bf16(weight):  # the same sums, from half the bytes
            kind, is_widened = BF16, True
        self.kind = kind + is_widened * WIDENED
        count, padded = -(-self.outputs // LANES), -(-self.inputs // matmul.BLOCK) * matmul.BLOCK
        self.row_bytes, self.size = padded * kind * (1 + is_widened), padded * kind * LANES
        self.address, self.scales = store.take(count * self.size), _floats(count, LANES)
        threads = torch.get_num_threads()
        launch(
            matmul.pack, weight, None if self.factors is None else 1 / self.factors, self.centre,
            Matrix(self.address, self.size, 4), self.scales, *weight.shape, kind,
            _floats(threads, 3 * padded + matmul.HEADER), threads,
        )  # fmt: skip

    def _balance(self, sample: Tensor, kind: int) -> None:
        """Rounding errs in proportion to the sizes of both operands, so take out what we can.

        What all rows have in common is multiplied apart, in fp32: it puts GPT-2's logits near -100.
        And where inputs are huge, training has left the weights small, so columns are evened out.
        """
        centre = sample.mean(0, keepdim=True)
        spread = (sample - centre).square_().mean(0, keepdim=True)
        if (common := centre.square()).sum() > 0.05 * spread.sum() or (common > spread).any():
            self.centre = centre
        else:
            spread += common
        if kind == INT8:
            sizes = (spread / spread.mean().clamp(min=1e-30)).clamp(min=1e-4)
            self.factors = sizes.sqrt() * _signs(self.inputs)


class Bf16Embedding(nn.Module):
    """A table as it was stored, of which only the rows that are used need be read."""

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self._table = table

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self._table).float()


class Int8Embedding(nn.Module):
    """The rows with the highest peaks round worst, so their errors are kept. [CLS] is often one."""

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        whole, scales = torch.empty_like(table, dtype=torch.int8), _floats(len(table), 1)
        sample = table[:: 1 + len(table) // _SAMPLE].float()
        sizes = sample.square().mean(0).sqrt_().clamp_(min=1e-12)  # of the columns
        for rows, own, scale in zip(
            *(x.split(_SAMPLE) for x in (table, whole, scales)), strict=True
        ):
            rows = rows / sizes
            scale.copy_(rows.abs().amax(1, keepdim=True).clamp_(min=1e-30) / 127)
            own.copy_(rows.div_(scale).round_())
        lengths = torch.cat([rows.float().norm(dim=1) for rows in table.split(_SAMPLE)])
        worst = (scales[:, 0] / lengths.clamp_(min=1e-30)).topk(1 + len(table) // 100)[1]
        errors = F.pad(table[worst] - whole[worst] * scales[worst] * sizes, (0, 0, 1, 0))
        places = worst.new_zeros(len(table)).index_put_((worst,), torch.arange(1, len(errors)))
        self._arrays = [each.numpy() for each in (whole, scales, sizes, errors, places)]

    def forward(self, ids: Tensor) -> Tensor:
        rows = ids.numpy()  # for a few tokens, NumPy takes a fraction of the time
        whole, scales, sizes, errors, places = self._arrays
        found = whole[rows].astype("float32")
        found *= scales[rows]
        found *= sizes
        mended = (place := places[rows]).nonzero()
        found[mended] += errors[place[mended]]
        return torch.from_numpy(found)
