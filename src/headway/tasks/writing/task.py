"""Learning to write a target for each input, with an encoder-decoder or a decoder alone."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from torch import Tensor

from headway.checkpoint.folder import Bundle
from headway.config import Config
from headway.data.dataset import Example
from headway.data.inputs import Inputs
from headway.data.lessons import Lesson, LessonBatch, Lessons
from headway.decoding.generation import Generation, check_can_generate
from headway.decoding.sampling import Sampling
from headway.errors import DataError
from headway.nn import Transformer
from headway.options import TrainOptions
from headway.runtime import Runtime
from headway.tasks import finetuning, sizing
from headway.tasks.base import Recipe, Scores
from headway.tasks.findings import Case, Findings, excerpt, spread
from headway.tasks.finetuning import Start
from headway.tasks.recipe import given, plan_recipe
from headway.tasks.supervised import Held, Measured, Supervised
from headway.tasks.writing.framing import Framing
from headway.text.spelling import unspellable
from headway.text.tokenizer import Tokenizer

_EXAMPLES_AT_ONCE = 4096
_MOST_DECODED = 500  # of the validation examples
_DECODING_COST = 10  # of writing a token with beams, against scoring one


def framing_of(tokenizer: Tokenizer, info: dict[str, Any], generation: dict[str, Any]) -> Framing:
    return Framing(tokenizer, generation.get("decoder_start_token_id"), **info["prompt"])


class Writing(Supervised):
    result = Generation
    encoded = Lessons
    smoothing = 0.0  # of the labels

    def check_model(self, config: Config) -> None:
        check_can_generate(config)

    def shortened(
        self, framing: Framing, text: str, target: list[int], window: int
    ) -> Iterator[Lesson]:
        """What can be learned from an example that does not fit the window."""
        yield from ()

    def decoding(self, start: Start, lessons: Lessons) -> None:
        """Enter the default settings that the data suggests."""

    def lessons(
        self, framing: Framing, examples: list[Example], window: int
    ) -> tuple[Lessons, int, int]:
        """With the counts of targets that had to be shortened, and that were left out."""
        short = lost = 0

        def each() -> Iterator[Lesson]:
            nonlocal short, lost
            for first in range(0, len(examples), _EXAMPLES_AT_ONCE):
                part = examples[first : first + _EXAMPLES_AT_ONCE]
                targets = iter(framing.targets([text for x in part for text in x.answers]))
                for example, prompt in zip(
                    part, framing.prompts([x.text for x in part]), strict=True
                ):
                    for _, target in zip(example.answers, targets, strict=False):
                        found = [whole := framing.lesson(prompt, target)]
                        if max(len(whole.ids) - 1, len(whole.source)) > window:
                            found = list(self.shortened(framing, example.text, target, window))
                            short += bool(found)
                        lost += not found
                        yield from found

        return Lessons.of(each()), short, lost

    def encode(self, start: Start, examples: list[Example], runtime: Runtime) -> Lessons:
        framing = framing_of(start.tokenizer, start.info, start.generation)
        if start.stored and start.tokenizer.unknown_id is not None:
            examples = _spellable(examples, start.tokenizer, runtime)
        lessons, short, lost = self.lessons(framing, examples, start.window)
        if not len(lessons):
            raise DataError(f"No example fits in {start.window} tokens. Raise --context-length.")
        if short:
            runtime.note(
                f"Examples of over {start.window} tokens, which are fitted to that: {short:,}."
            )
        if lost:
            runtime.note(f"Examples left out, as they have over {start.window} tokens: {lost:,}.")
        if framing.end_id != start.tokenizer.end_id:
            start.generation["eos_token_id"] = [framing.end_id, start.tokenizer.end_id]
        self.decoding(start, lessons)
        return lessons

    def recipe(
        self, options: TrainOptions, start: Start, train: Lessons, valid: Held | None, left: float
    ) -> Recipe:
        framing = framing_of(start.tokenizer, start.info, start.generation)
        if valid and not any(self.lessons(framing, [x], start.window)[0] for x in valid.examples):
            raise DataError(
                f"No validation example fits in {start.window} tokens. Raise --context-length."
            )
        if start.stored:
            share = train.targets / train.tokens
            return finetuning.plan_recipe(options, start, train, valid, left, "loss", share)
        tokens = sizing.budget(options, start.config, train.tokens, len(train), left)
        recipe = plan_recipe(options, start.config, tokens, train, valid)
        if start.config.is_encoder_decoder and train.tokens > 2000:
            epochs = recipe.expected_steps * recipe.batch_size / len(train)
            usual = round(min(0.3, 0.07 * math.log2(max(1, epochs / 2))), 2)
            recipe = replace(recipe, dropout=given(options.dropout, usual))
        return recipe

    def loss(self, network: Transformer, batch: LessonBatch, examples: object) -> Tensor:
        hidden = network.hidden_states(batch.tokens, source=batch.source)
        return network.head.loss(hidden.index_select(0, batch.places), batch.labels, self.smoothing)

    def nats(self, bundle: Bundle, examples: list[Example], runtime: Runtime) -> tuple[float, int]:
        """The summed loss of the targets' tokens, and their count."""
        framing = framing_of(bundle.tokenizer, bundle.info, bundle.generation)
        window = bundle.info.get("window", bundle.network.config.max_len)
        lessons, _, lost = self.lessons(framing, examples, window)
        if not len(lessons):
            raise DataError(f"No example to score fits in {window} tokens.")
        if lost:
            runtime.note(f"Examples of over {window} tokens, which the loss leaves out: {lost:,}.")
        return self.total_loss(bundle.network, lessons, runtime), lessons.targets


