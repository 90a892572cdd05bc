"""Predicting the next token of plain text."""

import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headway import kernels
from headway.checkpoint.folder import Bundle
from headway.config import Config
from headway.data.batches import ScoringWindows, TokenBatch, TrainingWindows
from headway.data.corpus import Corpus, CorpusWriter
from headway.data.inputs import Inputs
from headway.data.split import Split, default_fraction
from headway.data.text import Text
from headway.decoding.generation import Generator, check_can_generate
from headway.errors import DataError, OptionError
from headway.nn import Transformer
from headway.options import Data, DecodingOptions, LabelOptions, OutputOptions, TrainOptions, flag
from headway.runtime import Runtime
from headway.tasks import sizing
from headway.tasks.base import Plan, Scores
from headway.tasks.recipe import plan_recipe
from headway.tasks.results import around_faults
from headway.text.learn import learn_tokenizer
from headway.text.tokenizer import Tokenizer

_FOR_LABELS = {"target", "kind", "label_separator", "group"}


class Generate:
    name = "generate"
    higher_is_better = dict.fromkeys(["loss", "perplexity", "bits_per_byte"], False)
    calibrates = False

    def read(self, data: Data, options: LabelOptions, like: dict[str, Any] | None = None) -> Text:
        for name in options.given().keys() & _FOR_LABELS:
            raise OptionError(f"{flag(name)} has no use in generate, which learns from plain text.")
        return Text(data, options, like.get("unit") if like else None, like)

    def check_data(self, source: Text) -> None:
        """Any text will do."""

    def prepare(
        self,
        sources: dict[str, Text],
        options: TrainOptions,
        folder: Path,
        operations_left: Callable[[], float],
        runtime: Runtime,
    ) -> Plan:
        if options.base not in (None, "scratch") or options.freeze or options.lora:
            raise OptionError(
                "generate trains only from scratch: leave out --base, --freeze and --lora."
            )
        source = sources["train"]
        reading = sizing.plan_reading(options, source.bytes, source.examples, operations_left())
        fraction = 0.0 if "valid" in sources else options.valid_fraction
        if fraction is None:
            fraction = default_fraction(source.bytes * reading.share)
        split = Split(source, fraction, options.seed or 0)

        sample = (piece.text for held, piece in split.pieces(reading.sample_share) if not held)
        by_line = source.unit == "line"
        tokenizer = learn_tokenizer(reading.tokenizer, sample, reading.vocab_size, by_line)
        writers = {
            name: CorpusWriter(folder / name, tokenizer, source.unit, name == "train")
            for name in ("train", "valid", "test")
        }
        if source.bytes * reading.share > 20e6:
            runtime.note(f"Tokenizing {_size(source.bytes * reading.share)} ...")
        for held, piece in split.pieces(reading.share):
            writers["valid" if held else "train"].add(piece)
        for name in sources.keys() - {"train"}:
            for piece in sources[name].pieces():
                writers[name].add(piece)
        corpora = {name: corpus for name, writer in writers.items() if (corpus := writer.finish())}
        if empty := sources.keys() - corpora.keys():
            raise DataError(f"The {min(empty)} data has no tokens in it.")

        if options.epochs:  # they count passes over all the text, not over the share that was read
            options = replace(options, epochs=options.epochs / reading.share)
        config, budget = sizing.plan_model(
            options, len(tokenizer), corpora["train"], operations_left()
        )
        train = TrainingWindows(corpora["train"], config.max_len)
        valid = ScoringWindows(corpora["valid"], config.max_len) if "valid" in corpora else None
        recipe = plan_recipe(options, config, budget, train, valid)
        _describe(source, reading, corpora, options, runtime)
        tokens = {name: corpus.targets for name, corpus in corpora.items()}
        summary = source.summary | {"tokenizer": reading.tokenizer, "tokens": tokens}
        return Plan(config, tokenizer, recipe, summary, _decoding(source, tokenizer, config))

    def examples(
        self, folder: Path, split: str, plan: Plan
    ) -> TrainingWindows | ScoringWindows | None:
        if not Corpus.exists(folder / split):
            return None
        windows = TrainingWindows if split == "train" else ScoringWindows
        return windows(Corpus(folder / split), plan.config.max_len)

    def start(self, plan: Plan, train: TrainingWindows, runtime: Runtime, resuming: bool) -> Bundle:
        network = sizing.initial_network(plan.config).to(runtime.device)
        return Bundle(network, plan.tokenizer, {}, plan.generation)

    def loss(self, network: Transformer, batch: TokenBatch, examples: object) -> Tensor:
        return network.head.loss(network.hidden_states(batch.tokens), batch.labels)

    @torch.no_grad()
    def score(self, network: Transformer, examples: ScoringWindows, runtime: Runtime) -> Scores:
        nats = 0.0
        for first in range(0, len(examples), step := 1 << 14):
            chosen = np.arange(first, min(first + step, len(examples)))
            with runtime.autocast():
                for batch in examples.batches(chosen, runtime.tokens_at_once):
                    nats += self.loss(network, batch.to(runtime.device), examples).item()
        corpus = examples.corpus
        loss = nats / corpus.targets
        return {
            "loss": loss,
            "perplexity": math.exp(min(loss, 700)),
            "bits_per_byte": nats / math.log(2) / corpus.counts["bytes"],
            "tokens": corpus.targets,
            "bytes": corpus.counts["bytes"],
            "unknown_tokens": corpus.counts["unknown"],
        }

    def conclude(self, bundle: Bundle, splits: dict[str, Any], runtime: Runtime) -> None:
        if "test" in splits:
            bundle.info["metrics"]["test"] = self.score(bundle.network, splits["test"], runtime)

    def check_model(self, config: Config) -> None:
        check_can_generate(config)

    def predict(
        self, bundle: Bundle, inputs: Inputs, options: DecodingOptions, runtime: Runtime
    ) -> Iterator[Any]:
        if inputs.pairs:
            raise OptionError(
                "--pair has no use in generate. To join columns, pass --text for each."
            )
        prompts = [text for row, text in enumerate(inputs.texts) if row not in inputs.faults]
        results = Generator(bundle, options, runtime).results(prompts)
        return around_faults(len(inputs.texts), inputs.faults, results)

    def evaluate(
        self,
        bundle: Bundle,
        data: Data,
        options: LabelOptions,
        output: OutputOptions,
        runtime: Runtime,
    ) -> dict[str, Any]:
        check_can_generate(bundle.network.config)
        if output.output:
            raise OptionError("eval generate scores text as a whole, so it has no --output.")
        text, config = self.read(data, options, bundle.info["data"]), bundle.network.config
        for line in text.notes:
            runtime.note(line)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            writer = CorpusWriter(Path(folder, "test"), bundle.tokenizer, text.unit, False)
            for piece in text.pieces():
                writer.add(piece)
            if not (corpus := writer.finish()):
                raise DataError("The model's tokenizer finds no tokens in this text.")
            _note_unknown("the", corpus, runtime)
            work = sizing.operations(config) * corpus.targets
            with kernels.tuned(runtime.has_time_to_tune(work / runtime.training_rate(False))):
                scores = self.score(bundle.network, ScoringWindows(corpus, config.max_len), runtime)
        return {"examples": text.examples, **scores, "unit": text.unit}


