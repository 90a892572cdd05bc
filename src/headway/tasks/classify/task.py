"""Training and scoring a classifier."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from headway.checkpoint.folder import Bundle
from headway.config import Config
from headway.data.documents import DocumentBatch, Documents
from headway.data.inputs import Inputs, parts_of, read_inputs
from headway.data.labelled import Labelled, read_labelled
from headway.engine import Inference
from headway.errors import OptionError
from headway.nn import Transformer
from headway.options import (
    ClassifyOptions,
    Data,
    DataOptions,
    EvalOptions,
    LabelOptions,
    TrainOptions,
    refuse_unused,
)
from headway.runtime import Runtime
from headway.tasks import finetuning
from headway.tasks.base import Plan, Scores, Trainable, starting_bundle
from headway.tasks.classify import bases, fitting
from headway.tasks.classify.examples import Examples, class_weights, lean_for, number_scale
from headway.tasks.classify.explain import explained
from headway.tasks.classify.findings import findings_of
from headway.tasks.classify.head import start_head
from headway.tasks.classify.labels import check_learnable, targets_for
from headway.tasks.classify.metrics import HIGHER_IS_BETTER, METRICS, measure
from headway.tasks.classify.predict import Classification, Classifier, check_can_classify, odds
from headway.tasks.classify.splits import Rows, given_splits, with_validation
from headway.tasks.findings import Findings, Scored
from headway.tasks.reading import by_document, outputs
from headway.tasks.results import write_scored
from headway.text.windows import Windows


class Classify(Trainable):
    name = "classify"
    higher_is_better = HIGHER_IS_BETTER
    result = Classification
    reads = frozenset({"pair", "kind", "label_separator"})

    def read(
        self, data: Data, options: LabelOptions, like: dict[str, Any] | None = None
    ) -> Labelled:
        return read_labelled(data, options, like)

    def check_data(self, source: Labelled) -> None:
        check_learnable(source)

    def prepare(
        self,
        sources: dict[str, Labelled],
        options: TrainOptions,
        folder: Path,
        operations_left: Callable[[], float],
        runtime: Runtime,
    ) -> Plan:
        data = sources["train"]
        if options.best_by not in (None, *METRICS[data.kind]):
            raise OptionError(f"Here --best-by must be one of {', '.join(METRICS[data.kind])}.")
        rows = given_splits(sources, runtime)
        start = bases.choose(data, options, operations_left(), runtime)
        tokens = data.characters / len(data.texts) / 4 + 2
        a_row = tokens * finetuning.operations(options, start, tokens)
        affordable = finetuning.affordable_rows(options, a_row, operations_left())
        rows = with_validation(rows, data, options, affordable)
        counts = {name: len(each.texts) for name, each in rows.items()}
        rows["train"] = rows["train"].at(
            finetuning.worth_reading(counts["train"], options, affordable)
        )

        cutter = Windows(start.tokenizer, start.window, data.pairs is not None)
        targets = rows["train"].targets
        has_bias = start.config.has_bias("labels")
        weights = class_weights(targets, data.kind, start.config.num_labels, has_bias)
        scale = number_scale(targets, data.kind, has_bias)
        lean, splits = lean_for(weights, data.kind, options.best_by), {}
        for name, (texts, pairs, targets, _) in rows.items():
            documents = vars(Documents.encode(cutter, texts, pairs))
            splits[name] = Examples(
                **documents, targets=targets, weights=weights, lean=lean, scale=scale
            )
            splits[name].save(folder / name)
            if name != "train":
                rows[name].save(folder / f"{name}.json")
        train, best_by = splits["train"], METRICS[data.kind][0]
        recipe = finetuning.plan_recipe(
            options, start, train, splits.get("valid"), operations_left(), best_by
        )
        _describe(data, counts, train, start.window, options, runtime)
        start = replace(start, info={"labels": data.labels or ["value"]})
        return start.plan(recipe, data.summary | {"split": counts}, counts["train"])

    def examples(self, folder: Path, split: str, plan: Plan) -> Examples | None:
        examples = Examples.load(folder / split) if (folder / split).exists() else None
        if examples and split != "train":
            examples.rows = Rows.load(folder / f"{split}.json", examples.targets)
        return examples

    def start(self, plan: Plan, train: Examples, runtime: Runtime, resuming: bool) -> Bundle:
        bundle, stored = starting_bundle(plan, runtime, new_head=True)
        if stored and not resuming:
            start_head(bundle.network, stored, plan, train, runtime)
        return bundle

    def loss(self, network: Transformer, batch: DocumentBatch, examples: Examples) -> Tensor:
        logits = by_document(network, batch, network.head)
        return examples.loss(logits, batch.chosen, network.config.label_kind)

    def score(self, network: Transformer, examples: Examples, runtime: Runtime) -> Scores:
        names = [str(number) for number in range(network.config.num_labels)]
        examples.latest = _logits(network, examples, runtime)
        scores = _calibrated(examples.latest, examples, network.config.label_kind, names)[2]
        return {name: value for name, value in scores.items() if isinstance(value, float)}

    def conclude(self, bundle: Bundle, splits: dict[str, Examples], runtime: Runtime) -> Findings:
        network, info, kind = bundle.network, bundle.info, bundle.network.config.label_kind
        affine, thresholds = splits["train"].to_results(kind), np.full(len(info["labels"]), 0.5)
        metrics, shown = info["metrics"], []
        if valid := splits.get("valid"):
            logits = valid.latest if info["kept_step"] == info["steps"] else None
            logits = _logits(network, valid, runtime) if logits is None else logits
            affine, thresholds, scores = _calibrated(logits, valid, kind, info["labels"])
            metrics["validation"] = scores
            shown.append((valid.rows, odds(affine(logits), kind), scores))
        affine.fold_into(network.head)
        if kind == "multi":
            info["thresholds"] = thresholds.tolist()
        if test := splits.get("test"):
            found = odds(_logits(network, test, runtime), kind)
            metrics["test"] = measure(found, test.targets, kind, thresholds, info["labels"])
            shown.append((test.rows, found, metrics["test"]))
        if not shown:
            return Findings()
        rows, found, scores = shown[0]
        return findings_of(rows, found, kind, thresholds, info["labels"], scores["baseline"])

    def check_model(self, config: Config) -> None:
        check_can_classify(config)

    def inputs(self, data: Data, options: DataOptions, usage: Any, like: dict[str, Any]) -> Inputs:
        return read_inputs(data, options, like)

    def listed(self, items: Any, usage: Any, like: dict[str, Any]) -> Inputs:
        paired = (like.get("columns") or {}).get("pair")
        if not paired and isinstance(items, list) and all(isinstance(x, str) for x in items):
            return super().listed(items, usage, like)
        return Inputs.of(*parts_of(items, like, blanks=True))

    def predict(
        self, bundle: Bundle, inputs: Inputs, usage: ClassifyOptions, runtime: Runtime
    ) -> Iterator[Any]:
        model = Classifier(bundle, runtime)
        return (
            explained(model, inputs)
            if usage.explain
            else model.each(inputs.texts, inputs.pairs, inputs.faults)
        )

    def evaluate(
        self,
        bundle: Bundle,
        data: Data,
        options: LabelOptions,
        usage: Any,
        output: EvalOptions,
        runtime: Runtime,
    ) -> Scored:
        refuse_unused(usage, ["explain"], "eval")
        model = Classifier(bundle, runtime)
        if options.kind not in (None, model.kind):
            raise OptionError(f"This model's --kind is {model.kind}, not {options.kind}.")
        source = self.read(data, options, model.like)
        for line in source.notes:
            runtime.note(line)
        numbered = model.kind == "single" and "sha256" not in bundle.info  # not trained by us
        targets = targets_for(source, model.labels, "the model", by_id=numbered)
        found = np.concatenate(list(model.odds(source.texts, source.pairs)))
        if output.output:
            write_scored(source.table, source.places, source.skipped, model.results(found), output)
        scores = measure(found, targets, model.kind, model.thresholds, model.labels)
        findings = None
        if output.report:
            of_model = model.kind, model.thresholds, model.labels
            findings = findings_of(Rows.of(source, targets), found, *of_model, scores["baseline"])
        counts = {"examples": len(targets), "skipped": len(source.skipped)}
        return Scored(counts | scores, source.summary, findings)


def _logits(network: Transformer, examples: Examples, runtime: Runtime) -> Tensor:
    return outputs(Inference(network, runtime, examples.tokens), examples)


def _calibrated(
    logits: Tensor, valid: Examples, kind: str, labels: list[str]
) -> tuple[fitting.Affine, np.ndarray, dict[str, Any]]:
    """The calibration and thresholds that suit the validation data, and its scores under them."""
    affine, thresholds = valid.to_results(kind, logits), np.array(0.5)
    found = odds(affine(logits), kind)
    if kind == "multi":
        thresholds = fitting.fit_thresholds(found, valid.targets)
    return affine, thresholds, measure(found, valid.targets, kind, thresholds, labels)


def _describe(
    data: Labelled,
    counts: dict[str, int],
    train: Examples,
    window: int,
    options: TrainOptions,
    runtime: Runtime,
) -> None:
    count = len(data.labels)
    answers = {"single": f"one of {count:,} labels", "multi": f"any of {count:,} labels"}
    columns = data.columns
    inputs = " and ".join(map(repr, [*columns["text"], *filter(None, [columns["pair"]])]))
    target = f" in {columns['target']!r}" if columns["target"] else ""
    what = f"{inputs} to {answers.get(data.kind, 'a number')}{target}"
    finetuning.note_splits(what, counts, options, runtime)
    if long := int((np.diff(train.firsts) > 1).sum()):
        runtime.note(f"Texts of over {window} tokens, which are read in windows: {long:,}.")