class Rewriting(Writing):
    """A task whose output is compared with references."""

    reads = frozenset({"prefix"})
    smoothing = 0.1

    @abstractmethod
    def rewrite(
        self, bundle: Bundle, inputs: Inputs, usage: Any, runtime: Runtime
    ) -> tuple[Iterator[Any], Sampling]:
        """A result for each row, and the settings that they are decoded with."""

    @abstractmethod
    def compare(self, texts: list[str], references: list[list[str]]) -> dict[str, Any]: ...

    @abstractmethod
    def trivially(self, examples: list[Example]) -> tuple[str, list[str]]:
        """A way to do the task with no model, and what that gives for each."""

    def predict(
        self, bundle: Bundle, inputs: Inputs, usage: Any, runtime: Runtime
    ) -> Iterator[Any]:
        return self.rewrite(bundle, inputs, usage, runtime)[0]

    def measure(
        self, bundle: Bundle, examples: list[Example], usage: Any, runtime: Runtime
    ) -> Measured:
        def results_for(texts: list[str]) -> list[Generation]:
            return list(self.predict(bundle, Inputs.of(texts), usage, runtime))

        _, settings = self.rewrite(bundle, Inputs.of([]), usage, runtime)
        results = list(runtime.team.shared([example.text for example in examples], results_for))
        scores = self.compare([each.text for each in results], [each.answers for each in examples])
        of_tokens = "_token_id", "suppress_tokens"
        shown = {k: v for k, v in asdict(settings).items() if not k.endswith(of_tokens)}
        cut_off = sum(each.finish_reason == "length" for each in results)
        return Measured(examples, results, scores | {"cut_off": cut_off, "decoding": shown})

    def findings(self, bundle: Bundle, measured: Measured, runtime: Runtime) -> Findings:
        examples, results, _ = measured
        way, texts = self.trivially(examples)
        samples = [
            Case(
                excerpt(examples[n].text), excerpt(examples[n].answers[0]), excerpt(results[n].text)
            )
            for n in spread(len(examples))
        ]
        return Findings(way, self.compare(texts, [x.answers for x in examples]), samples=samples)

    def score(self, network: Transformer, examples: Held, runtime: Runtime) -> Scores:
        total, count = self.nats(examples.bundle(network), examples.examples, runtime)
        if examples.plan.recipe.best_by == "loss":  # which costs far less than decoding
            return {"loss": total / count}
        return {"loss": total / count} | super().score(network, _decoded(examples), runtime)

    def closing_work(self, split: str, examples: Held) -> float:
        decoded = _decoded(examples) if split == "valid" else examples
        targets = examples.plan.tokenizer.encode_targets([x.answers[0] for x in decoded.examples])
        written = sum(map(len, targets)) + len(targets)
        again = 1 + (split == "valid" and examples.plan.recipe.best_by != "loss")
        return 2 * examples.tokens + again * (decoded.tokens + _DECODING_COST * written)

    def calibrate(self, bundle: Bundle, valid: Held, runtime: Runtime) -> Measured:
        decoded = _decoded(valid).examples
        scores = {"loss": bundle.info["metrics"]["validation"]["loss"], "examples": len(decoded)}
        measured = self.measure_plainly(bundle, decoded, runtime)
        return measured._replace(scores=scores | measured.scores)


def _spellable(examples: list[Example], tokenizer: Tokenizer, runtime: Runtime) -> list[Example]:
    """The others would teach the model to write its unknown token."""
    missing = unspellable(tokenizer, {x for each in examples for x in "".join(each.answers)})
    kept = [each for each in examples if all(map(missing.isdisjoint, each.answers))]
    if lost := len(examples) - len(kept):
        runtime.note(f"Examples left out, for a character that the base cannot write: {lost:,}.")
    return kept


def _decoded(valid: Held) -> Held:
    """An evenly spread share, which takes little time beside the training."""
    recipe = valid.plan.recipe
    most = int(np.clip(recipe.expected_steps * recipe.batch_size / 50, 20, _MOST_DECODED))
    return Held([valid.examples[place] for place in spread(len(valid), most)], valid.plan)


def target_lengths(lessons: Lessons) -> np.ndarray:
    return np.add.reduceat(lessons.counted, lessons.offsets[:-1], dtype=np.int64)