def _decoding(source: Text, tokenizer: Tokenizer, config: Config) -> dict[str, Any]:
    never = [tokenizer.pad_id, tokenizer.start_id, tokenizer.unknown_id]
    settings: dict[str, Any] = {
        "max_new_tokens": max(256, config.max_len),
        "suppress_tokens": [token for token in never if token is not None],
    }
    if not default_fraction(source.bytes):  # so little can only be recited; chance would spoil it
        return settings | {"do_sample": False}
    return settings | {"do_sample": True, "temperature": 0.8, "top_k": 0}


def _describe(
    source: Text,
    reading: sizing.Reading,
    corpora: dict[str, Corpus],
    options: TrainOptions,
    runtime: Runtime,
) -> None:
    counts = ", ".join(f"{corpus.targets:,} {name}" for name, corpus in corpora.items())
    examples = f"{source.examples:,} {source.unit}{'s' * (source.examples > 1)}"
    runtime.note(f"Data: {_size(source.bytes)} in {examples}; {reading.tokenizer} tokens: {counts}")
    if reading.share < 1:
        runtime.note(
            f"The budget cannot cover all the text, so {_size(corpora['train'].counts['bytes'])} "
            "from all through it is used."
        )
    if "valid" not in corpora:
        why = "as asked" if options.valid_fraction == 0 else "as the data is too small to split"
        runtime.note(f"Nothing was held out, {why}: all of it is trained on and nothing is scored.")
    for name, corpus in corpora.items():
        _note_unknown(f"the {name}", corpus, runtime)


def _note_unknown(which: str, corpus: Corpus, runtime: Runtime) -> None:
    if unknown := corpus.counts["unknown"]:
        runtime.note(
            f"{unknown:,} of {which} tokens ({unknown / corpus.targets:.1%}) are outside the "
            "vocabulary. They count as [UNK], which flatters scores."
        )


def _size(count: float) -> str:
    for unit, size in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} bytes"
