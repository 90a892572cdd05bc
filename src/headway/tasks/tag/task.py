"""Training and scoring a tagger."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from headway.checkpoint.folder import Bundle
from headway.config import Config
from headway.data.dataset import Dataset, Example
from headway.data.documents import DocumentBatch, Documents
from headway.data.entities import read_entities, read_to_tag
from headway.data.inputs import Inputs
from headway.errors import DataError, ModelError
from headway.kernels import sent
from headway.nn import Transformer
from headway.nn.transformer import IGNORE
from headway.options import Data, DataOptions, LabelOptions, TrainOptions
from headway.runtime import Runtime
from headway.tasks.base import Plan, starting_bundle
from headway.tasks.classify.head import inherit_labels
from headway.tasks.classify.labels import listed, places_among
from headway.tasks.findings import Findings
from headway.tasks.finetuning import Start, open_base
from headway.tasks.reading import by_token
from headway.tasks.results import around_faults
from headway.tasks.sizing import new_encoder
from headway.tasks.supervised import Held, Measured, Supervised
from headway.tasks.tag.predict import Tagger, Tagging, windows_of
from headway.tasks.tag.scores import findings_of, scores_of
from headway.text.language import is_english
from headway.text.passages import read_passages
from headway.text.windows import Windows

_DEFAULTS = {True: "FacebookAI/roberta-base", False: "FacebookAI/xlm-roberta-base"}  # for English
_WINDOWS = 64, 512  # the shortest and the longest that are chosen
_LEANS = 0.0, -0.5, 0.5, -1.0, 1.0, -1.5, -2.0, -2.5, -3.0  # on the logit of O, the mildest first
_ENOUGH_TO_FIT = 100  # entities


@dataclass
class Tagged(Documents):
    targets: np.ndarray  # [tokens]


class Tag(Supervised):
    name = "tag"
    result = Tagging
    higher_is_better = dict.fromkeys(["f1", "precision", "recall"], True)
    encoded = Tagged

    def read(
        self, data: Data, options: LabelOptions, like: dict[str, Any] | None = None
    ) -> Dataset:
        source = read_entities(data, options, like or {})
        if like and like.get("labels"):
            _matched(list(source.facts["labels"]), list(like["labels"]))
        return source

    def check_data(self, source: Dataset) -> None:
        if not source.facts["labels"]:
            raise DataError(f"{source.table.name} has no entities to learn from. Check --target.")

    def check_model(self, config: Config) -> None:
        if config.head != "tags":
            raise ModelError(
                "This model has not been trained to tag, so its entities would be random. "
                "Use dslim/bert-base-NER, or train it: headway train tag DATA --base MODEL"
            )

    def choose(
        self,
        data: Dataset,
        examples: list[Example],
        options: TrainOptions,
        operations_left: float,
        runtime: Runtime,
    ) -> Start:
        texts = [example.text for example in examples]
        tags = ["O", *(f"{mark}-{label}" for label in data.facts["labels"] for mark in "BI")]
        if options.base == "scratch":
            head = {"head": "tags", "num_labels": len(tags)}
            config, tokenizer = new_encoder(texts, options, operations_left, **head)
            start = Start(config, tokenizer, config.max_len)
        else:
            name, why = (
                options.base or _DEFAULTS[is_english(texts)],
                "" if options.base else "the default",
            )
            start = open_base(
                name, why, lambda x: x.with_head("tags", len(tags)), _WINDOWS[1], options, runtime
            )
        if not options.context_length:  # it tags best in stretches like those that it learns from
            longest = start.tokenizer.encode([max(texts, key=len)], frame=True)[0]
            start = replace(start, window=min(start.window, max(len(longest), _WINDOWS[0])))
        return replace(start, info={"labels": tags})

    def encode(self, start: Start, examples: list[Example], runtime: Runtime) -> Tagged:
        numbers = {tag: number for number, tag in enumerate(start.info["labels"])}
        frame, targets, widened = Windows(start.tokenizer, start.window, pairs=False), [], []

        def windows() -> Iterator[Any]:
            for first in range(0, len(examples), step := 4096):
                part = examples[first : first + step]
                passages = read_passages(start.tokenizer, [example.text for example in part])
                for example, passage in zip(part, passages, strict=True):
                    tags = np.zeros(len(passage.ids), np.int32)
                    for begin, end, label in example.answers:
                        if not (words := passage.words_of(begin, end)):
                            continue
                        a, b = words[0], words[-1]
                        tags[passage.firsts[a] : passage.lasts[b] + 1] = numbers[f"I-{label}"]
                        tags[passage.firsts[a]] = numbers[f"B-{label}"]
                        widened.append(passage.starts[a] < begin or passage.ends[b] > end)
                    for window, own, stretch in windows_of(passage, frame):
                        targets.append(row := np.full(len(window[0]), IGNORE, np.int32))
                        row[own] = tags[stretch]
                        yield [window]

        documents = Documents.of(windows())
        if any(widened):
            runtime.note(
                f"Spans that end inside a word, and so take in all of it: {sum(widened):,}."
            )
        return Tagged(**vars(documents), targets=np.concatenate(targets))

    @torch.no_grad()
    def start(self, plan: Plan, train: Tagged, runtime: Runtime, resuming: bool) -> Bundle:
        bundle, stored = starting_bundle(plan, runtime, new_head=True)
        projection = bundle.network.head.projection
        counts = np.bincount(train.targets[train.targets >= 0], minlength=len(projection.bias))
        projection.bias.copy_(torch.from_numpy(np.log((counts + 1) / counts.sum())))  # mostly O
        if stored and not resuming and stored.config.head == "tags":
            places = places_among(plan.info["labels"], stored.info["labels"])
            inherit_labels(bundle.network, stored, places, runtime)
        return bundle

    def loss(self, network: Transformer, batch: DocumentBatch, examples: Tagged) -> Tensor:
        """Summed over tokens and divided by a window's usual count, so that each counts alike."""
        logits, offsets = by_token(network, batch), examples.offsets
        wanted = np.concatenate(
            [examples.targets[offsets[n] : offsets[n + 1]] for n in batch.chosen]
        )
        total = F.cross_entropy(logits, sent(wanted, logits.device).long(), reduction="sum")
        return total * len(examples) / examples.tokens

    def measure(
        self, bundle: Bundle, examples: list[Example], usage: Any, runtime: Runtime
    ) -> Measured:
        tagger = Tagger(bundle, runtime)
        names = _names(examples, tagger)
        results = list(tagger.results([example.text for example in examples]))
        return Measured(examples, results, scores_of(results, examples, names))

    def findings(self, bundle: Bundle, measured: Measured, runtime: Runtime) -> Findings:
        names = _names(measured.examples, Tagger(bundle, runtime))
        return findings_of(measured.results, measured.examples, names)

    def closing_work(self, split: str, examples: Held) -> float:
        return examples.tokens * (1 + (split == "valid"))

    @torch.no_grad()
    def calibrate(self, bundle: Bundle, valid: Held, runtime: Runtime) -> Measured:
        """The likeliest tag is seldom best for F1, so O's logit moves to where that peaks."""
        tagger, texts = Tagger(bundle, runtime), [example.text for example in valid.examples]
        entities = sum(len(example.answers) for example in valid.examples)
        found, names = list(tagger.logits(texts)), _names(valid.examples, tagger)
        outside = np.eye(len(tagger.tags), dtype=np.float32)[0]

        def measured_at(lean: float) -> tuple[float, Measured]:
            pairs = zip(texts, found, strict=True)
            results = [
                tagger.result(x, words, logits + lean * outside) for x, (words, logits) in pairs
            ]
            return lean, Measured(
                valid.examples, results, scores_of(results, valid.examples, names)
            )

        tried = map(measured_at, _LEANS[: 1 if entities < _ENOUGH_TO_FIT else None])
        lean, measured = max(tried, key=lambda each: each[1].scores["f1"])
        bundle.network.head.projection.bias[0] += lean
        return measured

    def inputs(self, data: Data, options: DataOptions, usage: Any, like: dict[str, Any]) -> Inputs:
        return read_to_tag(data, options, like)

    def predict(
        self, bundle: Bundle, inputs: Inputs, usage: Any, runtime: Runtime
    ) -> Iterator[Any]:
        self.check_model(bundle.network.config)
        texts = [inputs.texts[row] for row in inputs.usable(inputs.faults)]
        return around_faults(
            len(inputs.texts), inputs.faults, Tagger(bundle, runtime).results(texts)
        )


def _names(examples: list[Example], tagger: Tagger) -> dict[str, str]:
    return _matched(sorted({span[2] for x in examples for span in x.answers}), tagger.labels)


def _matched(labels: list[str], known: list[str]) -> dict[str, str]:
    """The model's spelling of each label."""
    places = places_among(labels, known)
    if strangers := [label for label, place in zip(labels, places, strict=True) if place is None]:
        raise DataError(
            f"The data has labels that the model lacks: {listed(strangers)}. "
            f"Its labels are {listed(known)}. Rename or remove the others."
        )
    return {label: known[place or 0] for label, place in zip(labels, places, strict=True)}
