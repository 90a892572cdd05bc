"""Whole commands: from cold, on a busy machine, on an older CPU, and on a million rows."""

import compileall
import csv
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import headway
from benchmarks import texts
from benchmarks.process import compile_kernels, report, run, train

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SMOL = "HuggingFaceTB/SmolLM2-135M"
_AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
_AVX2 |= {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
_AVX2 |= {"ATEN_CPU_CAPABILITY": "avx2"}


def cold_start(data: Path, folder: Path) -> None:
    """With the model downloaded, the kernels compiled and the hub not asked."""
    compile_kernels()
    compileall.compile_dir(Path(headway.__file__).parent, quiet=1)  # as pip has done for the peer
    offline = {"environment": {"HF_HUB_OFFLINE": "1"}}
    saved = folder / "saved"  # its weights have checksums, which loading checks
    tuning = "--base", SST2, "--steps", 1, "--valid-fraction", 0, "--out", saved, "--quiet"
    run("headway", "train", "classify", data / "sst2/test.csv", *tuning)
    for work, verb, name, options in (
        ("classify", "classify", SST2, ()),
        ("from a saved folder", "classify", saved, ()),
        ("generate", "generate", SMOL, ("--max-new-tokens", 20)),
    ):
        commands = {
            x: ("headway", verb, name, "What a day", *options, "--precision", x)
            for x in ("auto", "int8")
        }
        commands["pipeline"] = "benchmarks.pipeline", verb, name, "What a day"
        for command in commands.values():
            run(*command)  # which downloads what it needs
        turns = [{x: run(*c, **offline).seconds for x, c in commands.items()} for _ in range(5)]
        *ours, (_, theirs) = ((x, min(turn[x] for turn in turns)) for x in commands)
        for precision, seconds in ours:
            figures = f"{seconds:.1f} s against {theirs:.1f} s: {seconds / theirs:.2f}"
            report(f"{work}, {precision}", figures, "0.5", 2 * seconds <= theirs)
    seconds = min(run("headway", "--help").seconds for _ in range(5))
    report("--help", f"{seconds:.2f} s", "0.3 s", seconds <= 0.3)


def beside_a_busy_process(data: Path, folder: Path) -> None:
    compile_kernels()
    text, _ = texts.write(texts.shakespeare(data), folder)
    reviews = data / "sst2/train.csv"
    tuning = "--base", SST2, "--steps", 30, "--valid-fraction", 0, "--out", folder / "c", "--quiet"
    writing = "headway", "generate", SMOL, "Once", "--min-new-tokens", 600, "--max-new-tokens", 600
    jobs: dict[str, Callable] = {
        "training from scratch": lambda: train(text, folder / "g", "--steps", 400),
        "fine-tuning": lambda: run("headway", "train", "classify", reviews, *tuning, "--overwrite"),
        "decoding, auto": lambda: run(*writing),
        "decoding, int8": lambda: run(*writing, "--precision", "int8"),
    }
    for name, job in jobs.items():
        alone = job().seconds
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                share = alone / job().seconds
            finally:
                busy.kill()
        report(name, f"{alone:.0f} s alone; {share:.2f} of that speed", "a third", 3 * share >= 1)


def with_avx2_alone(data: Path, folder: Path) -> None:
    print(run(__name__, data, environment=_AVX2).output, end="")


def a_million_rows(data: Path, folder: Path) -> None:
    """With a model so small that reading, tokenizing and writing would show."""
    compile_kernels()
    model = folder / "model"
    options = "--base", "scratch", "--layers", 1, "--width", 64, "--steps", 100, "--quiet"
    run("headway", "train", "classify", data / "tweets/train.csv", "--out", model, *options)
    tweets = texts.column(data / "tweets/test.csv")
    for count in 250_000, 1_000_000:
        with (table := folder / "in.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("id", "text"), *enumerate(islice(cycle(tweets), count))])
        out = "--output", folder / "out.csv", "--overwrite", "--quiet"
        _, seconds, peak = run("headway", "classify", model, "--input", table, *out)
        report(f"{count:,} rows", f"{seconds:.0f} s, {peak / 1e9:.2f} GB")


def _compare_precisions(data: Path) -> None:
    from benchmarks.race import Contender, race

    reviews = texts.column(data / "sst2/test.csv")[:200]
    lengths = {"min_new_tokens": 32, "max_new_tokens": 32, "temperature": 0}
    work = [
        (
            "texts/s",
            SST2,
            reviews,
            1,
            lambda model, items: [x.label for x in model.classify(items)],
        ),
        ("tokens/s", SMOL, ["Once"], 32, lambda model, items: model.generate(items, **lengths)),
    ]
    for unit, name, items, per_item, use in work:
        models = {x: headway.load(name, precision=x, quiet=True) for x in ("fp32", "auto", "int8")}
        laps = race(items, {x: Contender(partial(use, model)) for x, model in models.items()})
        for precision, lap in laps.items():
            same = sum(a == b for a, b in zip(lap.results, laps["fp32"].results, strict=True))
            figures = f"{lap.rate * per_item:.1f} {unit}; {same} of {len(items)} as in fp32"
            report(f"{Path(name).name[:12]}, {precision}", figures)


if __name__ == "__main__":
    _compare_precisions(Path(sys.argv[1]))
