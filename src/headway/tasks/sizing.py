"""Fitting a new model and its tokenizer to the data and the budget. See docs/training.md."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from headway.checkpoint.families.family import count_weights
from headway.config import STYLES, Config
from headway.data.corpus import Corpus
from headway.options import TrainOptions
from headway.runtime import check_memory, device_for
from headway.text.learn import frame_texts, learn_tokenizer
from headway.text.tokenizer import Tokenizer

# Layers and width. Each has about half as many weights again as the one before.
_SHAPES = [(2, 64), (2, 128), (3, 128), (4, 128), (3, 192), (4, 192), (4, 256), (6, 256), (6, 320)]
_GPU_SHAPES = [(6, 384), (8, 384), (8, 512), (12, 512), (12, 640), (12, 768)]
_TOKENS_A_WEIGHT = 4  # a larger model pays once the budget gives it this many
_WEIGHTS_A_TOKEN = 10  # of distinct text; more would only learn it by heart
_DEFAULT_OPERATIONS = 1e14  # without a budget: some minutes of a laptop
_DEFAULT_EPOCHS, MOST_EPOCHS = 10, 100
_BYTES_A_TOKEN = {"bpe": 3.5, "char": 1.0, "word": 4.5}  # rough, and only for planning

# ModernBERT's design, so that `transformers` can load the result.
_MODERN_ENCODER: dict[str, Any] = {
    "positions": "rotary",
    "norm_first": True,
    "skip_first_norm": True,
    "embedding_norm": True,
    "scale_embeddings": False,
    "activation": "gelu",
    "gated": True,
    "bias": ("labels",),
    "head_activation": "gelu",
    "head_norm": True,
    "drop_whole_tokens": True,
}


@dataclass(frozen=True)
class Reading:
    tokenizer: str
    vocab_size: int
    share: float  # of the text that the budget can use
    sample_share: float  # of the text that the tokenizer learns from


def operations(config: Config) -> float:
    """Of training on one token: six a weight, and attention, which runs at a lower rate."""
    head = config.vocab_size * config.d_model
    if config.is_encoder_decoder:  # about half the tokens go through each stack
        return (
            6 * _layer_weights(config) + 3 * head + 12 * config.decoder_layers * config.d_model**2
        )
    attention = 12 * config.decoder_layers * config.max_len * config.d_model
    return 6 * (_layer_weights(config) + head) + attention


def step_tokens(tokens: float, distinct: float) -> float:
    """Longer runs take larger steps, but an epoch keeps enough of them."""
    wanted = 2048 * max(1, round(math.log2(tokens / 1e6) / 2 + 1))
    return min(wanted, max(512, distinct / 32))


def plan_reading(
    options: TrainOptions, size: int, examples: int, operations_left: float
) -> Reading:
    """Choose the tokenizer for `size` bytes, and how much of them is worth tokenizing."""
    kind = options.tokenizer or "bpe"
    distinct = size / _BYTES_A_TOKEN[kind]
    _, tokens = fit(options, options.vocab_size or 2048, distinct, examples, operations_left)
    share = min(1.0, max(2 * tokens * _BYTES_A_TOKEN[kind], 2e6) / size)
    # Longer tokens cover text sooner, but each needs examples, and they are easier to memorise.
    fitting = 4 * min(math.sqrt(size) / (1 + tokens / distinct / 8), math.sqrt(tokens))
    fitting = 2 ** round(math.log2(np.clip(fitting, 512, 16384)))
    vocab_size = options.vocab_size or (fitting if kind == "bpe" else 32768)
    sample = min(share * size, max(500 * vocab_size, 2e6), 32e6)
    return Reading(kind, vocab_size, share, sample / size)


def plan_model(
    options: TrainOptions, vocab_size: int, train: Corpus, operations_left: float
) -> tuple[Config, float]:
    """The model, and the tokens that the budget will give it."""
    config, tokens = fit(options, vocab_size, train.targets, train.sequences, operations_left)
    if not options.context_length:  # no longer than the longest example, nor all of a tiny text
        lengths = np.diff(train.offsets[: 1 << 20]) - 1
        room = lengths.max() if len(lengths) > 1 else lengths[0] // 5
        config = replace(config, max_len=int(min(config.max_len, max(room, 16))))
    check_size(config)
    return config, tokens


def fit(
    options: TrainOptions,
    vocab_size: int,
    distinct: float,
    examples: int,
    operations_left: float,
    with_encoder: bool = False,
) -> tuple[Config, float]:
    """The largest model that the data and the budget can train, and the tokens that it gets."""

    def tokens_for(config: Config) -> float:
        return budget(options, config, distinct, examples, operations_left)

    def pays(config: Config) -> bool:
        tokens, weights = tokens_for(config), _layer_weights(config)
        floor = min(4e5, 4 * tokens)  # below this size, a smaller model is hardly quicker
        return weights <= max(floor, min(tokens / _TOKENS_A_WEIGHT, distinct * _WEIGHTS_A_TOKEN))

    shapes = _SHAPES + (_GPU_SHAPES if device_for(options).type != "cpu" else [])
    configs = [
        _config(options, vocab_size, layers, width)
        for layers, width in shapes
        if width <= max(options.width or width, 64)  # no deep stack of narrow layers
    ]
    configs = list(map(_with_encoder, configs)) if with_encoder else configs
    config = max(filter(pays, configs), key=_layer_weights, default=configs[0])
    return config, tokens_for(config)


def budget(
    options: TrainOptions, config: Config, distinct: float, examples: int, operations_left: float
) -> float:
    """The tokens that this model would be trained on."""
    limits = []
    if options.epochs:
        limits.append(options.epochs * distinct)
    if options.steps and options.batch_size:
        window = min(distinct / examples, config.max_len)
        limits.append(options.steps * options.batch_size * window)
    elif options.steps:
        limits.append(options.steps * step_tokens(options.steps * 4096, distinct))
    if options.minutes:
        limits += [operations_left / operations(config), MOST_EPOCHS * distinct]
    defaults = [_DEFAULT_EPOCHS * distinct, _DEFAULT_OPERATIONS / operations(config)]
    return max(1.0, min(limits or defaults))


def _config(options: TrainOptions, vocab_size: int, layers: int, width: int) -> Config:
    """A shape from the list, with whatever the user chose in place of ours."""
    # Only the smallest models, in the shortest runs, never learn to use a longer context.
    context = 128 if layers <= 2 else 256 if width < 512 else 512 if width < 768 else 1024
    context = options.context_length or context
    width, heads = width_and_heads(options, width)
    return Config(
        vocab_size=vocab_size,
        decoder_layers=options.layers or layers,
        d_model=width,
        num_heads=heads,
        d_ff=options.ffn or 4 * width,
        max_len=context,
        rotary_base=256.0 if context <= 128 else 10_000.0,
        **STYLES[options.style or "modern"],
    )


def _with_encoder(config: Config) -> Config:
    """Both languages share one table of tokens. The classic design is then Marian's."""
    config = replace(config, encoder_layers=config.decoder_layers, drop_whole_tokens=False)
    config = replace(config, share_embeddings=True, tie_embeddings=True)
    if config.norm_first:
        return config
    return replace(config, positions="sines_first", vocabulary_bias=True)


