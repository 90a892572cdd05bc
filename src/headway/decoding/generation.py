"""Prompts to continuations, whole or piece by piece."""

import random
from collections import deque
from collections.abc import Generator as Yielding
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

import torch

from headway.checkpoint.folder import Bundle
from headway.config import Config
from headway.decoding.loop import MAX_ROWS, Decoder, Loop, shared_loop
from headway.decoding.pieces import TextStream
from headway.decoding.sampling import Sampling
from headway.decoding.sequence import Sequence
from headway.engine import Inference
from headway.errors import ModelError
from headway.options import DecodingOptions
from headway.runtime import Runtime

SPARE_TOKENS = 10
_KINDS = {"labels": "a classifier", "tags": "a tagger", "span": "for answering questions"}


@dataclass
class NextToken:
    token: str
    probability: float


@dataclass
class Alternative:
    text: str
    log_odds: float  # as beam search ranks it: over the length to the power of the penalty


@dataclass
class Generation:
    text: str = ""  # the continuation, without the prompt
    tokens: int = 0
    finish_reason: str = "length"  # or "stop": the end token or a stop string came
    next_tokens: list[NextToken] = field(default_factory=list)
    n_best: list[Alternative] = field(default_factory=list)
    error: str | None = None  # why an item of a list has no result


def check_can_generate(config: Config) -> None:
    if config.head != "vocabulary":
        raise ModelError(
            f"This model is {_KINDS.get(config.head, 'an encoder')}, and cannot write. "
            "To generate, use a language model such as gpt2 or google/flan-t5-small."
        )


class Generator:
    """A prompt is what a decoder goes on from, or what an encoder-decoder's encoder reads."""

    def __init__(
        self,
        bundle: Bundle,
        options: DecodingOptions,
        runtime: Runtime,
        preset: dict[str, Any] | None = None,  # outranks the model's stored settings
    ) -> None:
        check_can_generate(config := bundle.network.config)
        self.tokenizer, self.options = bundle.tokenizer, options
        self.start_id = bundle.decoder_start_id if config.is_encoder_decoder else None
        self.start = None if self.start_id is None else [self.start_id]
        most = config.max_len - 1 if self.start else None
        settings = Sampling.of(options, bundle.generation | (preset or {}), most)
        ends = tuple({*settings.eos_token_id, self.tokenizer.end_id})
        self.settings = replace(settings, eos_token_id=ends)
        self.stops = options.stop or []
        self.growth = (preset or {}).get("growth")  # the most tokens to write for each one read
        self.network, self.runtime = bundle.network, runtime
        self.slides = True  # past a full context, by forgetting its older half
        self._has_met_unknown = False

    @cached_property
    def loop(self) -> Loop:
        return shared_loop.get() or Decoder(self.network, self.runtime)

    def stream(self, prompt: list[int]) -> Yielding[str, None, Generation]:
        """Returns the result, less the text that it has given out."""
        stream = self._start(prompt, eager=True)
        while not stream.is_whole or stream.pieces:
            self.loop.wait_until(lambda: stream.is_whole or bool(stream.pieces))
            if stream.pieces:
                yield stream.pieces.popleft()
        return self._result(stream)

    def tokens(self, prompt: list[int]) -> list[int]:
        stream = self._start(prompt)
        self.loop.wait_until(lambda: stream.is_whole)
        return stream.sequence.generated

    def results(self, prompts: Iterable[list[int]]) -> Iterator[Generation]:
        """In order. Prompts join the batch as others leave."""
        streams: deque[TextStream] = deque()
        coming, waiting = iter(prompts), self.loop.waiting
        while True:
            streams += map(self._start, islice(coming, max(0, MAX_ROWS - len(waiting))))
            if not streams:
                return
            before = len(waiting)
            self.loop.wait_until(lambda: streams[0].is_whole or len(waiting) < before)  # noqa: B023
            while streams and streams[0].is_whole:
                yield self._result(streams.popleft())

    def _result(self, stream: TextStream) -> Generation:
        sequence, text = stream.sequence, "".join(stream.pieces)
        counted = len(sequence.generated), str(sequence.finish_reason)
        return Generation(text, *counted, n_best=self._n_best(sequence))

    def _start(self, prompt: list[int], eager: bool = False) -> TextStream:
        if self.tokenizer.unknown_id in prompt and not self._has_met_unknown:
            self._has_met_unknown = True
            self.runtime.note(
                "An input has text outside the model's vocabulary, which it reads as [UNK]."
            )
        draws, source = random.Random(self.options.seed), prompt if self.start else None
        sequence = Sequence(self.start or prompt, self.settings, draws, source)
        if self.growth and not (self.options.max_new_tokens or self.options.min_new_tokens):
            sequence.limit = self.growth * len(prompt) + SPARE_TOKENS
        if not (self.slides or self.start):
            sequence.limit = min(sequence.limit, self.network.config.max_len + 1 - len(prompt))
        stream = TextStream(sequence, self.tokenizer, self.stops, eager)
        sequence.after_step = stream.collect
        self.loop.waiting.append(sequence)
        return stream

    def _n_best(self, sequence: Sequence) -> list[Alternative]:
        found = []
        for score, tokens, _ in sequence.finished[: self.options.n_best or 0]:
            whole = TextStream(replace(sequence, generated=tokens), self.tokenizer, self.stops)
            found.append(Alternative(whole.read(), score))
        return found

    @torch.inference_mode()
    def likeliest(self, prompts: list[list[int]], count: int) -> list[Generation]:
        rows, sources = ([self.start] * len(prompts), prompts) if self.start else (prompts, None)
        decoder = Decoder(self.network, self.runtime)
        with Inference(self.network, self.runtime, sum(map(len, prompts))).active():
            odds = decoder.next_logits(rows, None, sources).softmax(dim=-1)
        top = odds[:, : len(self.tokenizer)].topk(min(count, len(self.tokenizer)))
        return [
            Generation(
                next_tokens=[
                    NextToken(self.tokenizer.spell(token), probability)
                    for token, probability in zip(tokens, probabilities, strict=True)
                ]
            )
            for tokens, probabilities in zip(top.indices.tolist(), top.values.tolist(), strict=True)
        ]
