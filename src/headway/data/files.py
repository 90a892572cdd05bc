"""Finding text files and opening them in their encoding."""

import codecs
import gzip
import io
import os
import re
import shutil
import sys
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from headway.errors import DataError, OptionError
from headway.options import DataOptions, as_path

_DETECT_BYTES = 1 << 22
_SMALL = 1 << 27  # bytes that any file may unpack to
_EXPANSION = 200  # times its size that a file may unpack to, beyond that
_MOST_HELD = 1 << 24  # bytes of a pipe; more go to a temporary file
_NOT_ASCII = re.compile(rb"[\x80-\xff]")
_GZIP = b"\x1f\x8b\x08"


class NotText(DataError):
    pass


def find_files(
    name: str | os.PathLike[str], options: DataOptions
) -> tuple[list[TextFile], list[str]]:
    """The text of a file, a folder or standard input (-), and the folder's binary files."""
    if not is_folder(name):
        return [TextFile(Source(name), options.encoding)], []
    files, skipped = [], []
    for each in _files_under(as_path(name)):
        try:
            files.append(TextFile(Source(each), options.encoding))
        except NotText:
            skipped.append(str(each))
    return files, skipped


def is_folder(name: str | os.PathLike[str]) -> bool:
    return name not in ("", "-") and os.path.isdir(as_path(name))  # noqa: PTH112 (never raises)


def check_expansion(name: str, packed: int, unpacked: int) -> None:
    if unpacked > max(_SMALL, _EXPANSION * packed):
        raise DataError(
            f"{name} unpacks to over {_EXPANSION} times its size. If that is right, "
            "save it as plain CSV or JSON Lines."
        )


def _files_under(folder: Path) -> Iterator[Path]:
    """In order of name. Hidden files, and Headway's own models and checkpoints, are not data."""
    for parent, folders, names in os.walk(folder):
        if Path(parent) != folder and {"headway.json", "headway.txt"} & set(names):
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, paths)


class Source:
    """The bytes of a file, a pipe or standard input (-), unpacked if they are gzip."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.path = as_path(name)
        self.name = "Standard input" if name == "-" else str(self.path)
        self._file = self.path
        self._held: bytes | None = None
        with self._explaining_failure():
            self.is_pipe = name == "-" or self.path.is_fifo()
            if name == "-" and sys.stdin is None:
                raise OSError("it is closed")
            if self.is_pipe:
                with nullcontext(sys.stdin.buffer) if name == "-" else self.path.open("rb") as pipe:
                    self._hold(pipe)
            self.size = self._file.stat().st_size if self._held is None else len(self._held)

    def _hold(self, pipe: BinaryIO) -> None:
        """A pipe can be read only once, and there are several passes to make."""
        if len(head := pipe.read(_MOST_HELD)) < _MOST_HELD:
            self._held = head
            return
        self._file = Path(folder := tempfile.mkdtemp(prefix="headway-"), "pipe")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        with self._file.open("wb") as copy:
            copy.write(head)
            shutil.copyfileobj(pipe, copy)

    @contextmanager
    def open(self) -> Iterator[Any]:
        with (
            self._explaining_failure(),
            self._file.open("rb") if self._held is None else io.BytesIO(self._held) as file,
        ):
            packed = file.read(len(_GZIP)) == _GZIP
            file.seek(0)
            yield gzip.GzipFile(fileobj=file) if packed else file

    def check_size(self) -> None:
        """For what will be held in memory whole."""
        with self.open() as file:
            while isinstance(file, gzip.GzipFile) and file.read(1 << 22):
                check_expansion(self.name, self.size, file.tell())

    def read(self, size: int = -1) -> bytes:
        with self.open() as file:
            return file.read(size)

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise DataError(f"There is no file or folder at {self.name}.") from None
        except (OSError, EOFError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or error
            raise DataError(f"Cannot read {self.name}: {reason}.") from None


class TextFile:
    """A source in its encoding. Any line ending is read as a newline."""

    def __init__(self, source: Source, encoding: str | None) -> None:
        self.source, self.name = source, source.name
        head = source.read(_DETECT_BYTES)
        self.encoding = _named(encoding) if encoding else self._detect(head)
        # A few bytes can fit several encodings, and only the user can tell which reads right.
        found = not self.encoding.startswith("utf") and _NOT_ASCII.search(head)
        start = max(head.rfind(end, 0, found.start()) for end in b"\n ") + 1 if found else len(head)
        self.example = head[start : start + 80].decode(self.encoding, "ignore").partition("\n")[0]

    def _detect(self, head: bytes) -> str:
        import chardet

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
    def open(self, newline: str | None = None) -> Iterator[TextIO]:
        with self.source.open() as file:
            try:
                yield io.TextIOWrapper(file, self.encoding, newline=newline)
            except UnicodeError as error:
                raise DataError(
                    f"{self.name} is not all {self.encoding} ({getattr(error, 'reason', error)}). "
                    "Pass its --encoding, or save it as UTF-8."
                ) from None

    def exactly(self) -> str:
        """With its own line endings, so that places in the text are places in the file."""
        self.source.check_size()
        with self.open(newline="") as file:
            return file.read()

    def lines(self) -> list[str]:
        self.source.check_size()
        with self.open() as file:
            return list(file)

    def blocks(self, size: int | None, exact: bool = False) -> Iterator[list[str]]:
        """Lines, all at once or about `size` characters at a time, up to any blank one near."""
        self.source.check_size()
        if size and self.source.size > size:
            with self.open() as file:  # a wrong byte should stop the job before it starts
                while file.read(size):
                    pass
        with self.open("" if exact else None) as file:
            while lines := file.readlines(size or -1):
                for line in islice(file, 200):
                    lines.append(line)
                    if line.isspace():
                        break
                yield lines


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
