"""The `headway` command."""

import atexit
import ctypes
import gc
import io
import os
import signal
import sys
import time
from contextlib import suppress
from types import FrameType

from headway.errors import HeadwayError, TrainingFailed

STARTED = time.monotonic()  # --minutes covers the imports too


def main() -> None:
    status = 1
    # Registered first, it runs last. Taking torch apart would last a third of a second.
    atexit.register(lambda: os._exit(status))
    _tune_process()
    sys.exit(status := _run())


def _run() -> int:
    """The exit status."""
    try:
        from headway.cli.commands import app

        try:
            app(prog_name="headway")
        finally:
            with suppress(BrokenPipeError):
                print(end="", flush=True)
    except SystemExit as ending:
        return int(ending.code or 0)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except HeadwayError as error:
        if not error.is_echo:
            print(f"headway: {error}", file=sys.stderr)
        return 1 if isinstance(error, TrainingFailed) else 2
    except OSError as error:  # such as a full disk under standard output
        print(f"headway: {error}.", file=sys.stderr)
        return 1
    return 0


def _as_ctrl_c(number: int, frame: FrameType | None) -> None:
    """Job schedulers and containers stop a program with SIGTERM, and that too should save."""
    signal.signal(number, signal.SIG_IGN)  # a scheduler and torchrun may each send one
    handler = signal.getsignal(signal.SIGINT)
    (handler if callable(handler) else signal.default_int_handler)(number, frame)


def _tune_process() -> None:
    """Settings for the whole process, which is why the library itself leaves them alone."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write any character, in any locale
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    signal.signal(signal.SIGTERM, _as_ctrl_c)
    gc.set_threshold(700_000)  # importing torch would otherwise set off hundreds of collections
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # large tensors fault in 2 MB at a time
    if "OMP_WAIT_POLICY" not in os.environ:
        # A thread that spins for milliseconds keeps its core from the one that it is waiting for.
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        # Keep freed memory, or each step pays to fault its tensors in again.
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 1 << 29)
        mallopt(mmap_threshold, 1 << 25)
