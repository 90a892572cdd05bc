"""The recipe for training a language model from scratch. See docs/training.md."""

import math

from headway.config import Config
from headway.data.batches import Sized
from headway.options import TrainOptions
from headway.tasks import sizing
from headway.tasks.base import Recipe

_FEWEST_STEPS = 300  # unless the user sets a budget
_DECAY = 0.6


def plan_recipe(
    options: TrainOptions, config: Config, tokens: float, train: Sized, valid: Sized | None
) -> Recipe:
    """For a budget that is expected to cover `tokens`."""
    example = train.tokens / len(train)
    batch_size = options.batch_size or round(sizing.step_tokens(tokens, train.tokens) / example)
    batch_size = min(max(batch_size, 1), len(train))
    steps, expected = _steps(options, len(train) / batch_size, tokens / (batch_size * example))
    tokens, epochs = expected * batch_size * example, expected * batch_size / len(train)

    optimizer = "muon" if options.optimizer in (None, "auto") else options.optimizer
    lr = (0.01 if optimizer == "muon" else 0.004) * math.sqrt(128 / max(config.d_model, 32))
    lr = round(lr if config.norm_first else lr / 2, 5)

    # Repeated data needs regularising, unless there is too little of it to do more than recite.
    repeats = epochs if train.tokens > 2000 else 1
    dropout = round(min(0.2, 0.035 * math.log2(max(1, repeats / 3))), 2)
    forgettings = max(1, 0.6 * repeats)  # how often weight decay alone would shrink a weight by e
    shrink = 0.0 if optimizer == "adam" else min(forgettings / expected, 0.02)

    # Validation takes about 3% of the time.
    validations = min(20, max(1, 0.05 * tokens / valid.tokens)) if valid else 1
    eval_every = options.eval_every or math.ceil(expected / validations)
    return Recipe(
        batch_size=batch_size,
        steps=steps,
        expected_steps=expected,
        expected_operations=tokens * sizing.operations(config),
        optimizer=optimizer,
        lr=options.lr or lr,
        warmup=given(options.warmup, 0.02 if config.norm_first and optimizer == "muon" else 0.05),
        decay=_DECAY,
        weight_decay=given(options.weight_decay, round(shrink / max(lr, options.lr or 0), 3)),
        dropout=given(options.dropout, dropout),
        averaging=0.15 if repeats > 4 else 0.0,
        eval_every=eval_every,
        log_every=options.log_every or math.ceil(expected / 20),
        # Scores stall while the rate is flat and gain as it falls, so wait for that.
        patience=options.patience or math.ceil(_DECAY * expected / eval_every) + 1,
        best_by=options.best_by or "loss",
        seed=options.seed or 0,
    )


def step_limit(options: TrainOptions, an_epoch: float) -> int | None:
    """The budget that the user set in steps or epochs."""
    limits = [options.steps, options.epochs and math.ceil(options.epochs * an_epoch)]
    return min((int(limit) for limit in limits if limit), default=None)


def _steps(options: TrainOptions, an_epoch: float, affordable: float) -> tuple[int, int]:
    """The most steps that the run may take, and how many it is expected to."""
    usual = sizing.MOST_EPOCHS * an_epoch if options.minutes else affordable
    steps = step_limit(options, an_epoch) or max(round(usual), _FEWEST_STEPS)
    if options.minutes and affordable < 0.99 * sizing.MOST_EPOCHS * an_epoch:
        return steps, min(steps, math.ceil(affordable))
    return steps, steps


def given[Number: (int, float)](value: Number | None, default: Number) -> Number:
    return default if value is None else value
