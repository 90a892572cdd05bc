"""Learning to complete prompts and to reply in chats. Only the reply's tokens count."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from headway.checkpoint.folder import Bundle
from headway.data.dataset import Dataset, Example
from headway.data.lessons import Lesson, Lessons
from headway.errors import ModelError, OptionError
from headway.options import TrainOptions
from headway.runtime import Runtime
from headway.tasks.findings import Case, Findings, excerpt, spread
from headway.tasks.finetuning import Start
from headway.tasks.supervised import Held, Measured
from headway.tasks.writing import bases, likelihood
from headway.tasks.writing.framing import Framing
from headway.tasks.writing.prompts import Generating, Prompter
from headway.tasks.writing.task import Writing, framing_of, target_lengths
from headway.text.chat import PLAIN_TEMPLATE, chat_for
from headway.text.tokenizer import Tokenizer

_DEFAULTS = {"chat": "HuggingFaceTB/SmolLM2-135M-Instruct", "prompt": "HuggingFaceTB/SmolLM2-135M"}
_LONGEST_WINDOW = 2048


class Complete(Generating, Writing):
    usual_operations = 8e8

    def choose(
        self,
        data: Dataset,
        examples: list[Example],
        options: TrainOptions,
        operations_left: float,
        runtime: Runtime,
    ) -> Start:
        chats = data.facts["unit"] == "chat"
        if chats and options.prefix:
            raise OptionError("--prefix has no use with chats. Give them a system message.")
        if options.base == "scratch":
            texts = [
                "\n".join(f"{m['role'].capitalize()}: {m['content']}" for m in x.text)
                if chats
                else x.text + x.answers[0]
                for x in examples
            ]
            start = bases.new_model(texts, len(examples), False, options, operations_left)
        else:
            name = options.base or _DEFAULTS[data.facts["unit"]]
            start = bases.pretrained(name, _LONGEST_WINDOW, options, runtime)
            prompts = [] if chats else [example.text for example in examples]
            start = bases.able_to_spell(start, prompts, _replies(examples), runtime)
        if chats and start.config.is_encoder_decoder:
            raise ModelError(f"Chats need a decoder as their --base, such as {_DEFAULTS['chat']}.")
        if chats and not (old := start.tokenizer).chat_template:
            start = replace(start, tokenizer=Tokenizer(old.core, old.special, PLAIN_TEMPLATE))
        before = start.stored.info if start.stored else {}
        inherits = options.prefix is None and not chats and before.get("task") == self.name
        prefix = before.get("prompt", {}).get("prefix") if inherits else options.prefix
        return replace(start, info={"prompt": {"prefix": prefix or "", "chat": chats}})

    def lessons(
        self, framing: Framing, examples: list[Example], window: int
    ) -> tuple[Lessons, int, int]:
        if isinstance(examples[0].text, str):
            return super().lessons(replace(framing, chat=False), examples, window)
        chat = chat_for(framing.tokenizer)
        whole = [Lesson(*pair, []) for example in examples for pair in chat.lessons(example.text)]
        lessons = Lessons.of(part for lesson in whole for part in _in_windows(lesson, window))
        return lessons, sum(len(lesson.ids) > window + 1 for lesson in whole), 0

    def shortened(
        self, framing: Framing, text: str, target: list[int], window: int
    ) -> Iterator[Lesson]:
        if framing.start_id is None:
            yield from _in_windows(framing.lesson(framing.prompts([text])[0], target), window)

    def decoding(self, start: Start, lessons: Lessons) -> None:
        longest = int(1.25 * target_lengths(lessons).max())
        start.generation.update(max_new_tokens=max(256, longest), do_sample=False)

    def measure(
        self, bundle: Bundle, examples: list[Example], usage: Any, runtime: Runtime
    ) -> Measured:
        """The end token counts as one byte."""
        generation = bundle.generation
        if bundle.network.config.is_encoder_decoder:
            generation = generation | {"decoder_start_token_id": bundle.decoder_start_id}
        own = bundle.info.get("prompt") if bundle.info.get("task", "generate") == "generate" else {}
        bundle = replace(bundle, info=bundle.info | {"prompt": own or {}}, generation=generation)
        if bundle.network.config.is_encoder_decoder:  # a decoder reads a long example in windows
            examples = self._fitting(bundle, examples, runtime)
        nats, tokens = self.nats(bundle, examples, runtime)
        size = sum(len(reply.encode()) + 1 for reply in _replies(examples))
        return Measured(examples, [], likelihood.likelihood_scores(nats, tokens, size))

    def _fitting(self, bundle: Bundle, examples: list[Example], runtime: Runtime) -> list[Example]:
        framing = framing_of(bundle.tokenizer, bundle.info, bundle.generation)
        window = bundle.info.get("window", bundle.network.config.max_len)
        kept = [each for each in examples if not self.lessons(framing, [each], window)[2]]
        if kept and (lost := len(examples) - len(kept)):
            runtime.note(f"Examples of over {window} tokens, which are not scored: {lost:,}.")
        return kept or examples  # which `nats` refuses

    def closing_work(self, split: str, examples: Held) -> float:
        prompts = likelihood.SAMPLES * examples.tokens / len(examples)
        return examples.tokens + prompts + likelihood.SAMPLING_WORK

    def findings(self, bundle: Bundle, measured: Measured, runtime: Runtime) -> Findings:
        examples, tokenizer = measured.examples, bundle.tokenizer
        shown = [examples[place] for place in spread(len(examples), likelihood.SAMPLES)]
        results = Prompter(bundle, likelihood.SAMPLING, runtime, [x.text for x in shown]).results()
        samples = [
            Case(*_last_exchange(example), x.text + " …" * (x.finish_reason == "length"))
            for example, x in zip(shown, results, strict=True)
        ]
        rows = tokenizer.encode_targets(_replies(examples))
        counts = np.bincount([token for ids in rows for token in (*ids, tokenizer.end_id)])
        return likelihood.findings_of(counts, measured.scores["bytes"], samples)


def _last_exchange(example: Example) -> tuple[str, str]:
    if isinstance(example.text, str):
        return excerpt(example.text), excerpt(example.answers[0])
    *_, (asked, reply) = (x for x in pairwise(example.text) if x[1]["role"] == "assistant")
    return excerpt(asked["content"]), excerpt(reply["content"])


def _replies(examples: list[Example]) -> list[str]:
    if isinstance(examples[0].text, str):
        return [reply for example in examples for reply in example.answers]
    return [m["content"] for x in examples for m in x.text[1:] if m["role"] == "assistant"]


def _in_windows(lesson: Lesson, window: int) -> Iterator[Lesson]:
    """From the end back, overlapping by half. Each token that counts does so in just one."""
    ids, counted, _ = lesson
    end = len(ids)
    while True:
        first = max(0, end - window - 1)
        own = first + 1 + (window // 2 if first else 0)
        if any(counted[own:end]):
            yield Lesson(ids[first:end], [False] * (own - first) + counted[own:end], [])
        if not first:
            return
        end = own
