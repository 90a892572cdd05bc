"""Holding text out for validation."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from headway.data.text import Piece, Text

_SMALLEST_TO_SPLIT = 4096  # bytes
_MANY_FILES = 100
_WORD_END = re.compile(r"(?<=\S)\s")


def default_fraction(size: float) -> float:
    """2% of `size` bytes; more of small data, to steady the score, and less of large, for speed."""
    if size < _SMALLEST_TO_SPLIT:
        return 0.0
    return min(0.1, max(0.02, 16_000 / size), 250_000 / size)


class Split:
    """Lines, and files when there are many, are held out whole. Running text gives its tail."""

    def __init__(self, text: Text, fraction: float, seed: int) -> None:
        self.text, self.fraction, self.salt = text, fraction, seed.to_bytes(8)
        self.by_example = text.unit == "line" or text.examples >= _MANY_FILES
        self.threshold, self.too_common = b"", set[bytes]()
        if self.by_example and fraction:
            # A threshold taken from the data gives both sides examples, however few there are.
            whole = (piece for piece in islice(text.pieces(), 20_000) if _is_whole(piece))
            copies = Counter(map(self._lot, whole))
            most = max(1, fraction * copies.total())  # more copies would fill the held-out side
            self.too_common = {lot for lot, count in copies.items() if count > most}
            lots = sorted(copies.keys() - self.too_common)
            if len(lots) > 1:
                self.threshold = lots[min(max(1, round(fraction * len(lots))), len(lots) - 1)]

    def pieces(self, share: float) -> Iterator[tuple[bool, Piece]]:
        """Each piece of a share of the text, and whether it is held out."""
        for piece in self.text.pieces(share):
            if self.by_example and _is_whole(piece):
                lot = self._lot(piece) if self.threshold else b""
                yield lot < self.threshold and lot not in self.too_common, piece
                continue
            cut = max(1, piece.total - int(piece.total * self.fraction)) - piece.start
            if cut <= 0 or cut >= len(piece.text):
                yield cut <= 0, piece
                continue
            if word_end := _WORD_END.search(piece.text, cut, cut + 64):
                cut = word_end.start()
            yield False, piece._replace(text=piece.text[:cut])
            yield True, Piece(piece.text[cut:], piece.start + cut, piece.total)

    def _lot(self, piece: Piece) -> bytes:
        """Copies of a text draw the same lot, so they fall on the same side."""
        text = piece.text.strip().casefold()
        return hashlib.blake2s(text.encode(), digest_size=8, salt=self.salt).digest()


def _is_whole(piece: Piece) -> bool:
    return len(piece.text) == piece.total
