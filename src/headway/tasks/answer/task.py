"""Training and scoring a model that answers questions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from headway.checkpoint.folder import Bundle
from headway.config import Config
from headway.data.cells import MAX_CELL
from headway.data.dataset import Dataset, Example
from headway.data.documents import DocumentBatch, Documents
from headway.data.files import Source, TextFile
from headway.data.inputs import Inputs, blank_faults
from headway.data.questions import read_asked, read_questions
from headway.data.text import checked_texts
from headway.errors import DataError, ModelError, OptionError
from headway.kernels import Layout, sent
from headway.nn import Transformer
from headway.options import AnswerOptions, Data, DataOptions, LabelOptions, TrainOptions
from headway.runtime import Runtime
from headway.tasks.answer import metrics
from headway.tasks.answer.findings import findings_of
from headway.tasks.answer.predict import Answer, Answerer
from headway.tasks.answer.windows import WINDOW, Cutter
from headway.tasks.findings import Findings
from headway.tasks.finetuning import Start, open_base
from headway.tasks.reading import by_token
from headway.tasks.results import around_faults
from headway.tasks.sizing import new_encoder
from headway.tasks.supervised import Held, Measured, Supervised
from headway.text.language import is_english

# By whether the text is English. The first has already learned from SQuAD.
_DEFAULTS = {
    True: "distilbert/distilbert-base-cased-distilled-squad",
    False: "FacebookAI/xlm-roberta-base",
}
_EMPTY_WINDOWS = 4  # at most, for a question; a long context would drown its answer in them
_ENOUGH_TO_FIT = 20  # unanswerable questions


@dataclass
class Spans(Documents):
    targets: np.ndarray  # [windows, start and end]; both are 0 where the answer is not inside


class Answering(Supervised):
    name = "answer"
    result = Answer
    reads = frozenset({"context_column"})
    higher_is_better = {"f1": True, "exact_match": True}  # noqa: RUF012
    encoded = Spans

    def read(
        self, data: Data, options: LabelOptions, like: dict[str, Any] | None = None
    ) -> Dataset:
        return read_questions(data, options, like)

    def check_data(self, source: Dataset) -> None:
        if not any(example.answers for example in source.examples):
            raise DataError(f"No question of {source.table.name} has an answer. Check --target.")

    def check_model(self, config: Config) -> None:
        if config.head != "span":
            raise ModelError(
                "This model has not been trained to find answers, so they would be random. "
                f"Use {_DEFAULTS[True]}, or train it: headway train answer DATA --base MODEL"
            )

    def choose(
        self,
        data: Dataset,
        examples: list[Example],
        options: TrainOptions,
        operations_left: float,
        runtime: Runtime,
    ) -> Start:
        contexts = list(dict.fromkeys(example.context for example in examples))
        if options.base == "scratch":
            texts = contexts + [example.text for example in examples]
            config, tokenizer = new_encoder(
                texts, options, operations_left, head="span", num_labels=2
            )
            return Start(config, tokenizer, options.context_length or WINDOW)
        name = options.base or _DEFAULTS[is_english(contexts)]
        why = "" if options.base else "the default"
        return open_base(name, why, lambda x: x.with_head("span", 2), WINDOW, options, runtime)

    def encode(self, start: Start, examples: list[Example], runtime: Runtime) -> Spans:
        cutter, targets, lengths = Cutter(start.tokenizer, start.window), [], []
        questions, contexts = _parts(examples)

        def windows() -> Iterator[Any]:
            for example, asked in zip(examples, cutter.cut(questions, contexts), strict=True):
                first = last = -1
                for text, at in example.answers[:1]:
                    if words := asked.passage.words_of(at, at + len(text)):
                        first, last = asked.passage.firsts[words[0]], asked.passage.lasts[words[-1]]
                holding = [
                    each for each in asked.stretches if each.start <= first <= last < each.stop
                ]
                if example.answers and not holding:
                    continue
                lengths.append(last - first + 1)
                empty = [each for each in asked.stretches if each not in holding]
                for each in holding + empty[:: 1 + (len(empty) - 1) // _EMPTY_WINDOWS or 1]:
                    shift = asked.lead - each.start
                    targets.append((first + shift, last + shift) if each in holding else (0, 0))
                    yield [cutter.window(asked, each)]

        documents = Documents.of(windows())
        if not lengths:
            raise DataError("No answer fits in a window. Raise --context-length.")
        if lost := len(examples) - len(lengths):
            runtime.note(f"Questions left out, as their answers fit in no window: {lost:,}.")
        if long := sum(cutter.too_long(questions)):
            runtime.note(
                f"Questions cut to their first {cutter.longest_question} tokens: {long:,}."
            )
        start.info["max_answer_tokens"] = max(30, int(np.percentile(lengths, 99)))
        if start.stored and "no_answer_threshold" in (before := start.stored.info):
            start.info["no_answer_threshold"] = before["no_answer_threshold"]
        elif not all(example.answers for example in examples):
            start.info["no_answer_threshold"] = 0.0
        return Spans(**vars(documents), targets=np.array(targets, np.int64))

    def loss(self, network: Transformer, batch: DocumentBatch, examples: Spans) -> Tensor:
        """Which of a window's tokens is the start, and which the end, are two classifications."""
        logits, layout = by_token(network, batch), Layout(examples.lengths(batch.chosen))
        logits = layout.pad(logits).where(layout.mask(logits.device)[..., None], -torch.inf)
        wanted = sent(examples.targets[batch.chosen], logits.device)
        return F.cross_entropy(logits, wanted, reduction="sum") / 2

    def measure(
        self, bundle: Bundle, examples: list[Example], usage: AnswerOptions, runtime: Runtime
    ) -> Measured:
        if usage.context or usage.context_file:
            raise OptionError("eval takes each question's context from DATA.")
        answerer = Answerer(bundle, usage, runtime)
        return _measured(examples, list(map(answerer.result, answerer.find(*_parts(examples)))))

    def findings(self, bundle: Bundle, measured: Measured, runtime: Runtime) -> Findings:
        return findings_of(measured.examples, measured.results)

    def closing_work(self, split: str, examples: Held) -> float:
        fits = split == "valid" and "no_answer_threshold" in examples.plan.info
        return examples.tokens * (1 + fits)

    def calibrate(self, bundle: Bundle, valid: Held, runtime: Runtime) -> Measured:
        references = _references(valid.examples)
        if "no_answer_threshold" not in bundle.info or references.count([]) < _ENOUGH_TO_FIT:
            return super().calibrate(bundle, valid, runtime)
        answerer = Answerer(bundle, AnswerOptions(), runtime)
        found = list(answerer.find(*_parts(valid.examples)))
        gains = [
            metrics.marks(each.spans[0].answer if each.spans else None, wanted)[1] - (not wanted)
            for each, wanted in zip(found, references, strict=True)
        ]
        doubts = np.array([each.doubt for each in found]).clip(max=100)
        answerer.threshold = metrics.best_threshold(doubts, np.array(gains))
        bundle.info["no_answer_threshold"] = answerer.threshold
        return _measured(valid.examples, list(map(answerer.result, found)))

    def with_files_read(self, usage: AnswerOptions, options: DataOptions) -> AnswerOptions:
        return replace(usage, context=_context(usage, options.encoding), context_file=None)

    def inputs(
        self, data: Data, options: DataOptions, usage: AnswerOptions, like: dict[str, Any]
    ) -> Inputs:
        if options.context_column and (usage.context or usage.context_file):
            raise OptionError("Pass --context-column or one context for all, not both.")
        return read_asked(data, options, like, _context(usage, options.encoding))

    def listed(self, items: Any, usage: AnswerOptions, like: dict[str, Any]) -> Inputs:
        if isinstance(items, list | tuple) and not any(isinstance(x, Mapping) for x in items):
            checked_texts(items)
        return self.inputs(items, DataOptions(), usage, like)

    def predict(
        self, bundle: Bundle, inputs: Inputs, usage: AnswerOptions, runtime: Runtime
    ) -> Iterator[Any]:
        self.check_model(bundle.network.config)
        answerer, contexts = Answerer(bundle, usage, runtime), inputs.pairs or []
        faults = dict.fromkeys(blank_faults(contexts, None), "the context is blank")
        faults |= dict.fromkeys(blank_faults(inputs.texts, None), "the question is blank")
        rows = inputs.usable(faults := faults | inputs.faults)
        long = np.array(rows, int)[answerer.cutter.too_long([inputs.texts[row] for row in rows])]
        limit = f"the question has over {answerer.cutter.longest_question} tokens"
        rows = inputs.usable(faults := faults | dict.fromkeys(long.tolist(), limit))
        found = answerer.find(
            [inputs.texts[row].strip() for row in rows], [contexts[row] for row in rows]
        )
        return around_faults(len(inputs.texts), faults, map(answerer.result, found))


def _context(usage: AnswerOptions, encoding: str | None) -> str | None:
    if usage.context_file is None:
        text = usage.context
    elif usage.context is None:
        text = TextFile(Source(usage.context_file), encoding).exactly()
    else:
        raise OptionError("Pass --context or --context-file, not both.")
    if text is not None and len(checked_texts([text])[0]) > MAX_CELL:
        raise DataError(f"The context has over {MAX_CELL:,} characters. Pass a part of it.")
    return text


def _measured(examples: list[Example], results: list[Answer]) -> Measured:
    scores = metrics.measure([each.answer for each in results], _references(examples))
    return Measured(examples, results, scores)


def _parts(examples: list[Example]) -> tuple[list[str], list[str]]:
    return [example.text for example in examples], [example.context for example in examples]


def _references(examples: list[Example]) -> list[list[str]]:
    return [[text for text, _ in example.answers] for example in examples]
