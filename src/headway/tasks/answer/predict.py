"""From the logits of each window's starts and ends to the best answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from headway.checkpoint.folder import Bundle
from headway.data.documents import Documents
from headway.engine import Inference
from headway.options import AnswerOptions
from headway.runtime import Runtime
from headway.tasks.answer.windows import WINDOW, Asked, Cutter
from headway.tasks.reading import token_outputs

_WINDOWS_AT_ONCE = 1024
_LONGEST_ANSWER = 30  # tokens


@dataclass
class Span:
    answer: str
    start: int
    end: int
    score: float


@dataclass
class Answer:
    """With no answer, `score` is that of there being none."""

    ALWAYS: ClassVar = "answer", "start", "end"

    answer: str | None = None
    start: int | None = None
    end: int | None = None
    score: float | None = None
    n_best: list[Span] = field(default_factory=list)
    error: str | None = None


class Found(NamedTuple):
    spans: list[Span]  # the best first
    doubt: float  # by how much "no answer" outscores the best, in logits
    no_answer: float  # its odds


class Answerer:
    def __init__(self, bundle: Bundle, options: AnswerOptions, runtime: Runtime) -> None:
        self.network, self.runtime, info = bundle.network, runtime, bundle.info
        window = info.get("window", min(WINDOW, self.network.config.max_len))
        self.cutter, self.count = Cutter(bundle.tokenizer, window), options.n_best
        self.longest = options.max_answer_tokens or info.get("max_answer_tokens", _LONGEST_ANSWER)
        self.threshold = options.no_answer_threshold
        if self.threshold is None:
            self.threshold = info.get("no_answer_threshold")

    def result(self, found: Found) -> Answer:
        listed = found.spans if self.count else []
        if not found.spans or (self.threshold is not None and found.doubt > self.threshold):
            return Answer(score=found.no_answer, n_best=listed)
        return Answer(**vars(found.spans[0]), n_best=listed)

    def find(self, questions: Sequence[str], contexts: Sequence[str]) -> Iterator[Found]:
        inference = Inference(self.network, self.runtime, sum(map(len, contexts)) / 4)
        waiting: list[tuple[Asked, str]] = []
        windows = 0
        pairs = zip(self.cutter.cut(questions, contexts), contexts, strict=True)
        for number, pair in enumerate(pairs, 1):
            waiting.append(pair)
            windows += len(pair[0].stretches)
            if windows >= _WINDOWS_AT_ONCE or number == len(questions):
                cut = ([self.cutter.window(x, each)] for x, _ in waiting for each in x.stretches)
                logits = iter(token_outputs(inference, Documents.of(cut)))
                yield from (self._best(asked, context, logits) for asked, context in waiting)
                waiting, windows = [], 0

    def _best(self, asked: Asked, context: str, windows: Iterator[np.ndarray]) -> Found:
        """Spans are whole words of the context, ranked over all windows by their two logits."""
        words, count = asked.passage, self.count or 1
        ranked: list[tuple[float, int, int, float]] = []
        nulls = []
        for stretch, logits in zip(asked.stretches, windows, strict=False):
            inside = logits[asked.lead : asked.lead + len(stretch)]
            # The first token stands for "no answer", and shares the odds with the context's.
            total = np.logaddexp(logits[0], np.logaddexp.reduce(inside, initial=-np.inf)).sum()
            nulls.append((null := float(logits[0].sum()), float(np.exp(null - total))))
            # A word at a cut may be part of a longer answer, and the next window has it too.
            low = words.firsts.searchsorted(stretch.start) + (stretch.start > 0)
            high = max(0, words.lasts.searchsorted(stretch.stop) - (stretch.stop < len(words.ids)))
            firsts, lasts = (x[low:high] - stretch.start for x in (words.firsts, words.lasts))
            lengths = lasts - firsts[:, None] + 1
            allowed = ((lengths > 0) & (lengths <= self.longest)) | np.eye(len(firsts), dtype=bool)
            starts, ends = allowed.nonzero()
            scores = inside[firsts[starts], 0] + inside[lasts[ends], 1]
            for best in (-scores).argsort(kind="stable")[:count]:
                place = int(words.starts[low + starts[best]]), int(words.ends[low + ends[best]])
                ranked.append((float(scores[best]), *place, float(np.exp(scores[best] - total))))

        spans: dict[tuple[int, int], Span] = {}
        ranked.sort(key=lambda each: -each[0])
        for _, start, end, odds in ranked:
            spans.setdefault((start, end), Span(context[start:end], start, end, odds))
        null, odds = min(nulls)
        return Found(list(spans.values())[:count], null - ranked[0][0] if ranked else 1e9, odds)
