"""Texts as tokens that know their words and places, for tasks that point into the text."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from headway.text.sentences import is_unspaced
from headway.text.tokenizer import Tokenizer


class Passage(NamedTuple):
    """A word is a run of letters and digits, or any other token."""

    ids: list[int]
    firsts: np.ndarray  # each word's first token
    lasts: np.ndarray  # and its last
    starts: np.ndarray  # its first character
    ends: np.ndarray  # and the character after it

    def words_of(self, start: int, end: int) -> range:
        """Those that overlap this stretch of characters."""
        return range(self.ends.searchsorted(start, "right"), self.starts.searchsorted(end))


def read_passages(tokenizer: Tokenizer, texts: Sequence[str]) -> list[Passage]:
    encoded = tokenizer.core.encode_batch(texts, add_special_tokens=False)
    return [
        Passage(each.ids, *np.array(_words(text, each.offsets), np.int64).reshape(-1, 4).T)
        for text, each in zip(texts, encoded, strict=True)
    ]


def _words(text: str, offsets: list[tuple[int, int]]) -> list[list[int]]:
    words: list[list[int]] = []
    reached = -1
    for token, (start, end) in enumerate(offsets):
        if not (stripped := (piece := text[start:end]).strip()):
            continue
        if len(stripped) < len(piece):
            start += piece.index(stripped)
            end = start + len(stripped)
        end = max(end, reached)  # so that a run of marks is walked only once
        while end < len(text) and text[end] >= "\u0300" and _is_mark(text[end]):
            end += 1  # some tokenizers drop accents
        if start < reached or (
            start == reached and _joins(text[start - 1]) and _joins(text[start])
        ):
            words[-1][1], words[-1][3] = token, end
        else:
            words.append([token, token, start, end])
        reached = words[-1][3]
    return words


def _is_mark(character: str) -> bool:
    return unicodedata.category(character)[0] == "M"


def _joins(character: str) -> bool:
    return (character.isalnum() or _is_mark(character)) and not is_unspaced(character)


def overlapping(length: int, room: int, overlap: int = 128) -> list[range]:
    """The fewest windows of `room` tokens, evenly spread, that share `overlap` or else half."""
    if length <= room:
        return [range(length)]
    steps = -(-(length - room) // (room - min(overlap, room // 2)))
    starts = ((length - room) * step // steps for step in range(steps + 1))
    return [range(start, start + room) for start in starts]
