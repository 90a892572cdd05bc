"""The settings that decide what a transformer computes."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, get_args, get_origin

from headway.errors import OptionError

Activation = Literal["relu", "relu2", "gelu", "gelu_tanh", "silu", "tanh"]
BiasPlace = Literal["qkv", "attention_output", "feed_forward", "norm", "head_dense", "labels"]
# What is scored: the next token, a sequence's labels, each token's labels, or a span's two ends.
Head = Literal["vocabulary", "labels", "tags", "span", "none"]
Pooling = Literal["first", "last", "mean"]


@dataclass(frozen=True, kw_only=True)
class Config:
    """Mechanisms, never families. The defaults are those of "Attention Is All You Need"."""

    d_model: int
    num_heads: int
    d_ff: int
    vocab_size: int = 1
    encoder_layers: int = 0
    decoder_layers: int = 0
    max_len: int = 5000

    kv_heads: int | None = None  # if fewer than num_heads, each serves a group of query heads
    d_head: int | None = None  # if not d_model / num_heads
    qk_norm: bool = False
    scale_attention: bool = True  # scores are divided by sqrt(d_k)
    local_layers: tuple[int, ...] = ()  # in these, attention sees only nearby tokens:
    local_reach: int = 64  # this many each way

    positions: Literal["sinusoidal", "sines_first", "learned", "rotary", "relative"] = "sinusoidal"
    first_position: int = 0  # rows of a learned table that come before the first token's
    rotary_base: float = 10_000.0
    local_rotary_base: float | None = None
    rotary_stretch: tuple[float, ...] = ()  # see nn.positions.stretched
    relative_buckets: int = 32  # of distances, each with a learned bias on attention scores
    relative_reach: int = 128  # all distances beyond this share the last bucket
    segments: int = 0  # embeddings that tell a pair's first text from its second
    scale_embeddings: bool = True  # by sqrt(d_model)
    embedding_norm: bool = False
    share_embeddings: bool = False  # between the encoder and the decoder

    norm: Literal["layer", "rms"] = "layer"
    norm_first: bool = False  # pre-norm, which also ends each stack with a norm
    skip_first_norm: bool = False  # the first attention takes the normed embeddings as they are
    norm_gain: bool = True
    norm_eps: float = 1e-5
    activation: Activation = "relu"
    gated: bool = False
    bias: bool | tuple[BiasPlace, ...] = True  # everywhere, nowhere, or in these places

    head: Head = "vocabulary"
    tie_embeddings: bool = False  # one matrix both embeds tokens and scores them
    vocabulary_bias: bool = False
    scale_outputs: bool = False  # by 1 / sqrt(d_model), before they are scored
    num_labels: int = 1
    label_kind: Literal["single", "multi", "number"] = "single"
    pooling: Pooling = "mean"  # which tokens stand for a sequence
    head_activation: Activation | None = None  # of a dense layer after pooling, if there is one
    head_norm: bool = False

    dropout: float = 0.0
    drop_whole_tokens: bool = False  # dropout blanks whole embeddings, not single values of them

    def __post_init__(self) -> None:
        for name, kind in Config.__annotations__.items():
            if isinstance(value := getattr(self, name), list):  # as JSON gives tuples back
                object.__setattr__(self, name, tuple(value))
            least = 0 if name.endswith(("_layers", "segments", "first_position")) else 1
            whole = kind is int or (kind == int | None and value is not None)
            if whole and (not isinstance(value, Integral) or int(value) < least):
                raise OptionError(f"{name} must be a whole number from {least}, not {value!r}.")
            if get_origin(kind) is Literal and value not in get_args(kind):
                raise OptionError(f"{name} must be one of {get_args(kind)}, not {value!r}.")
        if not 0 <= self.dropout < 1:
            raise OptionError(f"dropout must be at least 0 and below 1, not {self.dropout}.")
        if self.pooling == "first" and self.decoder_layers:
            raise OptionError("A decoder's first token sees no other, so it cannot be pooled.")
        if self.num_heads % (self.kv_heads or 1):
            raise OptionError(f"kv_heads must divide num_heads, and {self.kv_heads} does not.")
        head_width(
            self.d_head * self.num_heads if self.d_head else self.d_model,
            self.num_heads,
            rotary=self.positions == "rotary",
        )

    @property
    def d_k(self) -> int:
        return self.d_head or self.d_model // self.num_heads

    @property
    def layers(self) -> int:
        return self.encoder_layers + self.decoder_layers

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(self.encoder_layers and self.decoder_layers)

    @property
    def has_position_table(self) -> bool:
        return self.positions not in ("rotary", "relative")

    @property
    def layer_weights(self) -> int:
        """In the matrices of one layer without cross-attention."""
        attention = 2 * (self.num_heads + (self.kv_heads or self.num_heads)) * self.d_k
        return self.d_model * (attention + (3 if self.gated else 2) * self.d_ff)

    def has_bias(self, place: BiasPlace) -> bool:
        return place in self.bias if isinstance(self.bias, tuple) else self.bias


def head_width(d_model: int, num_heads: int, rotary: bool = False) -> int:
    """The paper's d_k."""
    step = num_heads * (2 if rotary else 1)
    if num_heads < 1 or d_model % num_heads:
        raise OptionError(
            f"A width of {d_model} cannot be divided among {num_heads} heads. "
            f"Choose a width that is a multiple of {step}, or another number of heads."
        )
    if d_model % step:
        raise OptionError(
            f"Rotary positions turn pairs of values, but a width of {d_model} gives each of "
            f"{num_heads} heads an odd number. Choose a width that is a multiple of {step}."
        )
    return d_model // num_heads


STYLES: dict[str, dict[str, Any]] = {
    "classic": {},
    "modern": {
        "positions": "rotary",
        "norm": "rms",
        "norm_first": True,
        "norm_gain": False,
        "norm_eps": 1e-6,
        "qk_norm": True,
        "activation": "relu2",
        "bias": False,
        "scale_embeddings": False,
        "embedding_norm": True,
        "drop_whole_tokens": True,
    },
}
