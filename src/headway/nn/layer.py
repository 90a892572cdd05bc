"""One layer of the encoder or the decoder: section 3.1 of the paper."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from headway import kernels
from headway.config import Config
from headway.nn.attention import MultiHeadAttention
from headway.nn.cache import LayerCache
from headway.nn.feed_forward import PositionwiseFeedForward
from headway.nn.norms import make_norm
from headway.nn.packed import Mask
from headway.nn.positions import Rotation, positions_of, rotation_at


class Layer(nn.Module):
    """Self-attention, attention to the encoder's `memory` if there is one, then feed-forward."""

    def __init__(self, config: Config, cross_attention: bool = False, index: int = 0) -> None:
        super().__init__()
        self.config, self.is_local = config, index in config.local_layers
        self.self_attention = _attention(config, config.local_reach if self.is_local else None)
        already_normed = index == 0 and config.skip_first_norm
        self.self_attention_norm = nn.Identity() if already_normed else make_norm(config)
        if cross_attention:
            self.cross_attention, self.cross_attention_norm = _attention(config), make_norm(config)
        self.feed_forward = PositionwiseFeedForward(
            config.d_model,
            config.d_ff,
            activation=config.activation,
            bias=config.has_bias("feed_forward"),
            gated=config.gated,
        )
        self.feed_forward_norm = make_norm(config)

    def forward(
        self,
        x: Tensor,  # [batch, length, d_model], or packed: [tokens, d_model]
        mask: Mask = None,
        causal: bool = False,
        *,
        memory: Tensor | None = None,
        memory_mask: Mask = None,
        rotation: Rotation | None = None,  # a stack works it out once for all its layers
        bias: Tensor | None = None,  # the same, with relative positions
        cache: LayerCache | None = None,
        memory_cache: LayerCache | None = None,  # once filled, it takes the place of `memory`
        only: Tensor | None = None,  # compute just these packed tokens, one for each sequence
    ) -> Tensor:
        if rotation is None and self.config.positions == "rotary":
            rotation = rotation_at(positions_of(x, mask), self.config, self.is_local)

        def attend_to_self(x: Tensor) -> Tensor:
            return self.self_attention(
                x, mask=mask, causal=causal, rotation=rotation, bias=bias, cache=cache, only=only
            )[0]

        def attend_to_memory(x: Tensor) -> Tensor:
            attend = self.cross_attention
            if memory is None and memory_cache is not None:
                return attend.recall(x, memory_cache)
            return attend(x, memory, mask=memory_mask, query_mask=mask, cache=memory_cache)[0]

        x = self._add_and_norm(x, attend_to_self, self.self_attention_norm, only)
        if memory is not None or memory_cache is not None:
            x = self._add_and_norm(x, attend_to_memory, self.cross_attention_norm)
        return self._add_and_norm(x, self.feed_forward, self.feed_forward_norm)

    def _add_and_norm(
        self,
        x: Tensor,
        sublayer: Callable[[Tensor], Tensor],
        norm: nn.Module,
        only: Tensor | None = None,
    ) -> Tensor:
        rate = self.config.dropout if self.training else 0.0
        residual = x if only is None else x[only]
        if self.config.norm_first:  # x + Sublayer(Norm(x)): gradients have a clear path down
            return kernels.dropout(sublayer(norm(x)), rate, residual)
        return norm(kernels.dropout(sublayer(x), rate, residual))  # Norm(x + Sublayer(x))


def _attention(config: Config, reach: int | None = None) -> MultiHeadAttention:
    return MultiHeadAttention(
        config.d_model,
        config.num_heads,
        bias=config.has_bias("qkv"),
        output_bias=config.has_bias("attention_output"),
        qk_norm=make_norm(config, config.d_k) if config.qk_norm else None,
        kv_heads=config.kv_heads,
        d_k=config.d_k,
        reach=reach,
        scaled=config.scale_attention,
    )


class TransformerEncoderLayer(Layer):
    """Further keywords are fields of `Config`, such as `norm_first=True` or `dropout=0.1`."""

    def __init__(
        self, d_model: int, num_heads: int, d_ff: int, dropout: float = 0.0, **settings: Any
    ) -> None:
        super().__init__(
            Config(d_model=d_model, num_heads=num_heads, d_ff=d_ff, dropout=dropout, **settings)
        )


class TransformerDecoderLayer(Layer):
    """A causal layer with cross-attention, which is skipped when no `memory` is given."""

    def __init__(
        self, d_model: int, num_heads: int, d_ff: int, dropout: float = 0.0, **settings: Any
    ) -> None:
        config = Config(
            d_model=d_model, num_heads=num_heads, d_ff=d_ff, dropout=dropout, **settings
        )
        super().__init__(config, cross_attention=True)

    def forward(  # type: ignore[override]
        self, x: Tensor, memory: Tensor | None = None, mask: Mask = None, memory_mask: Mask = None
    ) -> Tensor:
        return super().forward(x, mask, causal=True, memory=memory, memory_mask=memory_mask)
