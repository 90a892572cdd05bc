"""The one decoding loop. Sequences join and leave a running batch, each with its own settings."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from itertools import pairwise, starmap
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from headway.decoding.sampling import choose, constrain
from headway.decoding.sequence import Beam, Sequence
from headway.engine import Inference
from headway.nn import Cache, Packed, Transformer
from headway.runtime import Runtime

MAX_ROWS = 256
_ROOMY_CARD = 20e9  # free bytes, with which a GPU takes four times as many rows
_CACHE_BYTES = 1 << 30  # no more sequences join a cache of about this size
_USUAL_NEW_TOKENS = 128

type Row = tuple[Sequence, Beam]


class Loop(Protocol):
    """What it takes to have sequences decoded."""

    waiting: deque[Sequence]

    def wait_until(self, ready: Callable[[], bool]) -> None: ...


# A server sets this, so that each request joins a running `Decoder` rather than making its own.
shared_loop: ContextVar[Loop | None] = ContextVar("shared loop", default=None)


class Decoder:
    """The network's weights must not change while it lives.

    A `lasting` one cannot know its work in advance, and allows for every sequence's full length.
    """

    def __init__(self, network: Transformer, runtime: Runtime, lasting: bool = False) -> None:
        self.network, self.runtime, config = network, runtime, network.config
        self.context = config.max_len
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._inference = Inference.without_end(network, runtime) if lasting else None
        self.cache: Any = self._inference.new_cache() if self._inference else Cache()
        self._new_tokens = self.context if lasting else _USUAL_NEW_TOKENS
        a_token = 8 * config.decoder_layers * (config.kv_heads or config.num_heads) * config.d_k
        self._most_tokens = max(_CACHE_BYTES, runtime.memory() // 4 if lasting else 0) // a_token
        is_roomy = runtime.device.type == "cuda" and runtime.memory() > _ROOMY_CARD
        self._most_rows = MAX_ROWS * (4 if is_roomy else 1)

    def wait_until(self, ready: Callable[[], bool]) -> None:
        while not ready():
            self.step()

    @torch.inference_mode()
    def step(self) -> None:
        """Advance the running sequences by one token each."""
        inference = self._inference or self._plan_for(self.waiting)
        with inference.active():
            self._step(inference)
        for sequence in self.running:
            if sequence.after_step:
                sequence.after_step()

    def _step(self, inference: Inference) -> None:
        rows = self._rows_that_stay()
        if rows:
            logits = self.next_logits([beam.tokens[-1:] for _, beam in rows], self.cache)
            _extend(rows, 0, logits, inference)
        count = len(rows)
        while joining := self._admit():
            rows = [(sequence, beam) for sequence in joining for beam in sequence.beams]
            sources = [sequence.source for sequence, _ in rows if sequence.source]
            histories = [self._history(*row) for row in rows]
            logits = self.next_logits(histories, fresh := inference.new_cache(), sources)
            self.cache.join(fresh)
            _extend(rows, count, logits, inference)
            count += len(rows)

    def _plan_for(self, sequences: Iterable[Sequence]) -> Inference:
        new = [min(x.settings.max_new_tokens, x.limit, _USUAL_NEW_TOKENS) for x in sequences]
        tokens = sum(self._size(each) * each.settings.num_beams for each in sequences)
        self._inference = Inference(self.network, self.runtime, tokens, max(new, default=0))
        self.cache = self._inference.new_cache()
        return self._inference

    def next_logits(
        self,
        rows: list[list[int]],
        cache: Cache | None = None,
        sources: list[list[int]] | None = None,
    ) -> Tensor:
        """`[rows, vocabulary]`: only each row's last token is projected to the vocabulary."""
        runtime = self.runtime
        tokens = Packed.of(rows).to(runtime.device)
        source = Packed.of(sources).to(runtime.device) if sources else None
        hidden = self.network.hidden_states(tokens, source=source, cache=cache)
        if len(tokens.ids) > len(rows):
            hidden = hidden[tokens.layout.offsets[1:] - 1]
        logits = self.network.head(hidden).float()
        return logits if logits.is_cuda else logits.cpu()

    def _rows_that_stay(self) -> list[Row]:
        """Finished rows leave. So do rows whose context is full, to come back with half of it."""
        lengths, going_on = self.cache.lengths.tolist(), []
        for sequence in (each for each in self.running if not each.finish_reason):
            if lengths[sequence.beams[0].row] < self.context:
                going_on.append(sequence)
            else:
                self.waiting.appendleft(sequence)
        self.running = going_on
        rows = [(sequence, beam) for sequence in going_on for beam in sequence.beams]
        rows = [rows[index] for index in self.cache.best_order([beam.row for _, beam in rows])]
        if (places := [beam.row for _, beam in rows]) != list(range(len(lengths))):
            self.cache.keep(places)
        return rows

    def _admit(self) -> list[Sequence]:
        """As many as one pass can read. Where many wait, they wait for room for several."""
        if not self.waiting:
            return []
        rows = sum(each.settings.num_beams for each in self.running)
        longest = max(map(self._size, self.running), default=0)
        joining: list[Sequence] = []
        to_read = 0
        while self.waiting:
            if (sequence := self.waiting[0]).finish_reason:
                self.waiting.popleft()
                continue
            rows += sequence.settings.num_beams
            longest = max(longest, self._size(sequence))
            to_read = max(to_read, len(sequence.source or sequence.prompt))
            share = 1.0 if joining else 0.8
            full = rows > share * self._most_rows or rows * longest > share * self._most_tokens
            if (full and self.running) or len(joining) * to_read > self.runtime.tokens_at_once:
                break
            joining.append(sequence)
            self.running.append(self.waiting.popleft())
        return joining

    def share_of(self, sequence: Sequence) -> float:
        """How much of a full batch it takes up."""
        rows = sequence.settings.num_beams
        return max(rows / self._most_rows, rows * self._size(sequence) / self._most_tokens)

    def _size(self, sequence: Sequence) -> float:
        """About how many tokens each of its rows will hold."""
        settings = sequence.settings
        own = len(sequence.prompt) + min(settings.max_new_tokens, sequence.limit, self._new_tokens)
        return own + len(sequence.source or ()) / settings.num_beams

    def _history(self, sequence: Sequence, beam: Beam) -> list[int]:
        room = max(1, self.context // 2) if beam.tokens else self.context
        return (sequence.prompt[-room:] + beam.tokens[-room:])[-room:]


def _extend(rows: list[Row], first: int, logits: Tensor, inference: Inference) -> None:
    """These rows lie in the cache from `first` on."""
    groups, ranking = defaultdict(list), inference.ranking
    for place, (sequence, beam) in enumerate(rows):
        beam.row = first + place
        groups[id(sequence.settings)].append(place)
    for places in groups.values():
        own = [rows[place] for place in places]
        settings, scores = own[0][0].settings, logits[places] if len(groups) > 1 else logits
        if searching := settings.num_beams > 1:
            scores = ranking.log_odds(scores)
        constrain(scores, settings, [(sequence.prompt, beam.tokens) for sequence, beam in own])
        if searching:
            # Even if every end token is among a beam's likeliest, enough others are left.
            count = min(settings.num_beams + len(settings.eos_token_id), scores.shape[1])
            _branch(own, *ranking.likeliest(scores, count))
            continue
        draws = [sequence.draws.random() for sequence, _ in own]
        for (sequence, _), token in zip(own, choose(scores, settings, draws, ranking), strict=True):
            sequence.append(token)


def _branch(rows: list[Row], log_odds: np.ndarray, likeliest: np.ndarray) -> None:
    """Ranks the choices of all sequences in one sort: by sequence, and then by total score."""
    beams, count = np.fromiter((beam for _, beam in rows), object), likeliest.shape[1]
    totals = (log_odds + np.array([beam.score for beam in beams], np.float32)[:, None]).ravel()
    numbers: dict[Sequence, int] = {}
    owners = np.repeat([numbers.setdefault(sequence, len(numbers)) for sequence, _ in rows], count)
    order = np.lexsort((-totals, owners))
    scores, tokens, parents = (
        x[order].tolist() for x in (totals, likeliest.ravel(), beams.repeat(count))
    )
    ends = np.bincount(owners).cumsum().tolist()
    for sequence, own in zip(numbers, starmap(slice, pairwise([0, *ends])), strict=True):
        sequence.branch(zip(scores[own], tokens[own], parents[own], strict=True))
