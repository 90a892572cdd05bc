"""Prompts to continuations, whole or piece by piece."""

import random
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import torch

from headway.checkpoint.folder import Bundle
from headway.config import Config
from headway.decoding.loop import MAX_ROWS, Decoder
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
        self.decoder = Decoder(bundle.network, runtime)
        self._has_met_unknown = False

    def stream(self, prompt: list[int]) -> Iterator[str]:
        stream = self._start(prompt)
        while not stream.sequence.finish_reason:
            self.decoder.step()
            if piece := stream.read():
                yield piece

    def results(self, prompts: Iterable[list[int]]) -> Iterator[Generation]:
        """In order. Prompts join the batch as others leave."""
        streams: deque[TextStream] = deque()
        pieces: dict[Sequence, tuple[TextStream, list[str]]] = {}
        coming = iter(prompts)
        while True:
            for ids in islice(coming, max(0, MAX_ROWS - len(self.decoder.waiting))):
                streams.append(stream := self._start(ids))
                pieces[stream.sequence] = stream, []
            if not streams:
                return
            for sequence in self.decoder.step():
                if self.stops or sequence.finish_reason:  # else no need to decode yet
                    stream, text = pieces[sequence]
                    text.append(stream.read())
            while streams and (reason := (sequence := streams[0].sequence).finish_reason):
                streams.popleft()
                result = Generation(
                    "".join(pieces.pop(sequence)[1]), len(sequence.generated), reason
                )
                result.n_best = self._n_best(sequence)
                yield result

    def _start(self, prompt: list[int]) -> TextStream:
        if self.tokenizer.unknown_id in prompt and not self._has_met_unknown:
            self._has_met_unknown = True
            self.decoder.runtime.note(
                "An input has text outside the model's vocabulary, which it reads as [UNK]."
            )
        draws, source = random.Random(self.options.seed), prompt if self.start else None
        sequence = Sequence(self.start or prompt, self.settings, draws, source)
        if self.growth and not (self.options.max_new_tokens or self.options.min_new_tokens):
            sequence.limit = self.growth * len(prompt) + SPARE_TOKENS
        self.decoder.waiting.append(sequence)
        return TextStream(sequence, self.tokenizer, self.stops)

    def _n_best(self, sequence: Sequence) -> list[Alternative]:
        found = []
        for score, tokens, _ in sequence.finished[: self.options.n_best or 0]:
            whole = TextStream(replace(sequence, generated=tokens), self.tokenizer, self.stops)
            found.append(Alternative(whole.read(), score))
        return found

    @torch.inference_mode()
    def likeliest(self, prompts: list[list[int]], count: int) -> list[Generation]:
        rows, sources = ([self.start] * len(prompts), prompts) if self.start else (prompts, None)
        decoder = self.decoder
        with Inference(decoder.network, decoder.runtime, sum(map(len, prompts))).active():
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
