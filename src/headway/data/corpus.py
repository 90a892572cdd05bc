"""Tokenized text on disk: written in a stream, read through a memory map."""

import mmap
from itertools import chain
from pathlib import Path

import numpy as np

from headway.checkpoint.files import read_json, write_json
from headway.data.text import Piece
from headway.text.tokenizer import Tokenizer

_CHARACTERS_AT_ONCE = 1 << 19
_PIECES_AT_ONCE = 4096
_MAPPED_BYTES = 1 << 26


class Corpus:
    """Sequences end to end. Each begins with the start token; all its other tokens are targets."""

    def __init__(self, path: Path) -> None:
        self.counts = read_json(path.with_suffix(".json"))
        with path.with_suffix(".tokens").open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.tokens = np.frombuffer(self._map, self.counts["type"])
        self.offsets = np.asarray(np.memmap(path.with_suffix(".offsets"), np.int64, "r"))
        self.sequences = len(self.offsets) - 1
        self.targets = len(self.tokens) - self.sequences

    def read(self, places: np.ndarray) -> np.ndarray:
        tokens = self.tokens[places].astype(np.int64)
        if len(self._map) > _MAPPED_BYTES and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)  # or in time the whole file counts as our memory
        return tokens

    def frequencies(self, vocabulary: int) -> np.ndarray:
        """How often each token is a target."""
        counts, total = np.zeros(vocabulary, np.int64), len(self.tokens)
        for first in range(0, total, step := 1 << 20):
            counts += np.bincount(
                self.read(np.arange(first, min(first + step, total))), None, vocabulary
            )
        counts[self.tokens[0]] -= self.sequences
        return counts

    @staticmethod
    def exists(path: Path) -> bool:
        return path.with_suffix(".json").exists()


class CorpusWriter:
    def __init__(self, path: Path, tokenizer: Tokenizer, unit: str, for_training: bool) -> None:
        self.path, self.tokenizer = path, tokenizer
        # The end token stands for a line's newline. Models learn it after a file too, to know
        # when to stop, but there it is no part of the text and is not scored.
        self.newline_bytes = int(unit == "line")
        self.ending = [tokenizer.end_id] if unit == "line" or for_training else []
        self.dtype = np.min_scalar_type(len(tokenizer) - 1)
        self.waiting: list[Piece] = []
        self.characters = self.written = self.bytes = self.unknown = 0
        self.previous = Piece("", -1, 0)
        for suffix in ".tokens", ".offsets":
            path.with_suffix(suffix).write_bytes(b"")

    def add(self, piece: Piece) -> None:
        self.waiting.append(piece)
        self.characters += len(piece.text)
        if self.characters >= _CHARACTERS_AT_ONCE or len(self.waiting) >= _PIECES_AT_ONCE:
            self._write_waiting()

    def finish(self) -> Corpus | None:
        """The corpus, unless it has no targets."""
        self._write_waiting()
        self._append(".offsets", np.array([self.written], np.int64))
        if self.written < self.path.with_suffix(".offsets").stat().st_size // 8:
            return None
        counts = {"type": self.dtype.name, "bytes": self.bytes, "unknown": self.unknown}
        write_json(self.path.with_suffix(".json"), counts)
        return Corpus(self.path)

    def _write_waiting(self) -> None:
        runs, offsets = [], []
        encoded = self.tokenizer.encode([piece.text for piece in self.waiting])
        for piece, ids in zip(self.waiting, encoded, strict=True):
            if (piece.start, piece.total) != (self.previous.end, self.previous.total):
                offsets.append(self.written)
                ids.insert(0, self.tokenizer.start_id)
            if piece.end == piece.total:
                ids += self.ending
                self.bytes += self.newline_bytes
            runs.append(ids)
            self.written += len(ids)
            self.bytes += len(piece.text.encode())
            self.previous = piece
        tokens = np.fromiter(chain.from_iterable(runs), self.dtype)
        if self.tokenizer.unknown_id is not None:
            self.unknown += int((tokens == self.tokenizer.unknown_id).sum())
        self._append(".tokens", tokens)
        self._append(".offsets", np.array(offsets, np.int64))
        self.waiting, self.characters = [], 0

    def _append(self, suffix: str, array: np.ndarray) -> None:
        with self.path.with_suffix(suffix).open("ab") as file:
            file.write(array.data)
