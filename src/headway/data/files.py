"""Finding text files and opening them in their encoding."""

import codecs
import gzip
import io
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import chardet

from headway.errors import DataError, OptionError
from headway.options import DataOptions, as_path

_DETECT_BYTES = 1 << 22
_TABLES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx"}


class NotText(DataError):
    pass


def find_files(
    name: str | os.PathLike[str], options: DataOptions
) -> tuple[list["TextFile"], list[str]]:
    """The text of a file, a folder or standard input (-), and the folder's binary files."""
    if name == "-":
        return [TextFile(sys.stdin.buffer.read(), options.encoding)], []
    if not (path := as_path(name)).is_dir() or name == "":
        # A pipe can be read only once, and there are several passes to make.
        file = TextFile(path.read_bytes() if path.is_fifo() else path, options.encoding)
        if Path(path.name.lower().removesuffix(".gz")).suffix in _TABLES and not options.format:
            raise DataError(
                f"{path} looks like a table, and plain text is needed here. "
                "Save its text column as a .txt file, or pass --format text to read it as it is."
            )
        return [file], []
    files, skipped = [], []
    for each in _files_under(path):
        try:
            files.append(TextFile(each, options.encoding))
        except NotText:
            skipped.append(str(each))
    return files, skipped


def _files_under(folder: Path) -> Iterator[Path]:
    """In order of name. Hidden files, and Headway's own models and checkpoints, are not data."""
    for parent, folders, names in os.walk(folder):
        if Path(parent) != folder and {"headway.json", "headway.txt"} & set(names):
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, paths)


class TextFile:
    """A file, or bytes that stand in for one. Any line ending is read as a newline."""

    def __init__(self, source: Path | bytes, encoding: str | None) -> None:
        self.source = source
        self.name = str(source) if isinstance(source, Path) else "Standard input"
        with self._open_bytes() as file:
            head = file.read(_DETECT_BYTES)
        self.encoding = _named(encoding) if encoding else self._detect(head)

    def _detect(self, head: bytes) -> str:
        found = chardet.detect(head, max_bytes=_DETECT_BYTES, compat_names=False)["encoding"]
        # The zero bytes of a binary file can pass for UTF-16 or UTF-32, but decode to NULs.
        wide = found is not None and found.startswith(("utf-16", "utf-32"))
        if found is None or (wide and head.decode(found, "ignore").count("\0") > 1):
            raise NotText(
                f"{self.name} is a binary file, not text. If it is text, pass --encoding."
            )
        if not found.startswith("utf") and _is_nearly_utf8(head):
            raise DataError(
                f"{self.name} looks like UTF-8 with some damaged bytes. Remove them, as with "
                "`iconv -c -f UTF-8 -t UTF-8`, or pass its true --encoding."
            )
        # What follows the part that was examined may need more of the same encoding.
        return {"ascii": "utf-8", "iso8859-1": "cp1252"}.get(found, found)

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        with self._open_bytes() as file:
            try:
                yield io.TextIOWrapper(file, self.encoding)
            except UnicodeError as error:
                raise DataError(
                    f"{self.name} is not all {self.encoding} ({getattr(error, 'reason', error)}). "
                    "Pass its --encoding, or save it as UTF-8."
                ) from None

    @contextmanager
    def _open_bytes(self) -> Iterator[Any]:
        if isinstance(self.source, bytes):
            yield io.BytesIO(self.source)
            return
        opener = gzip.open if self.source.suffix.lower() == ".gz" else open
        try:
            with opener(self.source, "rb") as file:
                yield file
        except FileNotFoundError:
            raise DataError(f"There is no file or folder at {self.name}.") from None
        except (OSError, EOFError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or error
            raise DataError(f"Cannot read {self.name}: {reason}.") from None


def _is_nearly_utf8(head: bytes) -> bool:
    """Such a file also fits some one-byte encoding, in which all its accents would be wrong."""
    damaged = head.decode(errors="replace").count("\ufffd")
    return len(head) - len(head.decode("ascii", "ignore")) > 4 * damaged > 0


def _named(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except LookupError:
        raise OptionError(f"--encoding {encoding} is unknown. Try utf-8 or cp1252.") from None
    return "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
