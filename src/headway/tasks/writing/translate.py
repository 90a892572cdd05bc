"""Translation, sentence by sentence."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from headway.checkpoint.folder import Bundle
from headway.data.columns import Finder, remembered
from headway.data.dataset import Dataset, Example
from headway.data.inputs import Inputs, inputs_of, single
from headway.data.lessons import Lessons
from headway.data.parallel import (
    KNOWN_TO_TRANSLATE,
    SOURCES,
    in_language,
    read_translations,
    with_languages_apart,
)
from headway.data.table import read_table
from headway.decoding.generation import SPARE_TOKENS, Alternative, Generation, Generator
from headway.decoding.sampling import Sampling
from headway.errors import DataError, OptionError
from headway.options import (
    Data,
    DataOptions,
    EvalOptions,
    LabelOptions,
    TrainOptions,
    TranslateOptions,
)
from headway.runtime import Runtime
from headway.tasks.findings import Scored
from headway.tasks.finetuning import Start
from headway.tasks.results import around_faults
from headway.tasks.writing import bases
from headway.tasks.writing.directions import direction_for, directions
from headway.tasks.writing.framing import Framing
from headway.tasks.writing.metrics import bleu_and_chrf
from headway.tasks.writing.task import Rewriting, target_lengths
from headway.text.language import language_of
from headway.text.sentences import is_wrapped, joined_lines, rewrap, sentences, unwrap, woven

_T5, _T5_KNOWS = "google-t5/t5-small", [["en", "de"], ["en", "fr"], ["en", "ro"]]
_ENOUGH_FOR_SCRATCH = 20_000  # pairs
_LONGEST_WINDOW = 512
_TEXTS_AT_ONCE = 1024


class Translate(Rewriting):
    name = "translate"
    reads = frozenset({"prefix", "source_lang", "target_lang"})
    higher_is_better = {"loss": False, "bleu": True, "chrf": True}  # noqa: RUF012
    usual_operations = 3e7

    def read(
        self, data: Data, options: LabelOptions, like: dict[str, Any] | None = None
    ) -> Dataset:
        return read_translations(data, options, like or {})

    def choose(
        self,
        data: Dataset,
        examples: list[Example],
        options: TrainOptions,
        operations_left: float,
        runtime: Runtime,
    ) -> Start:
        sides = [x.text for x in examples], [text for x in examples for text in x.answers]
        named = data.facts["languages"]
        languages = [code or language_of(side) for code, side in zip(named, sides, strict=True)]
        shaped = options.style or options.tokenizer or options.layers or options.width
        few = len(data.examples) < _ENOUGH_FOR_SCRATCH or options.freeze or options.lora
        base = options.base or (_T5 if few and languages in _T5_KNOWS and not shaped else "scratch")
        prompt = {"prefix": options.prefix or ""}
        if base == "scratch":
            texts = [text for x in examples for text in (x.text, x.answers[0])]
            start = bases.new_model(texts, len(examples), True, options, operations_left)
        else:
            start = bases.pretrained(
                base, _LONGEST_WINDOW, options, runtime, "the default for few pairs"
            )
            start = bases.able_to_spell(start, *sides, runtime)
            assert start.stored is not None
            known = directions(start.stored.info, start.config, start.tokenizer)
            if presets := start.stored.info.get("presets"):  # those of the base's own base
                known += directions({"presets": presets}, start.config, start.tokenizer)
            same = [way for way in known if way.serves(*languages)]
            if same and options.prefix is None:
                prompt["prefix"] = same[0].prefix
            if not start.config.is_encoder_decoder:
                prompt["suffix"] = " ="  # as GPT-2's authors asked it to translate
        guessed = ". If that is wrong, pass --source-lang and --target-lang." * (not all(named))
        runtime.note(f"Languages: {' to '.join(languages)}{guessed}")
        return replace(start, info={"prompt": prompt, "languages": languages})

    def decoding(self, start: Start, lessons: Lessons) -> None:
        written = target_lengths(lessons)
        read = np.diff(lessons.source_offsets) + np.diff(lessons.offsets) - written
        start.info["growth"] = round(max(2.0, float(((written - SPARE_TOKENS) / read).max())), 2)
        most = start.window - 1 if start.config.is_encoder_decoder else start.window // 2
        start.generation.update(num_beams=4, max_new_tokens=max(most, int(written.max())))

    def compare(self, texts: list[str], references: list[list[str]]) -> dict[str, Any]:
        return bleu_and_chrf(texts, references)

    def trivially(self, examples: list[Example]) -> tuple[str, list[str]]:
        return "a copy of the source", [example.text for example in examples]

    def suits(self, bundle: Bundle) -> bool:
        return bool(directions(bundle.info, bundle.network.config, bundle.tokenizer))

    def evaluate(
        self,
        bundle: Bundle,
        data: Data,
        options: LabelOptions,
        usage: TranslateOptions,
        output: EvalOptions,
        runtime: Runtime,
    ) -> Scored:
        """The data may name its languages, which the model must then know."""
        self.check_model(config := bundle.network.config)
        like = bundle.info["data"] | {"languages": bundle.info.get("languages")}
        source = self.read(data, options, like)
        first, second = source.facts["languages"]
        if any(
            way.source or way.target for way in directions(bundle.info, config, bundle.tokenizer)
        ):
            usage = replace(usage, source_lang=first, target_lang=second)
        return self.evaluate_read(bundle, source, usage, output, runtime)

    def inputs(
        self, data: Data, options: DataOptions, usage: TranslateOptions, like: dict[str, Any]
    ) -> Inputs:
        table = read_table(data, options, [*remembered(like), *KNOWN_TO_TRANSLATE])
        apart = with_languages_apart(table)
        if not options.text and (named := in_language(Finder(apart, None), usage.source_lang)):
            options = replace(options, text=[apart.name_of(named[0])])
        table.is_plain &= not options.unit  # whoever asks for lines gets each on its own
        return replace(inputs_of(apart, options, single(like), SOURCES), table=table)

    def rewrite(
        self, bundle: Bundle, inputs: Inputs, usage: TranslateOptions, runtime: Runtime
    ) -> tuple[Iterator[Any], Sampling]:
        self.check_model(bundle.network.config)
        way = direction_for(bundle, usage)
        generator = Generator(bundle, usage, runtime, way.preset)
        prefix = way.prefix if usage.prefix is None else usage.prefix
        framing = Framing(bundle.tokenizer, generator.start_id, prefix, way.suffix)
        window = bundle.info.get("window", bundle.network.config.max_len)
        room = framing.room(window, window // 2)
        if room < 2:
            raise OptionError("The prefix leaves no room for text. Use a shorter one.")
        if not usage.no_split:  # a translation may be longer than its source, and must fit too
            room = max(2, min(room, window // 2))
        language = way.source or usage.source_lang
        if usage.target_lang and not way.target and usage.prefix is None:
            raise OptionError(
                "This model does not say which language it writes, so --target-lang can neither "
                "be checked nor passed on. Leave it out."
            )
        texts = [inputs.texts[row] for row in inputs.usable(inputs.faults)]
        runs = [[text] for text in texts]
        if inputs.table.is_plain and not usage.no_split and is_wrapped(texts):
            runtime.note(
                "The text looks hard-wrapped, so paragraphs are translated whole. "
                "To translate each line on its own, pass --unit line."
            )
            runs = list(joined_lines(texts))

        def results() -> Iterator[Generation]:
            for first in range(0, len(runs), _TEXTS_AT_ONCE):
                part = runs[first : first + _TEXTS_AT_ONCE]
                cut = [_cut(unwrap(run), framing, room, language, usage.no_split) for run in part]
                prompts = framing.prompts([piece for pieces, _ in cut for piece in pieces])
                found = generator.results(prompts)
                for run, (pieces, gaps) in zip(part, cut, strict=True):
                    yield from _by_line(_joined(list(islice(found, len(pieces))), gaps), len(run))

        return around_faults(len(inputs.texts), inputs.faults, results()), generator.settings


def _cut(
    text: str, framing: Framing, room: int, language: str | None, whole: bool
) -> tuple[list[str], list[str]]:
    """As `sentences`, with any sentence that is too long in pieces."""
    if whole:
        if (length := framing.lengths([text])[0]) > room:
            raise DataError(
                f"A text has {length:,} tokens, and the model reads {room}. Leave out --no-split."
            )
        return ([text], ["", ""]) if text.strip() else ([], [""])
    found, gaps = sentences(text, language)
    if all(len(sentence.encode()) < room for sentence in found):
        return found, gaps
    pieces, between = [], gaps[:1]
    for parts, gap in zip(framing.fitted(found, room), gaps[1:], strict=True):
        pieces += parts
        between += [" "] * (len(parts) - 1) + [gap]
    return pieces, between


def _joined(parts: list[Generation], gaps: list[str]) -> Generation:
    """The n-th best of a text has the n-th best of each of its sentences."""
    cut_off = any(part.finish_reason == "length" for part in parts)
    text = woven([_one_line(part.text) for part in parts], gaps)
    result = Generation(text, sum(part.tokens for part in parts), "length" if cut_off else "stop")
    for row in zip(*(part.n_best for part in parts), strict=False):
        text = woven([_one_line(each.text) for each in row], gaps)
        result.n_best.append(Alternative(text, sum(each.log_odds for each in row) / len(row)))
    return result


def _one_line(text: str) -> str:
    return re.sub(r"\s*\n\s*", " ", text.strip())


def _by_line(result: Generation, lines: int) -> Iterator[Generation]:
    """A wrapped paragraph's translation is spread over its lines; the first has the count."""
    if lines == 1:
        yield result
        return
    first, *others = rewrap(result.text, lines)
    yield replace(result, text=first)
    yield from (Generation(line, 0, result.finish_reason) for line in others)
