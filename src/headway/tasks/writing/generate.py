"""Predicting the next token of plain text."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from headway.checkpoint.folder import Bundle
from headway.config import Config
from headway.data.batches import ScoringWindows, TokenBatch, TrainingWindows
from headway.data.corpus import Corpus, CorpusWriter
from headway.data.dataset import Dataset
from headway.data.split import Split, default_fraction
from headway.data.text import Text
from headway.decoding.generation import Generator
from headway.errors import DataError, ModelError, OptionError
from headway.nn import Transformer
from headway.options import (
    Data,
    EvalOptions,
    GenerateOptions,
    LabelOptions,
    TrainOptions,
    refuse_unused,
)
from headway.runtime import Runtime
from headway.tasks import finetuning, sizing
from headway.tasks.base import Plan, Scores, Trainable
from headway.tasks.findings import Case, Findings, Scored, spread
from headway.tasks.finetuning import Start
from headway.tasks.recipe import plan_recipe
from headway.tasks.writing import bases, likelihood
from headway.tasks.writing.complete import Complete
from headway.tasks.writing.prompts import Generating
from headway.text.learn import frame_with, learn_tokenizer
from headway.text.tokenizer import Tokenizer

_WINDOW = 512  # to fine-tune in, by default
_BYTES_A_TOKEN = 4  # of a pretrained tokenizer, roughly


class Generate(Generating):
    def suited_to(self, source: Text | Dataset) -> Trainable:
        return self if isinstance(source, Text) else Complete()

    def prepare(
        self,
        sources: dict[str, Text],
        options: TrainOptions,
        folder: Path,
        operations_left: Callable[[], float],
        runtime: Runtime,
    ) -> Plan:
        source, start = sources["train"], None
        if options.base not in (None, "scratch"):
            start = _pretrained(source, options, runtime)
            a_byte = finetuning.operations(options, start, start.window) / _BYTES_A_TOKEN
            windows = finetuning.affordable_rows(options, a_byte * start.window, operations_left())
            wanted = max(4 * windows * start.window * _BYTES_A_TOKEN, 2e6)
            reading = sizing.Reading(
                "its", 0, 1 if options.epochs else min(1, wanted / source.bytes), 0
            )
        else:
            reading = sizing.plan_reading(options, source.bytes, source.examples, operations_left())
        fraction = 0.0 if "valid" in sources else options.valid_fraction
        if fraction is None:
            fraction = default_fraction(source.bytes * reading.share)
        split = Split(source, fraction, options.seed or 0)

        if start:
            tokenizer = start.tokenizer
        else:
            sample = (piece.text for held, piece in split.pieces(reading.sample_share) if not held)
            by_line = source.unit == "line"
            tokenizer = learn_tokenizer(reading.tokenizer, sample, reading.vocab_size, by_line)
        corpora = _tokenized(sources, split, reading.share, tokenizer, folder, runtime)
        tokens = {name: corpus.targets for name, corpus in corpora.items()}
        summary = source.summary | {"tokens": tokens}

        def windows_of(length: int) -> tuple[TrainingWindows, ScoringWindows | None]:
            valid = ScoringWindows(corpora["valid"], length) if "valid" in corpora else None
            return TrainingWindows(corpora["train"], length), valid

        if start:
            _describe(source, reading, corpora, options, runtime)
            splits = windows_of(start.window)
            recipe = finetuning.plan_recipe(options, start, *splits, operations_left(), "loss")
            rows = len(splits[0]) / reading.share
            generation = start.generation | _decoding(source, start.window)
            return replace(start, generation=generation).plan(recipe, summary, rows)
        if options.epochs:  # they count passes over all the text, not over the share that was read
            options = replace(options, epochs=options.epochs / reading.share)
        config, budget = sizing.plan_model(
            options, len(tokenizer), corpora["train"], operations_left()
        )
        _describe(source, reading, corpora, options, runtime)
        recipe = plan_recipe(options, config, budget, *windows_of(config.max_len))
        generation = _decoding(source, config.max_len)
        generation["suppress_tokens"] = bases.never_written(tokenizer)
        return Plan(
            config, tokenizer, recipe, summary | {"tokenizer": reading.tokenizer}, generation
        )

    def examples(
        self, folder: Path, split: str, plan: Plan
    ) -> TrainingWindows | ScoringWindows | None:
        if not Corpus.exists(folder / split):
            return None
        windows = TrainingWindows if split == "train" else ScoringWindows
        return windows(Corpus(folder / split), plan.info.get("window", plan.config.max_len))

    def loss(self, network: Transformer, batch: TokenBatch, examples: object) -> Tensor:
        return network.head.loss(network.hidden_states(batch.tokens), batch.labels)

    def score(self, network: Transformer, examples: ScoringWindows, runtime: Runtime) -> Scores:
        nats, corpus = self.total_loss(network, examples, runtime), examples.corpus
        scores = likelihood.likelihood_scores(nats, corpus.targets, corpus.counts["bytes"])
        return scores | {"unknown_tokens": corpus.counts["unknown"]}

    def closing_work(self, split: str, examples: ScoringWindows) -> float:
        return examples.tokens + likelihood.SAMPLING_WORK

    def conclude(self, bundle: Bundle, splits: dict[str, Any], runtime: Runtime) -> Findings:
        if "test" in splits:
            bundle.info["metrics"]["test"] = self.score(bundle.network, splits["test"], runtime)
        scored = splits.get("valid") or splits.get("test")
        return _findings(bundle, scored.corpus, runtime) if scored else Findings()

    def evaluate(
        self,
        bundle: Bundle,
        data: Data,
        options: LabelOptions,
        usage: GenerateOptions,
        output: EvalOptions,
        runtime: Runtime,
    ) -> Scored:
        self.check_model(config := bundle.network.config)
        refuse_unused(usage, usage.given(), "eval generate, which scores the odds of given text")
        if output.output:
            raise OptionError("eval generate scores text as a whole, so it has no --output.")
        text = self.read(data, options, bundle.info["data"])
        if isinstance(text, Dataset):
            return Complete().evaluate_read(bundle, text, usage, output, runtime)
        _check_continues(config)
        for line in text.notes:
            runtime.note(line)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            writer = CorpusWriter(Path(folder, "test"), bundle.tokenizer, text.unit, False)
            for piece in text.pieces():
                writer.add(piece)
            if not (corpus := writer.finish()):
                raise DataError("The model's tokenizer finds no tokens in this text.")
            _note_unknown("the", corpus, runtime)
            windows = ScoringWindows(corpus, bundle.info.get("window", config.max_len))
            scores = self.score(bundle.network, windows, runtime)
            findings = _findings(bundle, corpus, runtime) if output.report else None
        return Scored(
            {"examples": text.examples, **scores, "unit": text.unit}, text.summary, findings
        )


def _findings(bundle: Bundle, corpus: Corpus, runtime: Runtime) -> Findings:
    """The model goes on from the start of an example, or from within running text."""
    tokenizer, offsets, new = (
        bundle.tokenizer,
        corpus.offsets,
        likelihood.SAMPLING.max_new_tokens or 0,
    )
    prompts, references = [], []
    for place in spread(len(corpus.tokens), likelihood.SAMPLES):
        start, end = offsets[(after := offsets.searchsorted(place, "right")) - 1 : after + 1]
        first = start if end - start <= 2 * new else min(place, end - 2 * new)
        ids = corpus.read(np.arange(first, min(end, first + 2 * new))).tolist()
        if (prompt := ids[: max(1, len(ids) // 2)]) not in prompts:
            prompts.append(prompt)
            references.append(tokenizer.decode(ids)[len(tokenizer.decode(prompt)) :])
    results = Generator(bundle, likelihood.SAMPLING, runtime).results(prompts)
    written = (result.text for result in results)
    samples = list(map(Case, map(tokenizer.decode, prompts), references, written, strict=True))
    return likelihood.findings_of(
        corpus.frequencies(len(tokenizer)), corpus.counts["bytes"], samples
    )


def _pretrained(source: Text, options: TrainOptions, runtime: Runtime) -> Start:
    start = bases.pretrained(str(options.base), _WINDOW, options, runtime)
    _check_continues(start.config)
    if source.unit == "line":  # each is learned after the start token, so prompts should have it
        frame_with(start.tokenizer, start=True)
    return start


def _check_continues(config: Config) -> None:
    if config.is_encoder_decoder:
        raise ModelError(
            "An encoder-decoder answers prompts, and does not continue plain text. "
            "Pass rows of prompt and completion, or a decoder such as gpt2."
        )


def _tokenized(
    sources: dict[str, Text],
    split: Split,
    share: float,
    tokenizer: Tokenizer,
    folder: Path,
    runtime: Runtime,
) -> dict[str, Corpus]:
    source = sources["train"]
    writers = {
        name: CorpusWriter(folder / name, tokenizer, source.unit, name == "train")
        for name in ("train", "valid", "test")
    }
    if source.bytes * share > 20e6:
        runtime.note(f"Tokenizing {_size(source.bytes * share)} ...")
    for held, piece in split.pieces(share):
        writers["valid" if held else "train"].add(piece)
    for name in sources.keys() - {"train"}:
        for piece in sources[name].pieces():
            writers[name].add(piece)
    corpora = {name: corpus for name, writer in writers.items() if (corpus := writer.finish())}
    if empty := sources.keys() - corpora.keys():
        raise DataError(f"The {min(empty)} data has no tokens in it.")
    return corpora


def _decoding(source: Text, window: int) -> dict[str, Any]:
    settings: dict[str, Any] = {"max_new_tokens": max(256, window)}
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
