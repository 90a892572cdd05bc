"""The recipe for classifiers. See docs/classifying.md."""

import math

import numpy as np

from headway.config import Config
from headway.data.batches import Examples
from headway.data.labelled import Labelled
from headway.options import TrainOptions
from headway.tasks.base import Recipe
from headway.tasks.classify.bases import MOST_OPERATIONS, Start
from headway.tasks.classify.metrics import METRICS
from headway.tasks.recipe import given, step_limit

_REPEATING_OPERATIONS = 3.5e14  # past this, about ten minutes, a second epoch is not worth it
_STEP_TOKENS = 4096  # at most, unless that leaves under eight examples


def affordable_rows(
    options: TrainOptions, start: Start, data: Labelled, operations_left: float
) -> float:
    """Roughly how many the budget can train on, before any is tokenized."""
    tokens = data.characters / len(data.texts) / 4 + 2
    limits = [operations_left / (tokens * _operations(options, start, tokens))]
    if options.steps:
        limits.append(options.steps * (options.batch_size or 32))
    elif not (options.epochs or options.minutes):
        limits.append(MOST_OPERATIONS / (tokens * _operations(options, start, tokens)))
    return min(limits)


def plan_recipe(
    options: TrainOptions,
    start: Start,
    train: Examples,
    valid: Examples | None,
    operations_left: float,
) -> Recipe:
    config, pretrained = start.config, start.stored is not None
    example = train.tokens / len(train)
    usual = np.clip(min(_STEP_TOKENS / example, len(train) / 16), 8, 32)
    batch_size = min(options.batch_size or int(usual), len(train))
    optimizer = options.optimizer if options.optimizer not in (None, "auto") else None
    optimizer = optimizer or ("adamw" if pretrained else "muon")

    freeze, cost = _frozen_layers(options, start), _operations(options, start, example)
    an_epoch = len(train) / batch_size
    # Less text needs more passes. A new network has more to learn, but is small.
    epochs = np.clip((2.5e6 / train.tokens) ** 0.4, 1, 30) * (1 if pretrained else 3)
    if options.minutes:
        epochs *= 2
    else:
        each = cost * train.tokens
        epochs = min(epochs, max(1, _REPEATING_OPERATIONS / each), MOST_OPERATIONS / each)
    steps = expected = step_limit(options, an_epoch) or math.ceil(epochs * an_epoch)
    if options.minutes:
        expected = min(steps, math.ceil(operations_left / (cost * example * batch_size)))
    tokens = expected * batch_size * example

    # Validations take at most 5% of the time, and a small set would only pick a lucky step.
    validations = np.clip(0.1 * tokens // valid.tokens, 1, 3) if valid and len(valid) >= 200 else 1
    eval_every = options.eval_every or math.ceil(steps / validations)
    lr = _rate(config, freeze, options.lora, batch_size, optimizer) if pretrained else 0.002
    return Recipe(
        batch_size=batch_size,
        steps=steps,
        expected_steps=expected,
        expected_operations=tokens * cost,
        optimizer=optimizer,
        lr=options.lr or float(f"{lr:.2g}"),
        warmup=given(options.warmup, 0.1),
        decay=0.9,
        weight_decay=given(options.weight_decay, 0.01 if pretrained else 0.1),
        dropout=given(options.dropout, 0.1 if pretrained else 0.2),
        averaging=0.0,
        eval_every=eval_every,
        log_every=options.log_every or math.ceil(expected / 10),
        patience=options.patience or math.ceil(steps / eval_every) + 1,  # the end gains the most
        best_by=options.best_by or METRICS[config.label_kind][0],
        seed=options.seed or 0,
        freeze=freeze,
        lora=options.lora or 0,
        head_rate=10.0 if pretrained and not options.lora else 1.0,
    )


def _frozen_layers(options: TrainOptions, start: Start) -> int:
    layers = start.config.layers if start.stored and not options.lora else 0
    return given(options.freeze, layers // 3 if layers <= 6 else layers // 2)


def _rate(config: Config, freeze: int, lora: int | None, batch_size: int, optimizer: str) -> float:
    """Lower where more layers move, or wider ones: their changes add up."""
    lr = 6e-4 / max(config.layers - freeze, 3) * 768 / config.d_model * math.sqrt(batch_size / 32)
    return min(lr * (8 if lora else 1) * (2 if optimizer == "muon" else 1), 2e-3)


def _operations(options: TrainOptions, start: Start, length: float) -> float:
    """Of training on one token: two a weight going forward, and as many for each gradient."""
    config, length = start.config, min(length, start.window)
    trained = config.layers - _frozen_layers(options, start)
    passes = config.layers + trained * (1 if options.lora else 2)
    return passes * (2 * config.layer_weights + 12 * length * config.d_model)
