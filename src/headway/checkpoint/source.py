"""Where a checkpoint's files come from."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from headway.checkpoint import files
from headway.errors import HeadwayError, ModelError


class SourceError(ModelError):
    """One whose message is whole, and names the model."""


class Source(ABC):
    name: str  # safe to publish
    location: str  # opens exactly this again
    given: str  # as the user wrote it
    names: set[str]  # of its files
    _latest = "config.json"

    @abstractmethod
    def _fetch(self, name: str) -> Path: ...

    def size_to_fetch(self, name: str) -> int | None:
        """In bytes: 0 for a file that is at hand, None where there is no telling."""
        return 0

    def path(self, name: str) -> Path:
        self._latest = name
        if name not in self.names:
            raise self.lacks(name)
        return self._fetch(name)

    def lacks(self, name: str) -> SourceError:
        return SourceError(f"{self.given} is not a whole model: it has no {name}.")

    def text(self, name: str) -> str:
        return self.path(name).read_text(encoding="utf-8")

    def json(self, name: str) -> dict[str, Any]:
        if not isinstance(value := json.loads(self.text(name)), dict):
            raise ValueError("it holds no JSON object")
        return value

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Whatever goes wrong in this block is put down to the file that was opened last."""
        try:
            yield
        except SourceError, MemoryError:
            raise
        except HeadwayError as error:
            raise SourceError(f"Cannot load {self.given}: {str(error).rstrip('.')}.") from None
        except Exception as error:  # `tokenizers` raises nothing narrower
            fault = f"is damaged ({str(error).partition(chr(10))[0]:.200})"
            if isinstance(error, KeyError):
                fault = f"lacks {error}"
            elif isinstance(error, OSError):
                fault = f"cannot be read ({error.strerror or error})"
            raise SourceError(f"Cannot load {self.given}: {self._latest} {fault}.") from error


def module_settings(folder: Path) -> set[str]:
    """sentence-transformers keeps these in folders of their own."""
    return {f"{path.parent.name}/{path.name}" for path in folder.glob("[0-9]*/config.json")}


class Folder(Source):
    def __init__(self, folder: Path) -> None:
        if folder.is_file():
            raise SourceError(f"{folder} is a file. Name the folder that holds the model.")
        if not folder.is_dir():
            raise SourceError(f"There is no model folder at {folder}. `headway train` makes one.")
        self.folder = folder.resolve()
        self.name, self.location, self.given = self.folder.name, str(self.folder), str(folder)
        self.names = set(files.visible_files(self.folder)) | module_settings(self.folder)

    def _fetch(self, name: str) -> Path:
        return files.current(self.folder, name)
