"""Cutting texts and pairs into windows, each framed by the model's special tokens."""

from collections.abc import Sequence
from itertools import pairwise

from headway.errors import OptionError
from headway.text.tokenizer import Tokenizer

type Window = tuple[list[int], int]  # token ids, and the place at which the second segment begins


class Windows:
    def __init__(self, tokenizer: Tokenizer, length: int, pairs: bool) -> None:
        self.tokenizer = tokenizer
        # The frame is read off an example: what stands before, between and after its texts.
        example = tokenizer.core.encode("a", "b" if pairs else None)
        self.frame: list[list[int]] = [[], [], []]
        self.in_first_segment = part = 0
        for token, text, segment in zip(
            example.ids, example.sequence_ids, example.type_ids, strict=True
        ):
            if text is None:
                self.frame[part].append(token)
                self.in_first_segment += segment == 0
            else:
                part = text + 1
        self.has_segments = any(example.type_ids)
        self.room = length - sum(map(len, self.frame))
        if self.room < 1 + pairs:
            raise OptionError(f"A window of {length} leaves no room for text. Use a longer one.")

    def cut(self, texts: Sequence[str], pairs: Sequence[str] | None = None) -> list[list[Window]]:
        """Each text's windows. Together they hold all of its tokens."""
        firsts = self.tokenizer.encode(texts)
        seconds = self.tokenizer.encode(pairs) if pairs else [[]] * len(firsts)
        return [
            [self.framed(first, second)]
            if len(first) + len(second) <= self.room
            else [self.framed(*parts) for parts in self._parts(first, second)]
            for first, second in zip(firsts, seconds, strict=True)
        ]

    def framed(self, first: list[int], second: list[int]) -> Window:
        before, between, after = self.frame
        ids = before + first + between + second + after or [self.tokenizer.end_id]
        return ids, self.in_first_segment + len(first) if self.has_segments else len(ids)

    def _parts(self, first: list[int], second: list[int]) -> list[tuple[list[int], list[int]]]:
        """A short text goes whole with each part of a long one. Two long ones are cut in step."""
        half = self.room // 2
        if len(second) <= half:
            count = -(-len(first) // (self.room - len(second)))
            return [(part, second) for part in evenly(first, count)]
        if len(first) <= half:
            return [(b, a) for a, b in self._parts(second, first)]
        count = -(-max(len(first), len(second)) // half)
        return list(zip(evenly(first, count), evenly(second, count), strict=True))


def evenly[Item](ids: list[Item], count: int) -> list[list[Item]]:
    return [ids[a:b] for a, b in pairwise(len(ids) * i // count for i in range(count + 1))]
