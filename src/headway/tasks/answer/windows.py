"""A question beside each of the overlapping windows of its context."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from headway.text.passages import Passage, overlapping, read_passages
from headway.text.tokenizer import Tokenizer
from headway.text.windows import Window, Windows

WINDOW = 384  # as the published models were trained
_QUESTIONS_AT_ONCE = 256


class Asked(NamedTuple):
    passage: Passage  # the context
    stretches: list[range]  # of its tokens, one for each window
    lead: int  # tokens before the context, in each window
    question: list[int]


class Cutter:
    def __init__(self, tokenizer: Tokenizer, window: int) -> None:
        self.tokenizer, self.frame = tokenizer, Windows(tokenizer, window, pairs=True)
        self.longest_question = self.frame.room // 2

    def too_long(self, questions: Sequence[str]) -> list[bool]:
        ends = [question[: 100 * self.longest_question] for question in questions]
        return [len(ids) > self.longest_question for ids in self.tokenizer.encode(ends)]

    def cut(self, questions: Sequence[str], contexts: Sequence[str]) -> Iterator[Asked]:
        """A context that neighbours share is tokenized once."""
        passages: dict[str, Passage] = {}
        before = sum(map(len, self.frame.frame[:2]))
        for first in range(0, len(questions), _QUESTIONS_AT_ONCE):
            part = slice(first, first + _QUESTIONS_AT_ONCE)
            passages = {text: passages[text] for text in contexts[part] if text in passages}
            new = [text for text in dict.fromkeys(contexts[part]) if text not in passages]
            passages |= zip(new, read_passages(self.tokenizer, new), strict=True)
            for ids, text in zip(
                self.tokenizer.encode(questions[part]), contexts[part], strict=True
            ):
                ids, passage = ids[: self.longest_question], passages[text]
                stretches = overlapping(len(passage.ids), self.frame.room - len(ids))
                yield Asked(passage, stretches, before + len(ids), ids)

    def window(self, asked: Asked, stretch: range) -> Window:
        return self.frame.framed(asked.question, asked.passage.ids[stretch.start : stretch.stop])
