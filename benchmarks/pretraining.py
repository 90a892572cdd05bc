"""Training from scratch, given only --minutes, beside nanoGPT's recipe."""

import json
from pathlib import Path

from benchmarks import texts
from benchmarks.process import compile_kernels, report, run, train


def shakespeare(data: Path, folder: Path) -> None:
    files = texts.write(texts.shakespeare(data), folder)
    compile_kernels()
    seconds, _ = _baseline("nanoGPT's recipe", files)
    _baseline("  the same, tuned", files, "--tuned")
    _headway("Headway, 1/16 of the time", files, seconds / 16, seconds)
    _headway("Headway, 1/8 of the time", files, seconds / 8, seconds, target=2.72)
    _headway("Headway, the same time", files, seconds, seconds, target=2.22)


def other_text(data: Path, folder: Path) -> None:
    for source in texts.news, texts.german, texts.code:
        files = texts.write(source(data), folder)
        compile_kernels()
        seconds, bits = _baseline(f"{source.__name__}: nanoGPT's recipe", files)
        _headway(f"{source.__name__}: Headway, 1/8 of the time", files, seconds / 8, seconds, bits)


def twenty_minutes(data: Path, folder: Path) -> None:
    _headway("Headway, 20 minutes", texts.write(texts.shakespeare(data), folder), 1200, target=2.12)


def _baseline(name: str, files: tuple[Path, Path], *options: str) -> tuple[float, float]:
    finished = run("benchmarks.nanogpt", *files, *options)
    scores = json.loads(finished.output)
    seconds, bits = finished.seconds - scores["scoring_seconds"], scores["bits_per_byte"]
    separate = f"({scores['separate_windows']:.3f} in separate windows)"
    report(name, f"{seconds:6.1f} s  {bits:.3f} bits a byte {separate}")
    return seconds, bits


def _headway(
    name: str, files: tuple[Path, Path], budget: float, baseline: float = 0, target: float = 0
) -> None:
    model = files[0].with_name("model")
    seconds = train(files[0], model, "--minutes", budget / 60).seconds
    scores = json.loads(run("headway", "eval", "generate", model, files[1], "--json").output)
    bits = scores["bits_per_byte"]
    ratio = f"  {baseline / seconds:.1f}x sooner" if baseline else ""
    wanted = f"{target:.2f} within {budget:.1f} s" if target else ""
    figures = f"{seconds:6.1f} s  {bits:.3f} bits a byte{ratio}"
    report(name, figures, wanted, bits <= target and seconds <= budget)
