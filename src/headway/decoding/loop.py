"""The one decoding loop. Sequences join and leave a running batch, each with its own settings."""

import math
import random
from collections import defaultdict, deque
from dataclasses import dataclass, field

import torch
from torch import Tensor

from headway.decoding.sampling import Sampling, choose, penalize_repeats
from headway.nn import Cache, Packed, Transformer
from headway.runtime import Runtime

MAX_ROWS = 128


@dataclass(eq=False)
class Sequence:
    prompt: list[int]
    settings: Sampling
    draws: random.Random
    generated: list[int] = field(default_factory=list)
    finish_reason: str | None = None  # whoever sets it takes the sequence out of the batch
    seen: set[int] = field(default_factory=set)


class Decoder:
    def __init__(self, network: Transformer, runtime: Runtime, end_id: int) -> None:
        self.network, self.runtime, self.end_id = network, runtime, end_id
        self.context = network.config.max_len
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # in the order of the cache's rows
        self.cache = Cache()

    def add(self, sequence: Sequence) -> None:
        sequence.seen.update(sequence.prompt)
        self.waiting.append(sequence)

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        """Advance the running sequences by one token each, and return them."""
        self._release_rows()
        logits = []
        if self.running:
            latest = [sequence.generated[-1:] for sequence in self.running]
            logits.append(self.next_logits(latest, self.cache))
        if joining := self._admit():
            logits.append(
                self.next_logits([self._history(each) for each in joining], fresh := Cache())
            )
            self.cache.join(fresh)
            self.running += joining
        if self.running:
            self._append_tokens(torch.cat(logits))
        return self.running

    def next_logits(self, rows: list[list[int]], cache: Cache | None = None) -> Tensor:
        """`[rows, vocabulary]`: only each row's last token is projected to the vocabulary."""
        tokens = Packed.of(rows).to(self.runtime.device)
        with (
            self.runtime.active(),
            self.runtime.autocast(len(tokens.ids)),
            self.network.evaluating(),
        ):
            hidden = self.network.hidden_states(tokens, cache=cache)
            return self.network.head(hidden[tokens.layout.offsets[1:] - 1]).float().cpu()

    def _release_rows(self) -> None:
        """Finished rows leave. So do rows whose context is full, to come back with half of it."""
        lengths = self.cache.lengths.tolist()
        rows = list(range(len(self.running)))
        for row in reversed(range(len(rows))):
            sequence = self.running[row]
            if sequence.finish_reason or lengths[row] >= self.context:
                rows[row] = rows[-1]  # filling the gap from the end moves one row at most
                rows.pop()
                if not sequence.finish_reason:
                    self.waiting.appendleft(sequence)
        if len(rows) < len(self.running):
            self.cache.keep(rows)
            self.running = [self.running[row] for row in rows]

    def _admit(self) -> list[Sequence]:
        joining: list[Sequence] = []
        longest = 0
        while self.waiting and len(self.running) + len(joining) < MAX_ROWS:
            if (len(joining) + 1) * longest > self.runtime.tokens_at_once:
                break
            if not (sequence := self.waiting.popleft()).finish_reason:
                joining.append(sequence)
                longest = max(longest, len(self._history(sequence)))
        return joining

    def _history(self, sequence: Sequence) -> list[int]:
        room = max(1, self.context // 2) if sequence.generated else self.context
        return (sequence.prompt[-room:] + sequence.generated[-room:])[-room:]

    def _append_tokens(self, logits: Tensor) -> None:
        groups = defaultdict(list)
        for row, sequence in enumerate(self.running):
            groups[settings := sequence.settings].append(row)
            if settings.repetition_penalty != 1:
                penalize_repeats(logits[row], sequence.seen, settings.repetition_penalty)
            if len(sequence.generated) < settings.min_new_tokens:
                logits[row, [self.end_id, *settings.eos_token_id]] = -math.inf
        for settings, rows in groups.items():
            sequences = [self.running[row] for row in rows]
            draws = [sequence.draws.random() for sequence in sequences]
            tokens = choose(logits[rows] if len(groups) > 1 else logits, settings, draws)
            for sequence, token in zip(sequences, tokens, strict=True):
                if token == self.end_id or token in settings.eos_token_id:
                    sequence.finish_reason = "stop"
                    continue
                sequence.generated.append(token)
                sequence.seen.add(token)
                if len(sequence.generated) >= settings.max_new_tokens:
                    sequence.finish_reason = "length"
