"""Whether kernels have been compiled on this machine, found without the time to import Numba."""

import os
import sys
import zlib
from contextlib import suppress
from pathlib import Path

_HERE = Path(__file__).parent
SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in sorted(_HERE.glob("*.py"))))


def _marks(name: str) -> list[Path]:
    """Where Numba keeps its cache, in its order."""
    numba = [os.environ.get(f"NUMBA_{key}", "") for key in ("CACHE_DIR", "CPU_FEATURES")]
    key = zlib.crc32(repr([SOURCES, sys.prefix, sys.version, _HERE, numba]).encode())
    users = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "numba")  # noqa: PTH111
    folders = [Path(numba[0])] if numba[0] else [_HERE / "__pycache__", users]
    # Numba does not even read a cache that it cannot write to.
    folders = [x for x in folders if os.access(x, os.W_OK) or not x.exists()]
    return [folder / f"{name}-{key:08x}.compiled" for folder in folders]


def is_compiled(name: str) -> bool:
    return any(map(os.path.exists, _marks(name)))


def mark_compiled(name: str) -> None:
    for mark in _marks(name):
        with suppress(OSError):
            mark.parent.mkdir(parents=True, exist_ok=True)
            return mark.touch()
    return None
