"""Filling in a page's template, and writing the file."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from headway.checkpoint.files import replace_file
from headway.errors import ModelError, OptionError
from headway.options import as_path

ASSETS = Path(__file__).parent / "assets"


@cache
def _templates() -> Any:
    import jinja2

    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def render(template: str, **values: Any) -> str:
    """Every value is escaped."""
    return _templates().get_template(template).render(values)


def check_page(name: object, suffixes: list[str], overwrite: bool, option: str) -> None:
    """Refuse now what would fail once the work is done."""
    if (path := as_path(name)).suffix.lower() not in suffixes:
        raise OptionError(f"{option} {path} must end in one of {', '.join(suffixes)}.")
    if not os.access(path.parent, os.W_OK | os.X_OK) or not path.parent.is_dir() or path.is_dir():
        raise OptionError(f"Cannot write {path}. Choose a file in a folder that you can write to.")
    if path.exists() and not overwrite:
        raise OptionError(f"{path} exists. Pass --overwrite, or choose another {option}.")


def write_file(path: Path, content: str | Callable[[Path], None]) -> None:
    def write_text(partial: Path) -> None:
        partial.write_text(str(content), encoding="utf-8", errors="replace")

    try:
        replace_file(path, content if callable(content) else write_text)
    except ModelError as error:
        reason = getattr(error.__context__, "strerror", None)
        raise OptionError(f"Cannot write {path}: {reason}.") from None
