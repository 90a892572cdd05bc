"""Summaries, of documents of any length."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any

import numpy as np

from headway.checkpoint.folder import Bundle
from headway.config import Config
from headway.data.batches import even_cuts
from headway.data.columns import remembered
from headway.data.dataset import Dataset, Example
from headway.data.inputs import Inputs, blank_faults, inputs_of, single
from headway.data.lessons import Lesson, Lessons
from headway.data.parallel import DOCUMENTS, read_summaries
from headway.data.table import read_table
from headway.decoding.generation import Generation, Generator
from headway.decoding.sampling import Sampling
from headway.errors import ModelError, OptionError
from headway.options import Data, DataOptions, DecodingOptions, LabelOptions, TrainOptions
from headway.runtime import Runtime
from headway.tasks.finetuning import Start
from headway.tasks.results import around_faults
from headway.tasks.writing import bases
from headway.tasks.writing.framing import Framing
from headway.tasks.writing.metrics import ROUGES, rouge
from headway.tasks.writing.task import Rewriting, target_lengths
from headway.text.sentences import sentences
from headway.text.tokenizer import Tokenizer

_DEFAULT = "google/flan-t5-small"
_LONGEST_WINDOW = 1024
_DOCUMENTS_AT_ONCE = 256
# For a decoder that has not been trained to summarize.
_UNTRAINED = {"max_new_tokens": 128, "do_sample": False}
_UNTRAINED_BASE = _UNTRAINED | {"no_repeat_ngram_size": 4, "min_new_tokens": 10}
_RARE = 0.05  # of the targets


class Summarize(Rewriting):
    name = "summarize"
    higher_is_better = {"loss": False} | dict.fromkeys(ROUGES, True)

    def read(
        self, data: Data, options: LabelOptions, like: dict[str, Any] | None = None
    ) -> Dataset:
        return read_summaries(data, options, like or {})

    def choose(
        self,
        data: Dataset,
        examples: list[Example],
        options: TrainOptions,
        operations_left: float,
        runtime: Runtime,
    ) -> Start:
        prompt: dict[str, Any] = {}
        if options.base == "scratch":
            texts = [text for x in examples for text in (x.text, x.answers[0])]
            start = bases.new_model(texts, len(examples), True, options, operations_left)
        else:
            start = bases.pretrained(options.base or _DEFAULT, _LONGEST_WINDOW, options, runtime)
            targets = [text for x in examples for text in x.answers]
            start = bases.able_to_spell(start, [x.text for x in examples], targets, runtime)
            assert start.stored is not None
            prompt = _way_to_ask(start.stored.info, start.config, start.tokenizer)[0]
        if options.prefix is not None:
            prompt = prompt | {"prefix": options.prefix}
        return replace(start, info={"prompt": prompt})

    def shortened(
        self, framing: Framing, text: str, target: list[int], window: int
    ) -> Iterator[Lesson]:
        """The sentences that share most with the summary, in their order."""
        room = framing.room(window, len(target))
        if room < 8 or len(target) >= window:
            return
        pieces, wanted = _pieces(text, framing, room), set(target)
        rows = framing.tokenizer.encode(pieces)
        shares = [len(wanted.intersection(ids)) / (len(ids) + 10) for ids in rows]
        order = np.argsort(shares, kind="stable")[::-1]
        kept = order[np.cumsum([len(rows[place]) + 1 for place in order]) <= room + 1]
        while len(kept):  # joined, they may have a few more tokens
            (prompt,) = framing.prompts(["".join(pieces[place] for place in sorted(kept)).strip()])
            lesson = framing.lesson(prompt, target)
            if max(len(lesson.ids) - 1, len(lesson.source)) <= window:
                yield lesson
                return
            kept = kept[:-1]

    def decoding(self, start: Start, lessons: Lessons) -> None:
        longest = int(1.25 * target_lengths(lessons).max()) + 1
        if not start.config.is_encoder_decoder:  # a ban on repeats would forbid quoting the text
            start.generation["max_new_tokens"] = min(longest, start.window // 2)
            return
        targets = [lessons.ids[a:b].tolist() for a, b in islice(pairwise(lessons.offsets), 1000)]
        sizes = (n for n in range(3, 17) if np.mean([_repeats(x, n) for x in targets]) < _RARE)
        settings = {"num_beams": 4, "no_repeat_ngram_size": next(sizes, 0)}
        start.generation.update(settings, max_new_tokens=min(longest, start.window - 1))

    def compare(self, texts: list[str], references: list[list[str]]) -> dict[str, Any]:
        return rouge(texts, references)

    def trivially(self, examples: list[Example]) -> tuple[str, list[str]]:
        size = round(np.mean([len(example.answers[0]) for example in examples]))
        return f"the document's first {size:,} characters", [x.text[:size] for x in examples]

    def suits(self, bundle: Bundle) -> bool:
        return "languages" not in bundle.info

    def inputs(self, data: Data, options: DataOptions, usage: Any, like: dict[str, Any]) -> Inputs:
        table = read_table(data, options, [*remembered(like), *DOCUMENTS], usual_unit="file")
        return inputs_of(table, options, single(like), DOCUMENTS)

    def rewrite(
        self, bundle: Bundle, inputs: Inputs, usage: DecodingOptions, runtime: Runtime
    ) -> tuple[Iterator[Any], Sampling]:
        self.check_model(config := bundle.network.config)
        if not self.suits(bundle) and usage.prefix is None:
            raise ModelError(f"This model translates. To summarize, use one such as {_DEFAULT}.")
        prompt, preset = _way_to_ask(bundle.info, config, bundle.tokenizer)
        if not config.is_encoder_decoder and preset:
            preset = preset | {"max_new_tokens": min(preset["max_new_tokens"], config.max_len // 2)}
        generator = Generator(bundle, usage, runtime, preset)
        prompt = prompt if usage.prefix is None else prompt | {"prefix": usage.prefix}
        framing = Framing(bundle.tokenizer, generator.start_id, **prompt)
        window = bundle.info.get("window", min(config.max_len, 2 * _LONGEST_WINDOW))
        if (room := framing.room(window, generator.settings.max_new_tokens)) < 8:
            raise OptionError("No room is left for the text. Shorten --prefix or --max-new-tokens.")
        faults = blank_faults(inputs.texts, None) | inputs.faults
        texts = [inputs.texts[row].replace("\r\n", "\n").strip() for row in inputs.usable(faults)]
        summarizer = _Summarizer(framing, generator, room)
        results = (
            result
            for first in range(0, len(texts), _DOCUMENTS_AT_ONCE)
            for result in summarizer.results(texts[first : first + _DOCUMENTS_AT_ONCE])
        )
        return around_faults(len(inputs.texts), faults, results), generator.settings


def _way_to_ask(
    info: dict[str, Any], config: Config, tokenizer: Tokenizer
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Fields of `Framing`, and decoding settings."""
    if "prompt" in info and info.get("task", "summarize") == "summarize":
        return info["prompt"], {}
    if config.is_encoder_decoder:
        preset = info.get("presets", {}).get("summarization", {})
        return {"prefix": preset.get("prefix", "")}, preset
    if tokenizer.chat_template:
        return {"prefix": "Summarize this text.\n\n", "chat": True}, _UNTRAINED
    return {"suffix": "\nTL;DR:"}, _UNTRAINED_BASE


