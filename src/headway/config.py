"""The settings that decide what a transformer computes."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, get_args, get_origin

from headway.errors import OptionError

Activation = Literal["relu", "relu2", "gelu"]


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

    positions: Literal["sinusoidal", "learned", "rotary"] = "sinusoidal"
    rotary_base: float = 10_000.0
    norm: Literal["layer", "rms"] = "layer"
    norm_first: bool = False  # pre-norm, which also ends each stack with a norm
    norm_gain: bool = True
    norm_eps: float = 1e-5
    qk_norm: bool = False
    activation: Activation = "relu"
    bias: bool = True
    scale_embeddings: bool = True  # by sqrt(d_model)
    embedding_norm: bool = False
    tie_embeddings: bool = False  # one matrix both embeds tokens and scores them
    dropout: float = 0.0
    drop_whole_tokens: bool = False  # dropout blanks whole embeddings, not single values of them

    def __post_init__(self) -> None:
        for name, kind in Config.__annotations__.items():
            value = getattr(self, name)
            least = 0 if name.endswith("_layers") else 1
            if kind is int and (not isinstance(value, Integral) or int(value) < least):
                raise OptionError(f"{name} must be a whole number from {least}, not {value!r}.")
            if get_origin(kind) is Literal and value not in get_args(kind):
                raise OptionError(f"{name} must be one of {get_args(kind)}, not {value!r}.")
        if not 0 <= self.dropout < 1:
            raise OptionError(f"dropout must be at least 0 and below 1, not {self.dropout}.")
        head_width(self.d_model, self.num_heads, rotary=self.positions == "rotary")

    @property
    def d_k(self) -> int:
        return self.d_model // self.num_heads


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
