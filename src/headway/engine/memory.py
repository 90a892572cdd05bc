"""Memory that kernels reach by address."""

import threading

import numpy as np

_CHUNK = 32 << 20  # NumPy asks the system for huge pages from 4 MB up
_LINE = 64
_MOST_KEPT = 128 << 20
_of_this_thread = threading.local()


def aligned(size: int) -> int:
    return -(-size // _LINE) * _LINE


def block(size: int) -> tuple[np.ndarray, int]:
    """Bytes that start on a cache line, and their address."""
    whole = np.empty(size + _LINE, np.uint8)
    skip = -whole.ctypes.data % _LINE
    return whole[skip : skip + size], whole.ctypes.data + skip


class Store:
    """Hands out pieces one after another. They last as long as it does."""

    def __init__(self) -> None:
        self._chunks: list[np.ndarray] = []
        self._next = self._end = 0

    def take(self, size: int) -> int:
        if self._next + (size := aligned(size)) > self._end:
            chunk, self._next = block(max(size, _CHUNK))
            self._chunks.append(chunk)
            self._end = self._next + len(chunk)
        self._next += size
        return self._next - size


def workspace(size: int) -> tuple[np.ndarray, int]:
    """This thread's, reused, since fresh memory takes longer to fault in than to fill."""
    kept = getattr(_of_this_thread, "workspace", None)
    if kept is None or len(kept[0]) < size:
        kept = block(max(size * 5 // 4, 4 << 20))
        if size <= _MOST_KEPT:
            _of_this_thread.workspace = kept
    return kept