def new_encoder(
    texts: list[str], options: TrainOptions, operations_left: float, **head: Any
) -> tuple[Config, Tokenizer]:
    kind, size = options.tokenizer or "bpe", sum(map(len, texts))
    vocab_size = options.vocab_size or (8192 if kind == "bpe" else 32768)
    tokenizer = learn_tokenizer(kind, texts[:: 1 + size // 20_000_000], vocab_size, False)
    frame_texts(tokenizer)
    layers, width = (4, 256) if min(size, operations_left / 2e7) > 1e7 else (2, 128)
    width, heads = width_and_heads(options, width)
    config = Config(
        vocab_size=len(tokenizer),
        encoder_layers=options.layers or layers,
        d_model=width,
        num_heads=heads,
        d_ff=options.ffn or (4 if options.style == "classic" else 2) * width,
        max_len=options.context_length or 512,
        **head | ({} if options.style == "classic" else _MODERN_ENCODER),
    )
    check_size(config)
    return config, tokenizer


def width_and_heads(options: TrainOptions, width: int) -> tuple[int, int]:
    """The user's, or ones near `width` that go with what the user chose."""
    if options.width:
        width = options.width
    elif options.heads:
        width = max(1, round(width / options.heads / 32)) * 32 * options.heads
    heads = next((count for count in range(width // 64, 0, -1) if width % (2 * count) == 0), 1)
    return width, options.heads or heads


def check_size(config: Config) -> None:
    weights = count_weights(config)
    needed = 16 * weights  # in fp32: the weights, their gradients, momentum and the best so far
    check_memory(needed, f"Training {weights:,} weights", "Lower --width, --layers or --ffn")


def _layer_weights(config: Config) -> int:
    """That one token goes through."""
    return max(config.encoder_layers, config.decoder_layers) * config.layer_weights
