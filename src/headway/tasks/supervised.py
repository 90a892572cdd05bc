"""What the tasks that learn from a `Dataset` share: splitting, planning and scoring."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from headway.checkpoint.files import read_json, write_json
from headway.checkpoint.folder import Bundle
from headway.data.batches import Arrays
from headway.data.dataset import Dataset, Example, compact, expanded
from headway.nn import Transformer
from headway.options import USE, Data, EvalOptions, LabelOptions, TrainOptions
from headway.runtime import Runtime
from headway.tasks import finetuning
from headway.tasks.base import Plan, Recipe, Scores, Trainable
from headway.tasks.findings import Findings, Scored
from headway.tasks.finetuning import Start
from headway.tasks.results import write_scored


class Measured(NamedTuple):
    examples: list[Example]
    results: list[Any]  # one for each, if the scores rest on results
    scores: dict[str, Any]


@dataclass
class Held:
    """Examples to score. They stay text, so that they take the same path as in `eval`."""

    examples: list[Example]
    plan: Any = None
    latest: Measured | None = None  # by the last validation

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def tokens(self) -> int:
        return sum(example.characters // 4 + 2 for example in self.examples)

    def bundle(self, network: Transformer) -> Bundle:
        plan = self.plan
        return Bundle(network, plan.tokenizer, plan.info | {"data": plan.data}, plan.generation)


class Supervised(Trainable):
    encoded: type[Arrays]  # the class of its training examples
    usual_operations = 2e8  # for a token of its default base, until that is known

    @abstractmethod
    def choose(
        self,
        data: Dataset,
        examples: list[Example],  # those to train on
        options: TrainOptions,
        operations_left: float,
        runtime: Runtime,
    ) -> Start: ...

    @abstractmethod
    def encode(self, start: Start, examples: list[Example], runtime: Runtime) -> Any:
        """For training. It may add to the start's `info` and `generation`."""

    def recipe(
        self, options: TrainOptions, start: Start, train: Any, valid: Held | None, left: float
    ) -> Recipe:
        best_by = next(iter(self.higher_is_better))
        return finetuning.plan_recipe(options, start, train, valid, left, best_by)

    @abstractmethod
    def measure(
        self, bundle: Bundle, examples: list[Example], usage: Any, runtime: Runtime
    ) -> Measured: ...

    @abstractmethod
    def findings(self, bundle: Bundle, measured: Measured, runtime: Runtime) -> Findings: ...

    def calibrate(self, bundle: Bundle, valid: Held, runtime: Runtime) -> Measured:
        """Fit what is left to the validation data, and give its final scores."""
        if valid.latest and bundle.info["kept_step"] == bundle.info["steps"]:
            return valid.latest
        return self.measure_plainly(bundle, valid.examples, runtime)

    def prepare(
        self,
        sources: dict[str, Dataset],
        options: TrainOptions,
        folder: Path,
        operations_left: Callable[[], float],
        runtime: Runtime,
    ) -> Plan:
        data = sources["train"]
        a_token = 1e7 if options.base == "scratch" else self.usual_operations
        a_row = a_token * Held(data.examples).tokens / len(data.examples)
        affordable = finetuning.affordable_rows(options, a_row, operations_left())
        finetuning.note_overlap(sources, runtime)
        splits = _splits(sources, options, affordable)
        counts = {name: len(examples) for name, examples in splits.items()}
        finetuning.note_splits(_columns(data), counts, options, runtime)

        whole = splits.pop("train")
        examples = [whole[i] for i in finetuning.worth_reading(len(whole), options, affordable)]
        start = self.choose(data, examples, options, operations_left(), runtime)
        train = self.encode(start, examples, runtime)
        train.save(folder / "train")
        for name, held in splits.items():
            write_json(folder / name, list(compact(held)))
        valid = Held(splits["valid"]) if "valid" in splits else None
        recipe = self.recipe(options, start, train, valid, operations_left())
        rows = len(train) * len(whole) / len(examples)
        return start.plan(recipe, data.summary | {"split": counts}, rows)

    def examples(self, folder: Path, split: str, plan: Plan) -> Any:
        if split == "train":
            return self.encoded.load(folder / split)
        if not (folder / split).exists():
            return None
        return Held(expanded(read_json(folder / split)), plan)

    def score(self, network: Transformer, examples: Held, runtime: Runtime) -> Scores:
        examples.latest = self.measure_plainly(examples.bundle(network), examples.examples, runtime)
        return {name: x for name, x in examples.latest.scores.items() if isinstance(x, float)}

    def measure_plainly(
        self, bundle: Bundle, examples: list[Example], runtime: Runtime
    ) -> Measured:
        return self.measure(bundle, examples, USE[self.name](), runtime)

    def conclude(self, bundle: Bundle, splits: dict[str, Any], runtime: Runtime) -> Findings:
        metrics, shown = bundle.info["metrics"], None
        if "validation" in metrics:
            shown = self.calibrate(bundle, splits["valid"], runtime)
            metrics["validation"] = shown.scores
        if test := splits.get("test"):
            measured = self.measure_plainly(bundle, test.examples, runtime)
            metrics["test"] = {"examples": len(measured.examples)} | measured.scores
            shown = shown or measured
        return self.findings(bundle, shown, runtime) if shown else Findings()

    def evaluate(
        self,
        bundle: Bundle,
        data: Data,
        options: LabelOptions,
        usage: Any,
        output: EvalOptions,
        runtime: Runtime,
    ) -> Scored:
        self.check_model(bundle.network.config)
        source = self.read(data, options, bundle.info["data"])
        return self.evaluate_read(bundle, source, usage, output, runtime)

    def evaluate_read(
        self, bundle: Bundle, source: Dataset, usage: Any, output: EvalOptions, runtime: Runtime
    ) -> Scored:
        for line in source.notes:
            runtime.note(line)
        measured = self.measure(bundle, source.examples, usage, runtime)
        if output.output:
            write_scored(source.table, source.places, source.skipped, measured.results, output)
        left_out = len(source.examples) - len(measured.examples)
        counts = {"examples": len(measured.examples), "skipped": len(source.skipped) + left_out}
        findings = self.findings(bundle, measured, runtime) if output.report else None
        return Scored(counts | measured.scores, source.summary, findings)


def _splits(
    sources: dict[str, Dataset], options: TrainOptions, affordable: float
) -> dict[str, list[Example]]:
    data, splits = sources["train"], {name: each.examples for name, each in sources.items()}
    if (held := finetuning.held_out(data, len(data.examples), options, affordable)).any():
        for name, chosen in ("train", ~held), ("valid", held):
            splits[name] = [data.examples[place] for place in np.flatnonzero(chosen)]
    return splits


def _columns(data: Dataset) -> str:
    columns = data.columns
    inputs = " and ".join(map(repr, [*columns["text"], *filter(None, [columns.get("context")])]))
    return inputs + (f" to {columns['target']!r}" if columns["target"] else "")
