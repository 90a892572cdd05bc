"""Kills a run at random moments and resumes it. Each try is forked, which spares it the imports."""

import os
import random
import signal
import sys
import time
from pathlib import Path

import headway.api
from headway.checkpoint import files

OPTIONS = {"layers": 1, "width": 32, "context_length": 16, "batch_size": 8, "dropout": 0.1}
OPTIONS |= {"steps": 60, "save_every": 2, "eval_every": 9, "precision": "fp32", "quiet": True}


def attempt(out, seconds=None, at_flush=None):
    """Whether it was killed: so long after its first flush of a file, or just before the n-th."""
    begun, beginning = os.pipe()
    if child := os.fork():
        os.close(beginning)
        if seconds and os.read(begun, 1):
            time.sleep(seconds)
            os.kill(child, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL), status
        return bool(status)
    flush, flushes = files.flush, []

    def flushing(path):
        flushes.append(path)
        os.write(beginning, b"!")
        if len(flushes) == at_flush:
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        flush(path)

    files.flush = flushing
    headway.train("generate", sys.argv[1], out=out, resume=True, **OPTIONS)
    os._exit(0)


started = time.monotonic()
attempt("unbroken")
draw, whole, kills, runs = random.Random(0), time.monotonic() - started, 0, 0
while kills < 20:
    runs += 1
    while attempt(
        f"run-{runs}", *draw.choice([(draw.uniform(0, whole / 3),), (None, draw.randint(1, 14))])
    ):
        kills += 1
    assert not Path(f"run-{runs}.checkpoint").exists()
