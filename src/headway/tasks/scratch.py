"""Fitting a new model and its recipe to the data and the budget. docs/training.md has the rules."""

import math
import os
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from headway.config import STYLES, Config
from headway.data.batches import ScoringWindows, TrainingWindows
from headway.data.corpus import Corpus
from headway.errors import OptionError
from headway.nn import Transformer
from headway.options import TrainOptions
from headway.tasks.base import Recipe

# Layers and width. Each has about half as many weights again as the one before.
_SHAPES = [(2, 64), (2, 128), (3, 128), (4, 128), (3, 192), (4, 192), (4, 256), (6, 256), (6, 320)]
_SHAPES += [(6, 384), (8, 384), (8, 512), (12, 512), (12, 640), (12, 768)]
_TOKENS_A_WEIGHT = 4  # a larger model pays once the budget gives it this many
_WEIGHTS_A_TOKEN = 6  # of distinct text; more would only learn it by heart
_DEFAULT_OPERATIONS = 1e14  # without a budget: some minutes of a laptop
_DEFAULT_EPOCHS, _MOST_EPOCHS, _FEWEST_STEPS = 10, 100, 300
_BYTES_A_TOKEN = {"bpe": 3.5, "char": 1.0, "word": 4.5}  # rough, and only for planning


@dataclass(frozen=True)
class Reading:
    tokenizer: str
    vocab_size: int
    share: float  # of the text that the budget can use
    sample_share: float  # of the text that the tokenizer learns from


def operations(config: Config) -> float:
    """Of training on one token: six a weight, and attention, which runs at a lower rate."""
    head = config.vocab_size * config.d_model
    attention = 12 * config.decoder_layers * config.max_len * config.d_model
    return 6 * (_layer_weights(config) + head) + attention


def plan_reading(options: TrainOptions, size: int, operations_left: float) -> Reading:
    """Choose the tokenizer for `size` bytes, and how much of them is worth tokenizing."""
    kind = options.tokenizer or "bpe"
    distinct = size / _BYTES_A_TOKEN[kind]
    _, tokens = _fit(options, options.vocab_size or 2048, distinct, 128, operations_left)
    share = min(1.0, max(2 * tokens * _BYTES_A_TOKEN[kind], 2e6) / size)
    # Every token of the vocabulary needs examples, and costs time in every step.
    fitting = min(2 * math.sqrt(size), 6 * math.sqrt(tokens))
    vocab_size = int(np.clip(2 ** round(math.log2(fitting)), 512, 32768))
    if kind != "bpe":
        vocab_size = 32768
    vocab_size = options.vocab_size or vocab_size
    sample = min(share * size, max(500 * vocab_size, 2e6), 32e6)
    return Reading(kind, vocab_size, share, sample / size)


def plan_model(
    options: TrainOptions,
    vocab_size: int,
    train: Corpus,
    valid: Corpus | None,
    operations_left: float,
) -> tuple[Config, Recipe]:
    lengths = np.diff(train.offsets[: 1 << 20]) - 1
    config, tokens = _fit(options, vocab_size, train.targets, lengths.mean(), operations_left)
    if not options.context_length:  # no longer than the longest example, nor all of a tiny text
        room = lengths.max() if len(lengths) > 1 else lengths[0] // 5
        config = replace(config, max_len=int(min(config.max_len, max(room, 16))))
    _check_memory(config)
    windows = TrainingWindows(train, config.max_len)
    window = windows.tokens / len(windows)
    batch_size = options.batch_size or round(_step_tokens(tokens, train.targets) / window)
    batch_size = min(max(batch_size, 1), len(windows))

    steps_an_epoch = len(windows) / batch_size
    limits = [options.steps, options.epochs and math.ceil(options.epochs * steps_an_epoch)]
    affordable = max(1, round(tokens / (batch_size * window)))
    if not any(limits):
        most = math.ceil(_MOST_EPOCHS * steps_an_epoch) if options.minutes else affordable
        limits = [max(most, _FEWEST_STEPS)]
    steps = int(min(filter(None, limits)))
    expected = steps
    if options.minutes:
        expected = min(
            steps, math.ceil(operations_left / operations(config) / (batch_size * window))
        )
    expected = max(1, expected)
    epochs = expected / steps_an_epoch

    optimizer = "muon" if options.optimizer in (None, "auto") else options.optimizer
    lr = (0.01 if optimizer == "muon" else 0.004) * math.sqrt(128 / max(config.d_model, 32))
    if not config.norm_first:
        lr /= 2
    # Repeated data needs regularising, unless there is too little of it to do more than recite.
    repeats = max(0.0, epochs - 1) if train.targets > 2000 else 0.0
    dropout = round(min(0.25, 0.05 * math.log2(max(1, repeats / 3))), 2)
    # Weight decay is set by how many times over the run it forgets the weights.
    forgetting = min((2 + 0.5 * repeats) / expected, 0.02)
    weight_decay = 0.0 if optimizer == "adam" else forgetting / max(lr, options.lr or 0)

    scored = ScoringWindows(valid, config.max_len).tokens if valid else 1
    validations = np.clip(0.05 * expected * batch_size * window / scored, 1, 20)  # 2% of the time
    recipe = Recipe(
        batch_size=batch_size,
        steps=steps,
        expected_steps=expected,
        expected_operations=expected * batch_size * window * operations(config),
        optimizer=optimizer,
        lr=options.lr or round(lr, 5),
        warmup=_given(options.warmup, 0.02 if config.norm_first and optimizer == "muon" else 0.05),
        decay=0.6,
        weight_decay=_given(options.weight_decay, round(weight_decay, 3)),
        eval_every=options.eval_every or math.ceil(expected / validations),
        log_every=options.log_every or math.ceil(expected / 20),
        patience=options.patience
        or math.ceil(0.6 * expected / (options.eval_every or expected / 20)) + 2,
        best_by=options.best_by or "loss",
        seed=options.seed or 0,
    )
    return replace(config, dropout=_given(options.dropout, dropout)), recipe


