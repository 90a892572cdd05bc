"""Embeddings and a stack of layers: the encoder, or the decoder. Sections 3.1 and 3.4."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from headway import kernels
from headway.config import Config
from headway.errors import OptionError
from headway.kernels.products import replayable
from headway.nn.cache import Cache
from headway.nn.layer import Layer
from headway.nn.norms import make_norm
from headway.nn.packed import Mask, Packed
from headway.nn.positions import (
    PositionalEncoding,
    RelativeBias,
    Rotation,
    positions_of,
    rotation_at,
)


class Stack(nn.Module):
    def __init__(self, config: Config, num_layers: int, cross_attention: bool = False) -> None:
        super().__init__()
        if num_layers < 0:
            raise OptionError(f"A stack cannot have {num_layers} layers.")
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, config.d_model)
        nn.init.normal_(self.embedding.weight, std=config.d_model**-0.5)  # size 1 once scaled
        if config.has_position_table:
            self.positions = PositionalEncoding(
                config.d_model,
                config.first_position + config.max_len,
                learned=config.positions == "learned",
                sines_first=config.positions == "sines_first",
            )
        if config.positions == "relative":
            self.relative_bias = RelativeBias(config)
        if config.segments:
            self.segment_embedding = nn.Embedding(config.segments, config.d_model)
        self.embedding_norm = make_norm(config) if config.embedding_norm else nn.Identity()
        self.layers = nn.ModuleList(Layer(config, cross_attention, i) for i in range(num_layers))
        self.final_norm = make_norm(config) if config.norm_first else nn.Identity()

    def forward(
        self,
        token_ids: Tensor | Packed,  # [batch, length]
        mask: Mask = None,
        causal: bool = False,
        *,
        memory: Tensor | None = None,
        memory_mask: Mask = None,
        cache: Cache | None = None,
        only: Tensor | None = None,  # of packed tokens, the one of each sequence that is wanted
    ) -> Tensor:
        """`[batch, length, d_model]`, or `[tokens, d_model]` for packed tokens."""
        if cache is not None and not (causal and isinstance(token_ids, Packed)):
            raise OptionError("A cache needs a decoder, and packed tokens: Packed.of(token_ids).")
        if cache is not None and memory is not None and not isinstance(memory_mask, Packed):
            raise OptionError("With a cache, the source must be packed too.")
        if isinstance(token_ids, Packed):
            source = memory_mask if isinstance(memory_mask, Packed) else None
            mask = token_ids if cache is None else cache.extend(token_ids, source)
            token_ids = token_ids.ids

        x = self.embedding(token_ids)
        if self.config.scale_embeddings:
            x = x * math.sqrt(self.config.d_model)
        if self.config.segments:
            segments = mask.segments if isinstance(mask, Packed) else None
            segments = segments if self.config.segments > 1 else None  # one serves both texts
            x = x + self.segment_embedding(token_ids.new_zeros(1) if segments is None else segments)
        positions, rotations, bias = positions_of(x, mask), {}, None
        longest = mask.layout.longest if isinstance(mask, Packed) else x.shape[-2]
        longest = longest if cache is None else cache.longest
        if self.config.positions == "rotary":
            kinds = {False, bool(self.config.local_layers)}
            rotations = {local: rotation_at(positions, self.config, local) for local in kinds}
        elif self.config.positions == "relative":
            bias = self.relative_bias(longest, causal)
        else:
            first = self.config.first_position
            x = self.positions(x, first + positions, bound=first + longest)
        return self._through_layers(
            x, mask, causal, memory, memory_mask, rotations, bias, cache, only
        )

    @replayable
    def _through_layers(
        self,
        x: Tensor,
        mask: Mask,
        causal: bool,
        memory: Tensor | None,
        memory_mask: Mask,
        rotations: dict[bool, Rotation],  # by whether the layer is local
        bias: Tensor | None,
        cache: Cache | None,
        only: Tensor | None,
    ) -> Tensor:
        x = self._dropout(self.embedding_norm(x))
        # No layer reads the last one's other tokens, so it need not compute them.
        last = len(self.layers) - 1
        shortcut = last not in self.config.local_layers and memory is None and bias is None
        shortcut &= cache is None
        for index, layer in enumerate(self.layers):
            own_cache, memory_cache = (None, None) if cache is None else cache.layer(index)
            x = layer(
                x,
                mask,
                causal,
                memory=memory,
                memory_mask=memory_mask,
                rotation=rotations.get(index in self.config.local_layers),
                bias=bias,
                cache=own_cache,
                memory_cache=memory_cache,
                only=only if shortcut and index == last else None,
            )
        return self.final_norm(x if only is None or shortcut else x[only])

    def _dropout(self, x: Tensor) -> Tensor:
        rate = self.config.dropout if self.training else 0.0
        if rate and self.config.drop_whole_tokens:  # a text with gaps is hard to learn by heart
            return x * (torch.rand_like(x[..., :1]) >= rate)
        return kernels.dropout(x, rate)


class _SizedStack(Stack):
    """A stack built from sizes. Further keywords are fields of `Config`."""

    cross_attention: bool

    def __init__(
        self,
        num_layers: int,
        d_model: int,
        num_heads: int,
        d_ff: int,
        vocab_size: int,
        max_len: int = 5000,
        dropout: float = 0.0,
        **settings: Any,
    ) -> None:
        settings |= {"vocab_size": vocab_size, "max_len": max_len, "dropout": dropout}
        config = Config(d_model=d_model, num_heads=num_heads, d_ff=d_ff, **settings)
        super().__init__(config, num_layers, self.cross_attention)


class TransformerEncoder(_SizedStack):
    """Every token sees every other."""

    cross_attention = False


class TransformerDecoder(_SizedStack):
    """Each token sees those before it, and all of the encoder's `memory` if that is given."""

    cross_attention = True

    def forward(  # type: ignore[override]
        self,
        token_ids: Tensor | Packed,
        memory: Tensor | None = None,
        mask: Mask = None,
        memory_mask: Mask = None,
        cache: Cache | None = None,
    ) -> Tensor:
        return super().forward(
            token_ids, mask, causal=True, memory=memory, memory_mask=memory_mask, cache=cache
        )
