"""Attention: sections 3.2.1 and 3.2.2 of the paper."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from headway import kernels
from headway.config import head_width
from headway.errors import OptionError
from headway.nn.cache import LayerCache
from headway.nn.packed import Mask, Packed
from headway.nn.positions import Rotation


class ScaledDotProductAttention(nn.Module):
    """Attention(Q, K, V) = softmax(Q Kᵀ / sqrt(d_k)) V"""

    def __init__(self, d_k: int) -> None:
        super().__init__()
        self.d_k = d_k

    def forward(
        self,
        query: Tensor,  # [batch, heads, queries, d_k]; the heads axis may be absent
        key: Tensor,  # [batch, heads, keys, d_k]
        value: Tensor,  # [batch, heads, keys, d_v]
        mask: Tensor | None = None,
        causal: bool = False,
    ) -> tuple[Tensor, Tensor]:
        scores = query @ key.mT / math.sqrt(self.d_k)  # [batch, heads, queries, keys]
        hidden = ~_visible(scores, mask, causal)
        weights = scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(dim=-1)
        weights = weights.masked_fill(hidden, 0)  # a query that may see nothing gets nothing
        return weights @ value, weights


def _visible(scores: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    """Which keys each query may see, in a shape that broadcasts against `scores`."""
    queries, keys = scores.shape[-2:]
    visible = torch.ones(queries, keys, dtype=torch.bool, device=scores.device)
    if causal:
        visible = visible.tril(keys - queries)
    if mask is None:
        return visible
    if mask.is_floating_point() and ((mask != 0) & (mask != 1)).any():
        raise OptionError("A mask holds 1 or True to attend and 0 or False to hide, not scores.")
    if mask.dim() == 2 and len(mask) not in (1, len(scores)):
        raise OptionError(
            "A 2-D mask marks padding, as [batch, key]. To hide the future, pass causal=True."
        )
    if mask.dim() == 2:  # padding: the same for every query
        mask = mask.unsqueeze(1)
    if mask.dim() < scores.dim():  # the same for every head
        mask = mask.unsqueeze(1)
    if mask.dim() > scores.dim():  # no heads
        mask = mask.squeeze(1)
    return visible & mask.bool()


class MultiHeadAttention(nn.Module):
    """MultiHead(Q, K, V) = Concat(head_1, ..., head_h) Wᴼ, head_i = Attention(Q Wᵢ, K Wᵢ, V Wᵢ)"""

    def __init__(
        self, d_model: int, num_heads: int, *, bias: bool = True, qk_norm: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.d_k = head_width(d_model, num_heads)
        self.qkv = nn.Linear(d_model, 3 * d_model, bias=bias)  # every head's three projections
        self.qk_norm = qk_norm
        self.attention = ScaledDotProductAttention(self.d_k)
        self.output = nn.Linear(d_model, d_model, bias=bias)

    def forward(
        self,
        query: Tensor,  # [batch, queries, d_model], or packed: [tokens, d_model]
        key: Tensor | None = None,  # by default the query: self-attention
        value: Tensor | None = None,  # by default the key
        mask: Mask = None,  # of the keys
        causal: bool = False,
        *,
        query_mask: Mask = None,  # how the queries are packed, in cross-attention
        rotation: Rotation | None = None,
        cache: LayerCache | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and the weights `[batch, heads, queries, keys]` unless input is packed."""
        q, k, v = (x.unflatten(-1, (-1, self.d_k)) for x in self._project(query, key, value))
        if self.qk_norm is not None:  # bounds the scores, so that training can take large steps
            q, k = self.qk_norm(q), self.qk_norm(k)
        if rotation is not None:
            q, k = kernels.rotate(q, *rotation), kernels.rotate(k, *rotation)

        weights = None
        if not isinstance(mask, Packed):
            q, k, v = (x.transpose(-3, -2) for x in (q, k, v))  # [batch, heads, length, d_k]
            heads, weights = self.attention(q, k, v, mask, causal)
            heads = heads.transpose(-3, -2)  # [batch, queries, heads, d_k]
        elif cache is not None:
            heads = cache(q, k, v, mask)
        else:
            queries = query_mask if isinstance(query_mask, Packed) else mask
            heads = kernels.packed_attention(q, k, v, queries.layout, mask.layout, causal)
        return self.output(heads.flatten(-2)), weights

    def _project(self, query: Tensor, key: Tensor | None, value: Tensor | None) -> list[Tensor]:
        if key is None and value is None:  # one large product is quicker than three
            return list(self.qkv(query).chunk(3, dim=-1))
        key = query if key is None else key
        inputs = query, key, key if value is None else value
        biases = [None] * 3 if self.qkv.bias is None else self.qkv.bias.chunk(3)
        return list(map(F.linear, inputs, self.qkv.weight.chunk(3), biases))