def initial_network(config: Config) -> Transformer:
    network = Transformer(config)
    if config.norm_first:
        network.zero_outputs()
    if config.embedding_norm and network.decoder:  # small weights then learn fast, at no cost
        nn.init.normal_(network.decoder.embedding.weight, std=0.03)
    return network


def _fit(
    options: TrainOptions, vocab_size: int, distinct: float, example: float, operations_left: float
) -> tuple[Config, float]:
    """The largest model that the data and the budget can train, and the tokens that it gets."""
    chosen = None
    for layers, width in _SHAPES:
        config = _config(options, vocab_size, layers, width)
        limits = []
        if options.epochs:
            limits.append(options.epochs * distinct)
        if options.steps and options.batch_size:
            limits.append(options.steps * options.batch_size * min(example, config.max_len))
        elif options.steps:
            limits.append(options.steps * _step_tokens(options.steps * 2048, distinct))
        if options.minutes:
            limits += [operations_left / operations(config), _MOST_EPOCHS * distinct]
        defaults = [_DEFAULT_EPOCHS * distinct, _DEFAULT_OPERATIONS / operations(config)]
        tokens = max(1.0, min(limits or defaults))
        largest = min(tokens / _TOKENS_A_WEIGHT, distinct * _WEIGHTS_A_TOKEN)
        if chosen and _layer_weights(config) > max(largest, min(4e5, 4 * tokens)):
            break
        chosen = config, tokens
    assert chosen
    return chosen


def _config(options: TrainOptions, vocab_size: int, layers: int, width: int) -> Config:
    """A shape from the list, with whatever the user chose in place of ours."""
    style = STYLES[options.style or "modern"]
    if options.width:
        width = options.width
    elif options.heads:
        width = max(1, round(width / options.heads / 32)) * 32 * options.heads
    most = max(1, width // 64)
    heads = next((count for count in range(most, 0, -1) if width % (2 * count) == 0), 1)
    context = 128 if width < 256 else 256 if width < 512 else 512 if width < 768 else 1024
    return Config(
        vocab_size=vocab_size,
        decoder_layers=options.layers or layers,
        d_model=width,
        num_heads=options.heads or heads,
        d_ff=options.ffn or 4 * width,
        max_len=options.context_length or context,
        rotary_base=2.0 * (options.context_length or context),
        **style,
    )


def _check_memory(config: Config) -> None:
    weights = _layer_weights(config) + 2 * config.vocab_size * config.d_model
    needed = 16 * weights  # in fp32: the weights, their gradients, momentum and the best so far
    if hasattr(os, "sysconf") and needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise OptionError(
            f"Training {weights:,} weights needs over {needed / 1e9:,.0f} GB, which is more memory "
            "than this machine has. Lower --width, --layers or --ffn."
        )


def _step_tokens(tokens: float, distinct: float) -> float:
    """Longer runs take larger steps, but an epoch keeps enough of them."""
    wanted = 2048 * max(1, round(math.sqrt(tokens / 1.5e6)))
    return min(wanted, max(512, distinct / 32))


def _layer_weights(config: Config) -> int:
    return config.decoder_layers * config.d_model * (4 * config.d_model + 2 * config.d_ff)


def _given(value: float | None, default: float) -> float:
    return default if value is None else value
