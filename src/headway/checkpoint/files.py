"""Writing files so that a crash leaves the old version or the new one, never a part or a mix."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from headway.errors import ModelError

_INCOMING = ".headway-incoming"
_GONE = ".gone"  # an incoming NAME.gone stands for the removal of NAME


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def beside(folder: Path, suffix: str) -> Path:
    named = folder if folder.name not in ("", "..") else folder.resolve()
    return named.parent / f"{named.name}{suffix}"


def replace_file(path: Path, write: Callable[[Path], None]) -> None:
    partial = path.with_name(path.name + ".partial")
    with explaining_failure(path):
        try:
            write(partial)
            flush(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def replacing_files(folder: Path, obsolete: Iterable[str] = ()) -> Iterator[Path]:
    """A staging folder whose files then replace their namesakes in `folder`, all or none.

    One rename commits them. Until they have all been moved into place, `current` finds them.
    The `obsolete` files that get no successor are removed by the same commit.
    """
    staging = folder / f"{_INCOMING}.partial"
    with explaining_failure(folder):
        _move_in(folder)
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        try:
            yield staging
            for name in obsolete:
                if not (staging / name).exists():
                    (staging / f"{name}{_GONE}").touch()
            for path in staging.iterdir():
                flush(path)
            staging.rename(folder / _INCOMING)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        _move_in(folder)


def current(folder: Path, name: str) -> Path:
    incoming = folder / _INCOMING / name
    gone = incoming.with_name(incoming.name + _GONE)
    return incoming if incoming.exists() or gone.exists() else folder / name


def visible_files(folder: Path) -> list[str]:
    """The folder's contents, apart from what an unfinished write left."""
    incoming = {path.name for path in (folder / _INCOMING).glob("*")}
    gone = {name for name in incoming if name.endswith(_GONE)}
    names = {path.name for path in folder.glob("*") if not path.name.startswith(_INCOMING)}
    return sorted((names | incoming) - gone - {name.removesuffix(_GONE) for name in gone})


def _move_in(folder: Path) -> None:
    if (incoming := folder / _INCOMING).exists():
        for path in list(incoming.iterdir()):
            if path.suffix == _GONE:
                (folder / path.stem).unlink(missing_ok=True)
                path.unlink()
            else:
                path.replace(folder / path.name)
        incoming.rmdir()


def flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ModelError(
            f"Cannot write {path}: {reason}. Make room or choose another --out."
        ) from None
