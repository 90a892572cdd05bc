"""How an input becomes a prompt, and a prompt with its target a lesson."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from headway.data.lessons import Lesson
from headway.text.chat import chat_for
from headway.text.tokenizer import Tokenizer
from headway.text.windows import evenly


@dataclass(frozen=True)
class Framing:
    tokenizer: Tokenizer
    start_id: int | None  # of an encoder-decoder's output; a decoder goes on from its prompt
    prefix: str = ""
    suffix: str = ""  # with a suffix, a space comes before the target
    chat: bool = False  # the prompt is the user's turn of a conversation

    def prompts(self, texts: Sequence[str]) -> list[list[int]]:
        framed = [self.prefix + text + self.suffix for text in texts]
        if self.chat:
            chat = chat_for(self.tokenizer)
            return [chat.prompt([{"role": "user", "content": text}]) for text in framed]
        return [ids or [self.tokenizer.start_id] for ids in self.tokenizer.encode(framed, True)]

    def targets(self, texts: Sequence[str]) -> list[list[int]]:
        """Each ends with the token that stops decoding."""
        if self.start_id is not None:
            return self.tokenizer.encode_targets(texts, frame=True)
        rows = self.tokenizer.encode([" " * bool(self.suffix) + text for text in texts])
        return [[*ids, self.end_id] for ids in rows]

    @property
    def end_id(self) -> int:
        closing = chat_for(self.tokenizer).end_of_turn() if self.chat else None
        return self.tokenizer.end_id if closing is None else closing

    def room(self, window: int, target: int) -> int:
        """For the tokens of an input. In a decoder, they share the window with the target's."""
        return window - len(self.prompts(["a"])[0]) - (target if self.start_id is None else 0)

    def lesson(self, prompt: list[int], target: list[int]) -> Lesson:
        before, source = (prompt, []) if self.start_id is None else ([self.start_id], prompt)
        return Lesson(before + target, [False] * len(before) + [True] * len(target), source)

    def lengths(self, texts: Sequence[str]) -> list[int]:
        return list(map(len, self.tokenizer.encode(texts)))

    def fitted(self, texts: Sequence[str], room: int) -> Iterator[list[str]]:
        """Each text in even parts of at most `room` tokens, cut between words if it has any."""
        for text, length in zip(texts, self.lengths(texts), strict=True):
            if length <= room or len(text) < 2:
                yield [text]
                continue
            words, count = text.split(" "), length // room + 1
            units, between = (words, " ") if len(words) > 1 else (list(text), "")
            parts = [between.join(part) for part in evenly(units, count) if part]
            yield [piece for each in self.fitted(parts, room) for piece in each if piece.strip()]
