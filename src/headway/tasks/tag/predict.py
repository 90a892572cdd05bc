"""From a text to a tag for each word, and from those to entities."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import ClassVar

import numpy as np

from headway.checkpoint.folder import Bundle
from headway.data.batches import even_cuts
from headway.data.documents import Documents
from headway.data.entities import chunks, split_tag
from headway.engine import Inference
from headway.runtime import Runtime
from headway.tasks.reading import token_outputs
from headway.text.passages import Passage, overlapping, read_passages
from headway.text.windows import Window, Windows

_CHARACTERS_AT_ONCE = 1 << 19
_NEW_PARAGRAPH = re.compile(r"\n\s*\n")


@dataclass
class Entity:
    text: str
    label: str
    start: int
    end: int
    score: float


@dataclass
class Tagging:
    ALWAYS: ClassVar = ("entities",)

    entities: list[Entity] = field(default_factory=list)
    error: str | None = None


def windows_of(passage: Passage, frame: Windows) -> Iterator[tuple[Window, slice, slice]]:
    """Overlapping windows, each with the tokens that it speaks for: their places in the window,
    and in the passage. A token belongs to the window in which it is furthest from the edges.
    """
    stretches = overlapping(len(passage.ids), frame.room)
    cuts = [0, *((a.stop + b.start) // 2 for a, b in pairwise(stretches)), len(passage.ids)]
    for stretch, (first, last) in zip(stretches, pairwise(cuts), strict=True):
        shift = len(frame.frame[0]) - stretch.start
        window = frame.framed(passage.ids[stretch.start : stretch.stop], [])
        yield window, slice(first + shift, last + shift), slice(first, last)


class Tagger:
    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        self.bundle, self.runtime, self.tags = bundle, runtime, bundle.info["labels"]
        self.labels = list(dict.fromkeys(filter(None, (split_tag(tag)[1] for tag in self.tags))))
        window = bundle.info.get("window", bundle.network.config.max_len)
        self.frame = Windows(bundle.tokenizer, window, pairs=False)

    def logits(self, texts: Sequence[str]) -> Iterator[tuple[Passage, np.ndarray]]:
        """`[words, tags]`. A word goes by its first token."""
        network, sizes = self.bundle.network, np.array([len(text) + 100 for text in texts])
        inference = Inference(network, self.runtime, sum(map(len, texts)) / 4)
        for first, last in pairwise(even_cuts(sizes, _CHARACTERS_AT_ONCE) if texts else []):
            passages = read_passages(self.bundle.tokenizer, texts[first:last])
            cut = [list(windows_of(passage, self.frame)) for passage in passages]
            documents = Documents.of([window] for each in cut for window, _, _ in each)
            found = iter(token_outputs(inference, documents))
            for passage, windows in zip(passages, cut, strict=True):
                tokens = np.concatenate([next(found)[own] for _, own, _ in windows])
                yield passage, tokens[passage.firsts]

    def result(self, text: str, words: Passage, logits: np.ndarray) -> Tagging:
        tags = [self.tags[best] for best in logits.argmax(1).tolist()]
        odds = np.exp(logits.max(1) - np.logaddexp.reduce(logits, axis=1))
        entities = []
        for first, after, label in chunks(tags):
            inner = range(first + 1, after)
            gaps = [
                n for n in inner if _NEW_PARAGRAPH.search(text, words.ends[n - 1], words.starts[n])
            ]
            for a, b in pairwise([first, *gaps, after]):
                start, end = int(words.starts[a]), int(words.ends[b - 1])
                entities.append(Entity(text[start:end], label, start, end, float(odds[a:b].mean())))
        return Tagging(entities)

    def results(self, texts: Sequence[str]) -> Iterator[Tagging]:
        return (self.result(x, *found) for x, found in zip(texts, self.logits(texts), strict=True))
