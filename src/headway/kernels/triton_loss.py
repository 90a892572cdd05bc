"""Cross-entropy in one GPU kernel, where plain PyTorch writes fp32 copies of the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 8192


@triton.jit
def _row_loss(  # type: ignore[no-untyped-def]
    logits, stride, size, targets, losses, smoothing, gradient: tl.constexpr, block: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    logits, target = logits + row * stride, tl.load(targets + row)
    peak, total = -3e38, 0.0  # the total is of exp(logit - peak)
    for first in range(0, size, block):
        places = first + tl.arange(0, block)
        x = tl.load(logits + places, places < size, -float("inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(x))
        peak, total = higher, total * tl.exp(peak - higher) + tl.sum(tl.exp(x - higher))
    chosen = tl.load(logits + tl.maximum(target, 0)).to(tl.float32)
    tl.store(losses + row, tl.where(target >= 0, peak - chosen + tl.log(total), 0.0))
    if gradient:
        tl.debug_barrier()  # every thread has read the target's logit
        for first in range(0, size, block):
            places = first + tl.arange(0, block)
            x = tl.load(logits + places, places < size).to(tl.float32)
            wanted = tl.where(places == target, 1 - smoothing, 0.0) + smoothing / size
            slope = tl.where(target >= 0, tl.exp(x - peak) / total - wanted, 0.0)
            tl.store(logits + places, slope, places < size)


def cross_entropy(logits: Tensor, targets: Tensor, gradient: bool, smoothing: float) -> Tensor:
    (rows, size), losses = logits.shape, logits.new_empty(len(logits), dtype=torch.float32)
    arguments = logits, logits.stride(0), size, targets.contiguous(), losses, float(smoothing)
    with torch.cuda.device(logits.device):
        _row_loss[(rows,)](*arguments, gradient, _BLOCK, num_warps=16, enable_fp_fusion=True)
    return losses
