"""What every task does, and what the trainer needs of one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from headway.checkpoint.folder import Bundle
from headway.checkpoint.stored import Stored
from headway.config import Config
from headway.data.inputs import Inputs, read_inputs, single
from headway.data.text import checked_texts
from headway.engine import Inference
from headway.nn import Transformer
from headway.options import (
    Data,
    DataOptions,
    EvalOptions,
    LabelOptions,
    TrainOptions,
    refuse_unused,
)
from headway.runtime import Runtime
from headway.tasks.findings import Findings, Scored
from headway.tasks.networks import add_tokens, initial_network
from headway.text.tokenizer import Tokenizer

type Scores = dict[str, float]
_FOR_SOME_TASKS = {
    *("pair", "kind", "label_separator", "context_column", "source_lang", "target_lang", "prefix")
}


@dataclass(frozen=True)
class Recipe:
    """How to train, with nothing left open."""

    batch_size: int
    steps: int  # unless --minutes ends the run sooner
    expected_steps: int
    expected_operations: float
    optimizer: str
    lr: float
    warmup: float  # steps or, below 1, a share of the run
    decay: float  # the share of the run over which the rate falls to zero
    weight_decay: float
    dropout: float
    averaging: float  # the model is a running mean over about this share of the latest steps
    eval_every: int
    log_every: int
    patience: int
    best_by: str
    seed: int
    tuned_kernels: bool = False
    freeze: int = 0
    lora: int = 0
    head_rate: float = 1.0  # times the rate of the rest
    new_tokens: bool = False  # the vocabulary has grown, so its matrices must not be frozen


@dataclass(frozen=True)
class Plan:
    config: Config
    tokenizer: Tokenizer
    recipe: Recipe
    data: dict[str, Any]  # a summary without any of the text, for headway.json
    generation: dict[str, Any]  # default decoding settings
    base: str | None = None  # where the pretrained model is; this may be a private path
    info: dict[str, Any] = field(default_factory=dict)  # further entries of headway.json
    rows: float = 0  # to train on, with any that were not loaded; 0 if the run need not say


class Source(Protocol):
    """Data that has been read through and found usable."""

    digest: str
    summary: dict[str, Any]  # without any of the text
    notes: list[str]  # what the user should know of how it was read

    def report(self) -> dict[str, Any]:
        """What `headway check --json` prints."""


class Task(ABC):
    """Using and scoring a model."""

    name: str
    result: Callable[..., Any]  # the class of its results, which takes `error`
    reads: frozenset[str] = frozenset()  # of the options for data that only some tasks have

    @abstractmethod
    def read(self, data: Data, options: LabelOptions, like: dict[str, Any] | None = None) -> Any:
        """A `Source`. Options that were left out follow `like`, the summary of training data."""

    def check_data(self, source: Any) -> None:  # noqa: B027
        """Refuse data that was read well and cannot be learned from."""

    @abstractmethod
    def check_model(self, config: Config) -> None:
        """Refuse a model that cannot do this task."""

    def suits(self, bundle: Bundle) -> bool:
        """Whether a model that `check_model` accepts can do this task with no special prompt."""
        return True

    def with_files_read(self, usage: Any, options: DataOptions) -> Any:
        """The task's own options, with no file left to read: a pipe would serve only one part."""
        return usage

    def inputs(self, data: Data, options: DataOptions, usage: Any, like: dict[str, Any]) -> Inputs:
        """What `predict` takes. `usage` is the task's own options."""
        return read_inputs(data, options, single(like))

    def listed(self, items: Any, usage: Any, like: dict[str, Any]) -> Inputs:
        """The same, from the list or frame of a Python call."""
        if isinstance(items, list | tuple):
            if not any(isinstance(item, Mapping) for item in items):
                return Inputs.of(checked_texts(items))
            items = [{"text": item} if isinstance(item, str) else item for item in items]
        return self.inputs(items, DataOptions(), usage, like)

    @abstractmethod
    def predict(
        self, bundle: Bundle, inputs: Inputs, usage: Any, runtime: Runtime
    ) -> Iterator[Any]:
        """A result for each row, or `Unusable`."""

    @abstractmethod
    def evaluate(
        self,
        bundle: Bundle,
        data: Data,
        options: LabelOptions,
        usage: Any,
        output: EvalOptions,
        runtime: Runtime,
    ) -> Scored:
        """Read, encode and score."""

    def check_reading(self, options: DataOptions) -> None:
        refuse_unused(options, _FOR_SOME_TASKS - self.reads, self.name)


