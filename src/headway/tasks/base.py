"""The contract between a task and the trainer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from headway.checkpoint.folder import Bundle
from headway.config import Config
from headway.data.batches import Examples
from headway.data.inputs import Inputs
from headway.nn import Transformer
from headway.options import Data, DecodingOptions, LabelOptions, OutputOptions, TrainOptions
from headway.runtime import Runtime
from headway.text.tokenizer import Tokenizer

Scores = dict[str, float]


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


@dataclass(frozen=True)
class Plan:
    config: Config
    tokenizer: Tokenizer
    recipe: Recipe
    data: dict[str, Any]  # a summary without any of the text, for headway.json
    generation: dict[str, Any]  # default decoding settings
    base: str | None = None  # where the pretrained model is; this may be a private path
    info: dict[str, Any] = field(default_factory=dict)  # further entries of headway.json


class Source(Protocol):
    """Data that has been read through and found usable."""

    digest: str
    summary: dict[str, Any]  # without any of the text
    notes: list[str]  # what the user should know of how it was read

    def report(self) -> dict[str, Any]:
        """What `headway check --json` prints."""


class Task(Protocol):
    name: str
    higher_is_better: dict[str, bool]  # by metric; the first is the default for --best-by
    calibrates: bool  # whether `conclude` reads the validation data again

    def read(self, data: Data, options: LabelOptions, like: dict[str, Any] | None = None) -> Any:
        """A `Source`. Options that were left out follow `like`, the summary of training data."""

    def check_data(self, source: Any) -> None:
        """Refuse data that was read well and cannot be learned from."""

    def prepare(
        self,
        sources: dict[str, Any],  # train, and any valid and test
        options: TrainOptions,
        folder: Path,
        operations_left: Callable[[], float],
        runtime: Runtime,
    ) -> Plan:
        """Encode the data into `folder`, and choose a model and recipe."""

    def examples(self, folder: Path, split: str, plan: Plan) -> Examples | None:
        """A split that `prepare` encoded, if there is one."""

    def start(self, plan: Plan, train: Any, runtime: Runtime, resuming: bool) -> Bundle:
        """The model that training starts from."""

    def loss(self, network: Transformer, batch: Any, examples: Any) -> Tensor:
        """The sum over the batch's targets, of which there are `batch.count`."""

    def score(self, network: Transformer, examples: Any, runtime: Runtime) -> Scores:
        """Of the validation data, during training."""

    def conclude(self, bundle: Bundle, splits: dict[str, Any], runtime: Runtime) -> None:
        """Make the trained model ready for use, and enter its final scores in its `info`."""

    def check_model(self, config: Config) -> None:
        """Refuse a model that cannot do this task."""

    def predict(
        self, bundle: Bundle, inputs: Inputs, options: DecodingOptions, runtime: Runtime
    ) -> Iterator[Any]:
        """A result for each row, or `Unusable`."""

    def evaluate(
        self,
        bundle: Bundle,
        data: Data,
        options: LabelOptions,
        output: OutputOptions,
        runtime: Runtime,
    ) -> dict[str, Any]:
        """Read, encode and score."""
