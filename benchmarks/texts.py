"""Training and test texts."""

import csv
import sysconfig
from pathlib import Path

_SHAKESPEARE_TRAIN_BYTES = 1_003_854


def shakespeare(data: Path) -> tuple[str, str]:
    text = _read(data / "shakespeare/input.txt")  # ASCII, so bytes are characters
    return text[:_SHAKESPEARE_TRAIN_BYTES], text[_SHAKESPEARE_TRAIN_BYTES:]


def news(data: Path) -> tuple[str, str]:
    def articles(name: str) -> str:
        with (data / "bbc_news" / name).open(encoding="utf-8") as file:
            return "\n\n".join(row["text"] for row in csv.DictReader(file))

    return articles("train.csv"), articles("test.csv")[:200_000]


def german(data: Path) -> tuple[str, str]:
    return _read(data / "multi30k/train.de"), _read(data / "multi30k/test_2016_flickr.de")


def code(data: Path) -> tuple[str, str]:
    def sources(pattern: str) -> str:
        return "".join(map(_read, sorted(Path(sysconfig.get_path("stdlib")).glob(pattern))))

    return sources("*.py"), sources("email/*.py")[:200_000]


def write(texts: tuple[str, str], folder: Path) -> tuple[Path, Path]:
    paths = folder / "train.txt", folder / "test.txt"
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text, encoding="utf-8")
    return paths


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def column(path: Path, name: str = "text") -> list[str]:
    with path.open(encoding="utf-8") as file:
        return [row[name] for row in csv.DictReader(file)]