def _repeats(ids: list[int], size: int) -> bool:
    runs = [tuple(ids[first : first + size]) for first in range(len(ids) - size + 1)]
    return len(set(runs)) < len(runs)


def _pieces(text: str, framing: Framing, room: int) -> list[str]:
    """Sentences, each with the spacing before it. None takes more than a quarter of the room."""
    found, gaps = sentences(text)
    found = [gap + sentence for gap, sentence in zip(gaps, [*found, ""], strict=True)]
    parts = framing.fitted(list(filter(str.strip, found)), max(2, room // 4))
    return [" " * bool(place) + part for each in parts for place, part in enumerate(each)]


class _Summarizer:
    """A long document is cut into even parts, whose summaries share the final one equally.

    Summarizing those summaries as one text would favour the first, as models favour a text's start.
    """

    def __init__(self, framing: Framing, generator: Generator, room: int) -> None:
        self.framing, self.generator, self.room = framing, generator, room

    def results(self, texts: list[str]) -> Iterator[Generation]:
        lengths = self.framing.lengths(texts)
        parts = [
            [x] if n <= self.room else self._parts(x) for x, n in zip(texts, lengths, strict=True)
        ]
        found = self._summaries([part for each in parts for part in each])
        for each in parts:
            summaries = list(islice(found, len(each)))
            yield summaries[0] if len(each) == 1 else self._combined(summaries)

    def _summaries(self, texts: list[str]) -> Iterator[Generation]:
        # All are written before any is used, as combining needs the generator too.
        found = list(self.generator.results(self.framing.prompts(texts)))
        for result in found:
            for each in result, *result.n_best:
                each.text = each.text.strip()  # type: ignore[attr-defined]
        return iter(found)

    def _parts(self, text: str) -> list[str]:
        pieces = _pieces(text, self.framing, self.room)
        sizes = np.array(self.framing.lengths(pieces)) + 1
        count = -(-int(sizes.sum()) // self.room)
        while True:
            cuts = even_cuts(sizes, int(sizes.sum()) // count or 1)
            if np.add.reduceat(sizes, cuts[:-1]).max() <= self.room or count >= len(pieces):
                return ["".join(pieces[a:b]).strip() for a, b in pairwise(cuts)]
            count += 1 + count // 20

    def _combined(self, summaries: list[Generation]) -> Generation:
        limit = self.generator.settings.max_new_tokens
        while not (kept := self._shares(summaries, limit)):
            if len(summaries) <= 2:
                halves = [self._start_of(each.text, limit // 2) for each in summaries]
                return self._result(halves, "length")
            # Too many for each to have a sentence, so neighbours are summarized together.
            longest = max(self.framing.lengths([each.text for each in summaries])) + 1
            size = min(max(2, self.room // longest), -(-len(summaries) // 2))
            texts = [self._start_of(each.text, self.room // size - 1) for each in summaries]
            groups = np.array_split(np.arange(len(texts)), -(-len(texts) // size))
            summaries = list(self._summaries([" ".join(texts[i] for i in each) for each in groups]))
        return kept

    def _shares(self, summaries: list[Generation], limit: int) -> Generation | None:
        """As many sentences of each as fit, taken in turns. None if not even one of each does."""
        split = [sentences(each.text)[0] for each in summaries]
        found = None
        for count in range(1, max(1, *map(len, split)) + 1):
            parts = zip(summaries, split, strict=True)
            cut_off = any(x.finish_reason == "length" and len(own) <= count for x, own in parts)
            texts = [" ".join(own[:count]) for own in split]
            if (result := self._result(texts, "length" if cut_off else "stop")).tokens > limit:
                break
            found = result
        return found

    def _start_of(self, text: str, tokens: int) -> str:
        tokenizer = self.framing.tokenizer
        return tokenizer.decode(tokenizer.encode([text])[0][:tokens]).strip()

    def _result(self, texts: list[str], finish_reason: str) -> Generation:
        text = " ".join(filter(None, texts))
        return Generation(text, self.framing.lengths([text])[0], finish_reason)
