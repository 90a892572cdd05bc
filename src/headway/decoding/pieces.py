"""Turning a growing sequence of tokens into pieces of text that are safe to show."""

from collections import deque

from headway.decoding.sequence import Sequence
from headway.text.tokenizer import Tokenizer

_LOOK_BACK = 6  # tokens: enough for the bytes of one character, and for the space before a word


class TextStream:
    """The pieces never split a character or show part of a stop string."""

    def __init__(
        self, sequence: Sequence, tokenizer: Tokenizer, stops: list[str], eager: bool = False
    ) -> None:
        self.sequence, self.tokenizer, self.stops, self.eager = sequence, tokenizer, stops, eager
        self.pieces: deque[str] = deque()
        self.is_whole = False
        # A token's text depends on those before it.
        self.before = [i for i in sequence.prompt[-_LOOK_BACK:] if i != tokenizer.start_id]
        self.special = sequence.source is None  # an encoder-decoder writes its own frame
        if not self.special:
            self.before = []
        self.decoded = 0  # generated tokens
        self.held = ""

    def collect(self) -> None:
        """After each step. Unless `eager`, text is decoded only when something depends on it."""
        if (self.eager or self.stops or self.sequence.finish_reason) and (piece := self.read()):
            self.pieces.append(piece)
        if self.sequence.finish_reason:
            self.sequence.after_step, self.is_whole = None, True

    def read(self) -> str:
        """The text that has become certain. A stop string finishes the sequence."""
        text = self.held + self._decode_new()
        if found := [place for stop in self.stops if (place := text.find(stop)) >= 0]:
            self.sequence.finish_reason = "stop"
            return text[: min(found)]
        certain = len(text)
        if not self.sequence.finish_reason:
            for place in range(max(0, certain - max(map(len, self.stops), default=0)), certain):
                if any(stop.startswith(text[place:]) for stop in self.stops):
                    certain = place
                    break
        self.held = text[certain:]
        return text[:certain]

    def _decode_new(self) -> str:
        new = self.sequence.generated[self.decoded :]
        known = self.tokenizer.decode(self.before, self.special)
        text = self.tokenizer.decode(self.before + new, self.special)
        if text.endswith("\ufffd") and not self.sequence.finish_reason:
            return ""  # the rest of a character's bytes may still come
        self.before = (self.before + new)[-_LOOK_BACK:]
        self.decoded += len(new)
        return text[len(known) :]
