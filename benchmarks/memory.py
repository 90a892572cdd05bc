"""Peak memory on a corpus of 1 GB."""

import random
import signal
import subprocess
from pathlib import Path

from benchmarks import texts
from benchmarks.process import Finished, report, run, train


def within_a_budget(data: Path, folder: Path) -> None:
    corpus = _gigabyte(data, folder)
    _report("1 GB, --minutes 1", train(corpus, folder / "model", "--minutes", 1))
    _report("  --unit line", train(corpus, folder / "model", "--minutes", 1, "--unit", "line"))


def whole_corpus(data: Path, folder: Path) -> None:
    """Tokenizes all of it, then trains for some steps of an epoch that would take hours."""

    def interrupt_at_first_log(process: subprocess.Popen[str]) -> None:
        for line in process.stderr:
            if "tokens/s" in line:
                process.send_signal(signal.SIGINT)

    command = "headway", "train", "generate", _gigabyte(data, folder), "--out", folder / "model"
    finished = run(*command, "--epochs", 1, "--log-every", 5, watch=interrupt_at_first_log)
    _report("1 GB, --epochs 1, stopped after 5 steps", finished)


def _gigabyte(data: Path, folder: Path) -> Path:
    """The lines of all four texts, shuffled again and again."""
    sources = texts.shakespeare, texts.news, texts.german, texts.code
    lines = [line for source in sources for line in source(data)[0].encode().splitlines(True)]
    shuffle = random.Random(0).shuffle
    with (path := folder / "gigabyte.txt").open("wb") as file:
        while file.tell() < 1e9:
            shuffle(lines)
            file.writelines(lines)
    return path


def _report(name: str, finished: Finished) -> None:
    figures = f"{finished.seconds:6.1f} s  {finished.peak_bytes / 1e9:.2f} GB at the peak"
    report(name, figures, "under 2 GB", finished.peak_bytes < 2e9)
