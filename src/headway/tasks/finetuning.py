"""What the tasks share in starting from a pretrained model. See docs/fine-tuning.md."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from headway.checkpoint.stored import Stored
from headway.config import Config
from headway.data.batches import Sized
from headway.data.split import hold_out
from headway.errors import OptionError
from headway.options import ScratchOptions, TrainOptions, flag
from headway.runtime import Runtime, gain_of_width
from headway.tasks.base import Plan, Recipe
from headway.tasks.recipe import given, step_limit
from headway.text.tokenizer import Tokenizer

MOST_OPERATIONS = 1e15  # without a budget: about half an hour of a laptop
_REPEATING_OPERATIONS = 3.5e14  # past this, about ten minutes, a second epoch is not worth it
_STEP_TOKENS = 4096  # at most, unless that leaves under eight examples
_MARGIN = 4  # on the rows that a budget is expected to cover
_ALWAYS_READ = 20_000  # rows; so few take no time to tokenize


@dataclass(frozen=True)
class Start:
    """The model that a run begins with."""

    config: Config
    tokenizer: Tokenizer
    window: int
    stored: Stored | None = None
    info: dict[str, Any] = field(default_factory=dict)  # for headway.json
    generation: dict[str, Any] = field(default_factory=dict)

    def plan(self, recipe: Recipe, summary: dict[str, Any], rows: float) -> Plan:
        info = {"window": self.window} | self.info
        info |= {"base": self.stored.name} if self.stored else {}
        if self.stored and "presets" in self.stored.info:  # for a later run on another task
            info["presets"] = self.stored.info["presets"]
        location = self.stored.location if self.stored else None
        return Plan(
            self.config, self.tokenizer, recipe, summary, self.generation, location, info, rows
        )


def open_base(
    name: str,
    why: str,  # if it is a default
    head: Callable[[Stored], Config],
    longest: int,  # window, by default; its activations must all be in memory
    options: TrainOptions,
    runtime: Runtime,
) -> Start:
    for declared in fields(ScratchOptions):
        if declared.name != "context_length" and getattr(options, declared.name):
            raise OptionError(f"{flag(declared.name)} shapes a new model. Add --base scratch.")
    config = head(stored := Stored(name, quiet=runtime.quiet))
    if (options.context_length or 0) > config.max_len:
        raise OptionError(f"--context-length can be at most {config.max_len} for this base.")
    if (options.freeze or 0) > _depth(config) - bool(options.lora):
        left = ", and --lora needs one that is not frozen" * bool(options.lora)
        raise OptionError(f"--freeze is too high: this base has {_depth(config)} layers{left}.")
    megabytes = stored.download_bytes / 1e6
    download = f"about {megabytes:,.0f} MB" if megabytes else "nothing"
    runtime.note(f"Base: {stored.name}{why and ', ' + why}; {download} to download")
    return Start(
        config, stored.tokenizer, options.context_length or min(config.max_len, longest), stored
    )


def affordable_rows(options: TrainOptions, a_row: float, operations_left: float) -> float:
    """Roughly how many the budget can train on, at so many operations each."""
    limits = [operations_left / a_row]
    if options.steps:
        limits.append(options.steps * (options.batch_size or 32))
    elif not (options.epochs or options.minutes):
        limits.append(MOST_OPERATIONS / a_row)
    return min(limits)


def held_out(
    data: Any, rows: int, options: TrainOptions, affordable: float, wanted: int = 500
) -> np.ndarray:
    """The rows kept for validation: about `wanted`, unless the data or the budget is small."""
    fraction = 0.0 if options.valid is not None else options.valid_fraction
    if fraction is None:
        count = min(rows / 8, max(wanted, rows / 50), 10 * wanted, max(affordable / 10, 100))
        fraction = count / rows
    return hold_out(data, fraction, options.seed or 0) if fraction else np.zeros(rows, bool)


def note_splits(what: str, counts: dict[str, int], options: TrainOptions, runtime: Runtime) -> None:
    rows = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    runtime.note(f"Data: {what}; rows: {rows}")
    if "valid" not in counts:
        why = "as asked" if options.valid_fraction == 0 else "as the data is too small to split"
        runtime.note(
            f"Nothing was held out, {why}: no validation is scored, and nothing is calibrated."
        )


def note_overlap(sources: dict[str, Any], runtime: Runtime) -> None:
    known = set(sources["train"].text_keys()) if len(sources) > 1 else set()
    for name, each in sources.items():
        if name != "train" and (seen := sum(key in known for key in each.text_keys())):
            runtime.note(f"--{name}: Rows that are in the training data too: {seen:,}.")


def worth_reading(rows: int, options: TrainOptions, affordable: float) -> np.ndarray:
    """All the rows, or a random share if the budget could not come near the end of them."""
    count = max(_MARGIN * affordable, _ALWAYS_READ)
    if options.epochs or count >= rows:
        return np.arange(rows)
    return np.random.default_rng(options.seed or 0).choice(rows, int(count), replace=False)


def leaving_time(plan: Plan, train: Sized, closing_tokens: float, operations_left: float) -> Plan:
    """With only the steps that fit before the closing scores, whose cost depends on the plan."""
    recipe = plan.recipe
    a_step = recipe.expected_operations / recipe.expected_steps
    fitting = operations_left * gain_of_width(plan.config.d_model) / a_step
    fitting -= closing_tokens / (recipe.batch_size * train.tokens / len(train))
    steps = math.ceil(np.clip(fitting, 1, recipe.expected_steps))
    recipe = replace(recipe, expected_steps=steps, expected_operations=steps * a_step)
    return replace(plan, recipe=recipe)


def note_coverage(plan: Plan, options: TrainOptions, runtime: Runtime) -> None:
    seen = plan.recipe.expected_steps * plan.recipe.batch_size
    if seen < 0.9 * plan.rows and not (options.steps or options.epochs):
        runtime.note(
            f"The budget covers about {seen / plan.rows:.1%} of the rows. "
            "--epochs 1 trains on them all."
        )


def plan_recipe(
    options: TrainOptions,
    start: Start,
    train: Sized,
    valid: Sized | None,
    operations_left: float,
    best_by: str,
    target_share: float = 1.0,  # of the tokens, those that a model which writes must predict
) -> Recipe:
    config, pretrained = start.config, start.stored is not None
    example, writes = train.tokens / len(train), config.head == "vocabulary"
    usual = np.clip(min(_STEP_TOKENS / example, len(train) / 16), 8, 32)
    batch_size = min(options.batch_size or int(usual), len(train))
    optimizer = options.optimizer if options.optimizer not in (None, "auto") else None
    optimizer = optimizer or ("adamw" if pretrained else "muon")

    freeze, cost = _frozen_layers(options, start), operations(options, start, example, target_share)
    an_epoch = len(train) / batch_size
    # Less text needs more passes. A new network has more to learn, but is small.
    epochs = np.clip((2.5e6 / train.tokens) ** 0.4, 1, 30) * (1 if pretrained else 3)
    if writes:  # it would soon learn its examples by heart
        epochs = min(epochs, max(3, 100 / an_epoch))
    if options.minutes:
        epochs *= 2
    else:
        each = cost * train.tokens
        epochs = min(epochs, max(1, _REPEATING_OPERATIONS / each), MOST_OPERATIONS / each)
    steps = expected = step_limit(options, an_epoch) or math.ceil(epochs * an_epoch)
    if options.minutes:
        operations_left *= gain_of_width(config.d_model)
        expected = min(steps, math.ceil(operations_left / (cost * example * batch_size)))
    tokens = expected * batch_size * example

    # Validations take at most 5% of the time, and a small set would only pick a lucky step.
    steady = valid and (len(valid) >= 200 or (writes and valid.tokens > 2000))
    validations = np.clip(0.1 * tokens // valid.tokens, 1, 3) if valid and steady else 1
    eval_every = options.eval_every or math.ceil(steps / validations)
    lr = _rate(start, freeze, options.lora, batch_size, optimizer) if pretrained else 0.002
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
        dropout=given(
            options.dropout, min(config.dropout, 0.1) if writes else 0.1 if pretrained else 0.2
        ),
        averaging=0.0,
        eval_every=eval_every,
        log_every=options.log_every or math.ceil(expected / 10),
        patience=options.patience or math.ceil(steps / eval_every) + 1,  # the end gains the most
        best_by=options.best_by or best_by,
        seed=options.seed or 0,
        freeze=freeze,
        lora=options.lora or 0,
        head_rate=10.0 if pretrained and not options.lora else 1.0,
        new_tokens=bool(start.stored and len(start.tokenizer) > len(start.stored.tokenizer)),
    )


def _depth(config: Config) -> int:
    return max(config.encoder_layers, config.decoder_layers)


def _frozen_layers(options: TrainOptions, start: Start) -> int:
    freezes = start.stored and not options.lora and start.config.head != "vocabulary"
    layers = _depth(start.config) if freezes else 0
    return given(options.freeze, layers // 3 if layers <= 6 else layers // 2)


def _rate(start: Start, freeze: int, lora: int | None, batch_size: int, optimizer: str) -> float:
    config = start.config
    if config.head == "vocabulary" and start.stored:  # steps in proportion to the weights
        lr = 0.003 * start.stored.weight_size * (4 if lora else 1)
    else:  # lower where more layers move, or wider ones: their changes add up
        lr = 6e-4 / max(config.layers - freeze, 3) * 768 / config.d_model * (8 if lora else 1)
    return min(lr * math.sqrt(batch_size / 32) * (2 if optimizer == "muon" else 1), 2e-3)


def operations(
    options: TrainOptions, start: Start, length: float, target_share: float = 1
) -> float:
    """Of training on one token: two a weight going forward, and as many for each gradient."""
    config, length = start.config, min(length, start.window)
    layers = _depth(config) if config.head == "vocabulary" else config.layers
    trained = layers - (frozen := _frozen_layers(options, start))
    passes = layers + trained * (1 if options.lora else 2)
    head = (config.head == "vocabulary") * target_share * config.vocab_size * config.d_model
    body = passes * (2 * config.layer_weights + 12 * length * config.d_model)
    return body + head * (4 if frozen or options.lora else 6)
