"""One request to the decoding loop, and how its candidates grow: by sampling or by beam search."""

import math
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from headway.decoding.sampling import Sampling


@dataclass(eq=False)
class Beam:
    """A candidate that is still growing. A sampled sequence has just one."""

    tokens: list[int]
    score: float = 0.0  # the sum of its tokens' log odds
    row: int = -1  # of the cache, where all but its last token have been read


class Candidate(NamedTuple):
    score: float
    tokens: list[int]
    finish_reason: str


@dataclass(eq=False)
class Sequence:
    prompt: list[int]  # what the decoder goes on from
    settings: Sampling
    draws: random.Random
    source: list[int] | None = None  # what an encoder reads
    limit: float = math.inf  # on its tokens, besides that of the settings
    generated: list[int] = field(default_factory=list)  # with beams, filled only at the end
    finish_reason: str | None = None  # whoever sets it takes the sequence out of the batch
    finished: list[Candidate] = field(default_factory=list)  # of beams, the best first
    after_step: Callable[[], None] | None = None  # it may finish the sequence

    def __post_init__(self) -> None:
        self.beams = [Beam(self.generated)]

    def append(self, token: int) -> None:
        self.finish_reason = self._ends(len(self.generated) + 1, token)
        if token not in self.settings.eos_token_id:
            self.generated.append(token)

    def branch(self, choices: Iterable[tuple[float, int, Beam]]) -> None:
        """A step of beam search, from its beams' next tokens and total scores, the best first."""
        settings, length = self.settings, len(self.beams[0].tokens) + 1
        width, self.beams = settings.num_beams, []
        for rank, (score, token, beam) in enumerate(choices):
            if len(self.beams) == width or (score == -math.inf and rank):
                break
            if not (reason := self._ends(length, token)):
                self.beams.append(Beam([*beam.tokens, token], score, beam.row))
            elif rank < width:
                tokens = beam.tokens + [token] * (token not in settings.eos_token_id)
                self.finished.append(Candidate(self._by_length(score, length), tokens, reason))
        self.finished.sort(key=lambda candidate: -candidate.score)
        del self.finished[width:]
        if not self.beams or not self._can_improve(length):
            _, self.generated, self.finish_reason = self.finished[0]

    def _can_improve(self, length: int) -> bool:
        """As in `transformers`, which unless told "never" takes beams to grow no longer."""
        settings = self.settings
        if len(self.finished) < settings.num_beams:
            return True
        if settings.early_stopping == "never" and settings.length_penalty > 0:
            length = settings.max_new_tokens
        hope = self._by_length(self.beams[0].score, length)
        return settings.early_stopping is not True and hope > self.finished[-1].score

    def _by_length(self, score: float, length: int) -> float:
        return score / length**self.settings.length_penalty

    def _ends(self, length: int, token: int) -> str | None:
        at_limit = length >= min(self.limit, self.settings.max_new_tokens)
        forced = at_limit and self.settings.forced_eos_token_id
        if token in self.settings.eos_token_id and not forced:
            return "stop"
        return "length" if at_limit else None