class Trainable(Task):
    """The contract between a task and the trainer."""

    higher_is_better: dict[str, bool]  # by metric

    def suited_to(self, source: Any) -> Trainable:
        """What trains on this data, where that depends on its shape."""
        return self

    @abstractmethod
    def prepare(
        self,
        sources: dict[str, Any],  # train, and any valid and test
        options: TrainOptions,
        folder: Path,
        operations_left: Callable[[], float],
        runtime: Runtime,
    ) -> Plan:
        """Encode the data into `folder`, and choose a model and recipe."""

    @abstractmethod
    def examples(self, folder: Path, split: str, plan: Plan) -> Any:
        """A split that `prepare` encoded, if there is one. For training, it is `Examples`."""

    def splits(self, folder: Path, plan: Plan) -> dict[str, Any]:
        found = {name: self.examples(folder, name, plan) for name in ("train", "valid", "test")}
        if not found["train"]:
            raise FileNotFoundError("its training data is missing")
        return {name: examples for name, examples in found.items() if examples}

    def start(self, plan: Plan, train: Any, runtime: Runtime, resuming: bool) -> Bundle:
        """The model that training starts from."""
        return starting_bundle(plan, runtime)[0]

    @abstractmethod
    def loss(self, network: Transformer, batch: Any, examples: Any) -> Tensor:
        """The sum over the batch's targets, of which there are `batch.count`."""

    def total_loss(self, network: Transformer, examples: Any, runtime: Runtime) -> float:
        """Over all the examples, without gradients."""
        team, total, step = runtime.team, 0.0, 1 << 14
        with Inference(network, runtime, examples.tokens / team.size).active():
            for first in range(team.rank, len(examples), step * team.size):
                chosen = np.arange(first, min(first + step * team.size, len(examples)), team.size)
                for batch in examples.batches(chosen, runtime.tokens_at_once):
                    total += self.loss(network, batch.to(runtime.device), examples).item()
        return float(team.numbers(total).sum())

    @abstractmethod
    def score(self, network: Transformer, examples: Any, runtime: Runtime) -> Scores:
        """Of the validation data, during training."""

    def closing_work(self, split: str, examples: Any) -> float:
        """After the last step, as a number of tokens to score."""
        return examples.tokens

    def closing_tokens(self, splits: dict[str, Any]) -> float:
        """So many could be trained on meanwhile, as scoring one is about half the work."""
        return 0.6 * sum(self.closing_work(*each) for each in splits.items() if each[0] != "train")

    @abstractmethod
    def conclude(self, bundle: Bundle, splits: dict[str, Any], runtime: Runtime) -> Findings:
        """Make the trained model ready for use, and enter its final scores in its `info`.

        The findings are of the validation data if there is any, else of any test data.
        """


def starting_bundle(
    plan: Plan, runtime: Runtime, new_head: bool = False
) -> tuple[Bundle, Stored | None]:
    """A new network, or the base under the plan's head, with a row for any token that was added."""
    if plan.base is None:
        network = initial_network(plan.config).to(runtime.device)
        return Bundle(network, plan.tokenizer, {}, plan.generation), None
    stored = Stored(plan.base, quiet=runtime.quiet)
    network = stored.network(replace(plan.config, vocab_size=stored.config.vocab_size), new_head)
    if plan.recipe.new_tokens:
        add_tokens(network, len(stored.tokenizer), plan.config.vocab_size)
    for stack in network.stacks:  # a step meets few of a vocabulary's tokens
        stack.embedding.sparse = runtime.device.type == "cpu"
    bundle = Bundle(network.to(runtime.device), plan.tokenizer, {}, plan.generation)
    return replace(bundle, settings=stored.settings), stored
