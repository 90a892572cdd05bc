"""Prompts to continuations, whole or piece by piece."""

import random
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from headway.checkpoint.folder import Bundle
from headway.config import Config
from headway.decoding.loop import MAX_ROWS, Decoder, Sequence
from headway.decoding.pieces import TextStream
from headway.decoding.sampling import Sampling
from headway.errors import ModelError
from headway.options import DecodingOptions
from headway.runtime import Runtime

_CHARACTERS_A_TOKEN = 256  # a bound, so that only the end of a huge prompt is tokenized


@dataclass
class NextToken:
    token: str
    probability: float


@dataclass
class Generation:
    text: str = ""  # the continuation, without the prompt
    tokens: int = 0
    finish_reason: str = "length"  # or "stop": the end token or a stop string came
    next_tokens: list[NextToken] = field(default_factory=list)


def check_can_generate(config: Config) -> None:
    if config.head != "vocabulary":
        what = "a classifier" if config.head == "labels" else "an encoder"
        raise ModelError(f"This model is {what}. To generate, use a language model such as gpt2.")


class Generator:
    def __init__(self, bundle: Bundle, options: DecodingOptions, runtime: Runtime) -> None:
        check_can_generate(bundle.network.config)
        self.tokenizer, self.options, self.runtime = bundle.tokenizer, options, runtime
        self.settings = Sampling.of(options, bundle.generation)
        self.decoder = Decoder(bundle.network, runtime, self.tokenizer.end_id)
        self._noted: set[str] = set()

    def stream(self, prompt: str) -> Iterator[str]:
        stream = self._start(self._encode([prompt])[0])
        while not stream.sequence.finish_reason:
            self.decoder.step()
            if piece := stream.read():
                yield piece

    def results(self, prompts: list[str]) -> Iterator[Generation]:
        """In order. A prompt joins the batch as soon as another leaves."""
        if self.options.next_tokens:
            for group in self._groups(prompts, self.runtime.tokens_at_once // self.decoder.context):
                yield from self._likeliest(group, self.options.next_tokens)
            return
        streams: deque[TextStream] = deque()
        pieces: dict[Sequence, tuple[TextStream, list[str]]] = {}
        groups = self._groups(prompts, MAX_ROWS)
        while True:
            if not self.decoder.waiting:
                for ids in next(groups, []):
                    streams.append(stream := self._start(ids))
                    pieces[stream.sequence] = stream, []
            if not streams:
                return
            for sequence in self.decoder.step():
                if self.options.stop or sequence.finish_reason:  # else no need to decode yet
                    stream, text = pieces[sequence]
                    text.append(stream.read())
            while streams and (reason := (sequence := streams[0].sequence).finish_reason):
                streams.popleft()
                yield Generation("".join(pieces.pop(sequence)[1]), len(sequence.generated), reason)

    def _groups(self, prompts: list[str], size: int) -> Iterator[list[list[int]]]:
        for first in range(0, len(prompts), size := max(1, size)):
            yield self._encode(prompts[first : first + size])

    def _start(self, prompt: list[int]) -> TextStream:
        sequence = Sequence(prompt, self.settings, random.Random(self.options.seed))
        self.decoder.add(sequence)
        return TextStream(sequence, self.tokenizer, self.options.stop or [])

    def _encode(self, prompts: list[str]) -> list[list[int]]:
        context = self.decoder.context
        ends = [prompt[-context * _CHARACTERS_A_TOKEN :] for prompt in prompts]
        rows = self.tokenizer.encode(ends, frame=True)
        if any(len(ids) > context for ids in rows):
            self._note(
                f"A prompt is longer than the model's context: it sees the last {context} tokens."
            )
        if any(self.tokenizer.unknown_id in ids for ids in rows):
            self._note("A prompt has text outside the model's vocabulary, which it reads as [UNK].")
        return [ids[-context:] or [self.tokenizer.start_id] for ids in rows]

    def _note(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self.runtime.note(text)

    @torch.inference_mode()
    def _likeliest(self, rows: list[list[int]], count: int) -> list[Generation]:
        odds = self.decoder.next_logits(rows).softmax(dim=-1)
        top = odds.topk(min(count, len(self.tokenizer)))
        return [
            Generation(
                next_tokens=[
                    NextToken(self.tokenizer.spell(token), probability)
                    for token, probability in zip(tokens, probabilities, strict=True)
                ]
            )
            for tokens, probabilities in zip(top.indices.tolist(), top.values.tolist(), strict=True)
        ]
