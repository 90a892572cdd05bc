"""Attention: sections 3.2.1 and 3.2.2 of the paper."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from headway import kernels
from headway.config import head_width
from headway.errors import OptionError
from headway.kernels import Layout
from headway.kernels.plain import by_distance, for_each_head
from headway.nn.cache import LayerCache
from headway.nn.linear import Linear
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
        reach: int | None = None,  # see only the keys this near
        bias: Tensor | None = None,  # added to the scores
    ) -> tuple[Tensor, Tensor]:
        scores = query @ key.mT / math.sqrt(self.d_k)  # [batch, heads, queries, keys]
        scores = scores if bias is None else scores + bias
        hidden = ~_visible(scores, mask, causal, reach)
        weights = scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(dim=-1)
        weights = weights.masked_fill(hidden, 0)  # a query that may see nothing gets nothing
        return weights @ value, weights


def _visible(scores: Tensor, mask: Tensor | None, causal: bool, reach: int | None) -> Tensor:
    """Which keys each query may see, in a shape that broadcasts against `scores`."""
    queries, keys = scores.shape[-2:]
    visible = torch.ones(queries, keys, dtype=torch.bool, device=scores.device)
    if causal:
        visible = visible.tril(keys - queries)
    if reach is not None:
        visible = visible.tril(reach).triu(-reach)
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
        self,
        d_model: int,
        num_heads: int,
        *,
        bias: bool = True,
        output_bias: bool | None = None,  # by default, as `bias`
        qk_norm: nn.Module | None = None,
        kv_heads: int | None = None,  # fewer, so that groups of query heads share keys and values
        d_k: int | None = None,
        reach: int | None = None,
        scaled: bool = True,
    ) -> None:
        super().__init__()
        self.d_k, self.reach = d_k or head_width(d_model, num_heads), reach
        self.widths = [num_heads * self.d_k, *[(kv_heads or num_heads) * self.d_k] * 2]
        self.qkv = Linear(d_model, sum(self.widths), bias)  # every head's three projections
        self.query_norm, self.key_norm = qk_norm, copy.deepcopy(qk_norm)
        self.attention = ScaledDotProductAttention(self.d_k if scaled else 1)
        self.output = Linear(self.widths[0], d_model, bias if output_bias is None else output_bias)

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
        bias: Tensor | None = None,  # on the scores, by distance: see RelativeBias
        cache: LayerCache | None = None,
        only: Tensor | None = None,  # the one packed query of each sequence that is wanted
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and the weights `[batch, heads, queries, keys]` unless input is packed."""
        q, k, v = map(self._heads, self._project(query, key, value))
        if self.query_norm and self.key_norm:  # bounds the scores, so training can take large steps
            q, k = self.query_norm(q), self.key_norm(k)
        if rotation is not None:
            q, k = kernels.rotate(q, *rotation), kernels.rotate(k, *rotation)

        weights, scale = None, self.attention.d_k**-0.5
        if not isinstance(mask, Packed):
            k, v = for_each_head(q, k), for_each_head(q, v)
            q, k, v = (x.transpose(-3, -2) for x in (q, k, v))  # [batch, heads, length, d_k]
            if bias is not None:
                bias = by_distance(bias, torch.arange(n := k.shape[-2], device=k.device), n)
            heads, weights = self.attention(q, k, v, mask, causal, self.reach, bias)
            heads = heads.transpose(-3, -2)  # [batch, queries, heads, d_k]
        elif cache is not None:
            cache.store(k, v, mask)
            heads = cache.attend(q, scale, bias)
        elif only is not None:  # it sees its whole sequence; in a decoder it is the last token
            alone = Layout([1] * len(only))
            heads = kernels.packed_attention(q[only], k, v, alone, mask.layout, scale=scale)
        else:
            layouts = (query_mask if isinstance(query_mask, Packed) else mask).layout, mask.layout
            heads = kernels.packed_attention(q, k, v, *layouts, causal, self.reach, scale, bias)
        return self.output(heads.flatten(-2)), weights

    def recall(self, query: Tensor, cache: LayerCache) -> Tensor:
        """Cross-attention to a source whose keys and values are already in the cache."""
        q = self._heads(self.qkv(query, slice(self.widths[0])))
        q = self.query_norm(q) if self.query_norm else q
        return self.output(cache.attend(q, self.attention.d_k**-0.5).flatten(-2))

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.d_k))

    def _project(self, query: Tensor, key: Tensor | None, value: Tensor | None) -> Sequence[Tensor]:
        if key is None and value is None:  # one large product is quicker than three
            return self.qkv(query).split(self.widths, dim=-1)
        keys, values = self.widths[0], sum(self.widths[:2])  # where their outputs begin
        q, key = self.qkv(query, slice(keys)), query if key is None else key
        if value is None:
            return q, *self.qkv(key, slice(keys, None)).chunk(2, dim=-1)
        return q, self.qkv(key, slice(keys, values)), self.qkv(value, slice(values, None))
