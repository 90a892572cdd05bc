"""`train`, `load` and `Model`. Keywords are the command line's options."""

import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

from headway.checkpoint.folder import Bundle, check_destination, load_folder, save_folder
from headway.data.text import checked_texts
from headway.decoding.generation import Generation, Generator
from headway.errors import OptionError
from headway.nn import Packed, Transformer
from headway.options import (
    Data,
    DataOptions,
    DecodingOptions,
    RuntimeOptions,
    TrainOptions,
    as_path,
)
from headway.runtime import Runtime
from headway.tasks import task_named
from headway.text.tokenizer import Tokenizer
from headway.training.run import Run


class Model:
    """A network with its tokenizer. `train` and `load` make one."""

    def __init__(self, bundle: Bundle, runtime: Runtime, folder: Path) -> None:
        self._bundle, self._runtime = bundle, runtime
        self.folder = folder
        self.network: Transformer = bundle.network.to(runtime.device)
        self.tokenizer: Tokenizer = bundle.tokenizer
        self._scored_weights = self._checksums()

    def __repr__(self) -> str:
        return f"<headway.Model {self._bundle.info['task']} from {str(self.folder)!r}>"

    @property
    def metrics(self) -> dict[str, dict[str, float]]:
        """The scores from training, under "validation" and "test" where there were any."""
        return self._bundle.info["metrics"]

    @overload
    def generate(self, text: str = "", **options: Any) -> Generation: ...
    @overload
    def generate(self, text: Iterable[str], **options: Any) -> list[Generation]: ...
    def generate(self, text: Any = "", **options: Any) -> Generation | list[Generation]:
        """Continue a text, or each of a list of texts."""
        if isinstance(text, str):
            return next(self.generate_each([text], **options))
        return list(self.generate_each(text, **options))

    def generate_each(self, texts: Iterable[str], **options: Any) -> Iterator[Generation]:
        """As `generate`, giving each result as soon as it and those before it are ready."""
        return self._generator(options).results(checked_texts(texts))

    def stream(self, text: str = "", **options: Any) -> Iterator[str]:
        """The continuation in pieces, which join to what `generate` gives."""
        if options.get("next_tokens"):
            raise OptionError(
                "next_tokens lists odds, so there is nothing to stream: use generate."
            )
        return self._generator(options).stream(*checked_texts([text]))

    def evaluate(self, task: str, data: Data, **options: Any) -> dict[str, Any]:
        """The scores that `headway eval --json` prints."""
        with self._runtime.active(), self.network.evaluating():
            scores = task_named(task).evaluate(
                self._bundle, data, DataOptions.of(options), self._runtime
            )
        return scores | {"precision": self._runtime.arithmetic}

    def tokenize(self, texts: str | Iterable[str]) -> Packed:
        """Input for `network`."""
        rows = checked_texts([texts] if isinstance(texts, str) else texts)
        if not rows:
            raise OptionError("There is nothing to tokenize: the list is empty.")
        return Packed.of(self.tokenizer.encode(rows, frame=True)).to(self._runtime.device)

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write a model folder, as after a training loop of your own."""
        check_destination(path := as_path(folder), overwrite)
        info = self._bundle.info
        if self._checksums() != self._scored_weights:  # the stored scores are of other weights
            info = info | {"metrics": {}, "outcome": "changed by hand"}
        save_folder(replace(self._bundle, info=info), path)

    def _checksums(self) -> list[float]:
        return [weight.detach().sum().item() for weight in self.network.parameters()]

    def _generator(self, options: dict[str, Any]) -> Generator:
        return Generator(self._bundle, DecodingOptions.of(options), self._runtime)


def load(model: str | os.PathLike[str], task: str | None = None, **options: Any) -> Model:
    """Open a model folder."""
    if task is not None:
        task_named(task)
    runtime, folder = Runtime(RuntimeOptions.of(options)), as_path(model)
    return Model(load_folder(folder), runtime, folder)


def train(task: str, data: Data, **options: Any) -> Model:
    """Train a model on `data`, score it, and save it to the folder `out`."""
    return train_since(time.monotonic(), task, data, TrainOptions.of(options))


def train_since(started: float, task: str, data: Data, options: TrainOptions) -> Model:
    """As `train`, with `minutes` counted from an earlier reading of `time.monotonic()`."""
    run = Run(task_named(task), data, options, started)
    return Model(run.execute(), run.runtime, run.out)
