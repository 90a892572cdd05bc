"""Plain text of any size, read as a stream of pieces."""

import hashlib
import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TextIO

from headway.data.cells import Table, is_unicode
from headway.data.files import TextFile, find_files
from headway.data.inputs import or_as_plain_text, read_examples, skipped_notes
from headway.data.table import encoding_notes
from headway.errors import DataError
from headway.options import Data, DataOptions

MAX_LINE = 1_000_000  # characters, when a line is an example
_BLOCK = 1 << 14  # characters read at a time
_STRETCH = 2 * _BLOCK  # characters kept in one run, when only a share is read
_LAST_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)  # no tokenizer of ours joins across it


class Piece(NamedTuple):
    """An example, or a stretch of a long one."""

    text: str
    start: int  # where it lies in the example
    total: int  # the example's length

    @property
    def end(self) -> int:
        return self.start + len(self.text)


class Text:
    """Files, a list of texts or a table's column. Making one reads it through, to check it."""

    def __init__(
        self,
        data: Data,
        options: DataOptions,
        usual_unit: str | None = None,
        like: dict[str, Any] | None = None,
        table: Table | None = None,  # what `data` holds, if it is a table
    ) -> None:
        self.notes: list[str] = []
        self.skipped: list[dict[str, Any]] = []  # rows of a table, or files of a folder
        self.documents: Sequence[TextFile | str]
        columns = None
        if table is not None:
            with or_as_plain_text(data):
                self.documents, columns, self.skipped = read_examples(table, options, like)
            name, self.notes = table.name, table.notes + skipped_notes(self.skipped)
            self.unit, self._by_line = options.unit or usual_unit or "line", False
        elif isinstance(data, str | os.PathLike):
            self.documents, binary = find_files(data, options)
            self.skipped = [{"row": file, "reason": "it is not text"} for file in binary]
            self.notes += [
                f"Files skipped as not text: {len(binary):,}, such as {x}" for x in binary[:1]
            ]
            self.unit = options.unit or usual_unit or "file"
            self._by_line = self.unit == "line"
            name = "Standard input" if data == "-" else os.fspath(data)
        else:
            self.documents = checked_texts(data)
            self.unit = options.unit or usual_unit or "line"
            self._by_line, name = False, "The list"

        self.notes += encoding_notes([x for x in self.documents if isinstance(x, TextFile)])
        self.lengths: list[int] = []
        self.bytes = self.examples = 0
        digest = hashlib.sha256()
        for document in self.documents:
            length, filled = 0, False
            for block in self._blocks(document):
                digest.update(encoded := block.encode())
                length, self.bytes = length + len(block), self.bytes + len(encoded)
                filled = filled or not block.isspace()
                self.examples += len(_lines(block)) if self._by_line else 0
            digest.update(b"\xff")  # between documents; never part of UTF-8
            self.lengths.append(length if filled else 0)
            self.examples += filled and not self._by_line
        self.digest = digest.hexdigest()
        self.summary: dict[str, Any] = {"unit": self.unit, "examples": self.examples}
        self.summary["bytes"] = self.bytes
        if columns:
            self.summary["columns"] = columns
        if not self.examples:
            raise DataError(f"{name} is empty: there is no text in it.")

    def report(self) -> dict[str, Any]:
        return {"columns": {}, "labels": {}, **self.summary, "skipped": self.skipped}

    def pieces(self, share: float = 1.0) -> Iterator[Piece]:
        """All the text in order, or an evenly spread share of it that includes the end."""
        left, period = sum(self.lengths), _STRETCH / min(share, 1)
        for document, total in zip(self.documents, self.lengths, strict=True):
            start = 0
            for block in self._blocks(document) if total else ():
                left -= len(block)
                if left % period < _STRETCH:  # the last stretch of each period
                    if self._by_line:
                        yield from (Piece(line, 0, len(line)) for line in _lines(block))
                    else:
                        yield Piece(block, start, total)
                start += len(block)

    def _blocks(self, document: TextFile | str) -> Iterator[str]:
        if isinstance(document, str):
            yield from _word_blocks(io.StringIO(document))
            return
        with document.open() as file:
            yield from _line_blocks(file, document.name) if self._by_line else _word_blocks(file)


def checked_texts(texts: object) -> list[str]:
    # Iterating over a dict or a data frame would give the names of its columns.
    if (
        isinstance(texts, bytes | dict)
        or hasattr(texts, "columns")
        or not isinstance(texts, Iterable)
    ):
        raise DataError(f"Expected text or a list of texts, not {type(texts).__name__}.")
    items = list(texts)
    for number, text in enumerate(items, 1):
        if not isinstance(text, str):
            raise DataError(f"Item {number} is {type(text).__name__}, not text.")
        if not is_unicode(text):
            raise DataError(f"Text {number} is not valid Unicode: it holds an undecoded byte.")
    return items


def _word_blocks(file: TextIO) -> Iterator[str]:
    rest = ""
    while block := file.read(_BLOCK):
        block = rest + block
        match = _LAST_WORD_END.match(block) if len(block) >= _BLOCK else None
        cut = match.end() if match else len(block)
        yield block[:cut]
        rest = block[cut:]
    if rest:
        yield rest


def _line_blocks(file: TextIO, name: str) -> Iterator[str]:
    while block := file.read(_BLOCK):
        rest_of_line = file.readline(MAX_LINE + 1)
        if len(block.rpartition("\n")[2]) + len(rest_of_line.rstrip("\n")) > MAX_LINE:
            raise DataError(f"{name} has a line of over {MAX_LINE:,} characters. Use --unit file.")
        yield block + rest_of_line


def _lines(block: str) -> list[str]:
    return list(filter(None, map(str.rstrip, block.split("\n"))))
