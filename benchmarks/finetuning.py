"""Fine-tuning classifiers: speed beside the Trainer of `transformers`, and quality."""

import csv
import json
import random
from functools import partial
from pathlib import Path

from benchmarks.process import Finished, compile_kernels, report, run

DISTILBERT = "distilbert/distilbert-base-uncased"
_BATCH = 32
# Steps for Headway and the tuned Trainer, steps for the default one, and the ratios wanted.
_SLICES = {"banking77": (100, 12, 4, 1.6), "tweets": (50, 10, 4, 1.6), "bbc_news": (4, 2, 3, 1.4)}


def training_speed(data: Path, folder: Path) -> None:
    from headway.checkpoint.stored import Stored

    tokenizer = Stored(DISTILBERT).tokenizer
    compile_kernels()
    for name, (steps, fewer, *targets) in _SLICES.items():
        rows = shuffled(data / name / "train.csv")[: steps * _BATCH]
        encoded = tokenizer.core.encode_batch([text for text, _ in rows], add_special_tokens=False)
        # The Trainer reads only a text's first 512 tokens, so neither side is given more.
        rows = [(x[: e.offsets[:509][-1][1]], y) for (x, y), e in zip(rows, encoded, strict=True)]
        tokens = sum(min(len(each.ids), 509) + 2 for each in encoded) / len(rows)
        table = _write(folder / "slice.csv", rows)

        options = "--freeze", 0, "--epochs", 1, "--batch-size", _BATCH, "--valid-fraction", 0
        finished = _train(table, folder, "--base", DISTILBERT, "--log-every", 1, *options)
        log = (folder / "model/metrics.jsonl").read_text().splitlines()
        rate, peak = _rate([json.loads(line)["seconds"] for line in log]), finished.peak_bytes
        report(f"{name}: Headway", _figures(rate, tokens, peak))
        peers = [("default", _write(folder / "few.csv", rows[: fewer * _BATCH])), ("tuned", table)]
        for (peer, path), target in zip(peers, targets, strict=True):
            theirs, (_, _, their_peak) = _trainer(path, tuned=peer == "tuned")
            figures = f"{_figures(theirs, tokens, their_peak)}  {rate / theirs:.2f}x"
            met = rate >= target * theirs and peak <= their_peak
            report(f"  {peer} Trainer", figures, f"{target}x in no more memory", met)


def banking(data: Path, folder: Path) -> None:
    compile_kernels()
    rows = shuffled(data / "banking77/train.csv")
    rate, finished = _trainer(_write(folder / "slice.csv", rows[: 100 * _BATCH]), tuned=True)
    theirs = finished.seconds + (5 * len(rows) - 100 * _BATCH) / rate  # a whole process, as ours is
    report("tuned Trainer, 5 epochs, from 100 steps", f"{theirs:6.0f} s")
    runs = [
        _trained_and_tested(data / "banking77", folder, "--base", DISTILBERT, "--seed", seed)
        for seed in (0, 1)
    ]
    for seed, (scores, seconds) in enumerate(runs):
        report(f"Headway, seed {seed}", f"{seconds:6.0f} s  accuracy {scores['accuracy']:.2f}")
    accuracy, seconds = sum(x["accuracy"] for x, _ in runs) / 2, sum(x for _, x in runs) / 2
    figures = f"{seconds:6.0f} s  accuracy {accuracy:.2f}  {theirs / seconds:.2f}x sooner"
    report("  mean", figures, "92.8, 4x sooner", accuracy >= 92.8 and 4 * seconds <= theirs)


def published_sst2(data: Path, folder: Path) -> None:
    model, table = f"{DISTILBERT}-finetuned-sst-2-english", data / "sst2/glue_dev.tsv"
    scores = json.loads(
        run("headway", "eval", "classify", model, table, "--json", "--precision", "fp32").output
    )
    right = round(scores["accuracy"] * scores["examples"] / 100)
    report("DistilBERT SST-2", f"{right} of {scores['examples']}", "794", right == 794)


def _with_defaults(name: str, metric: str, target: float, data: Path, folder: Path) -> None:
    compile_kernels()
    options = ["--best-by", metric] if metric == "macro_recall" else []
    scores, seconds = _trained_and_tested(data / name, folder, *options)
    figures = f"{seconds:6.0f} s  {metric} {scores[metric]:.2f}"
    report(name, figures, str(target), scores[metric] >= target)


DEFAULT_ROWS = {
    name: partial(_with_defaults, name, metric, target)
    for name, metric, target in [
        ("tweets", "macro_recall", 71.3),
        ("stsb", "spearman", 86),
        ("bbc_news", "accuracy", 97.5),
        ("goemotions", "macro_f1", 48),
    ]
}


def _trained_and_tested(source: Path, folder: Path, *options: object) -> tuple[dict, float]:
    """The time is of the whole training command."""
    seconds = _train(source / "train.csv", folder, *options).seconds
    arguments = "eval", "classify", folder / "model", source / "test.csv", "--json", "--quiet"
    return json.loads(run("headway", *arguments).output), seconds


def _train(table: Path, folder: Path, *options: object) -> Finished:
    out = "--out", folder / "model", "--overwrite", "--quiet"
    return run("headway", "train", "classify", table, *out, *options)


def _trainer(table: Path, tuned: bool) -> tuple[float, Finished]:
    finished = run("benchmarks.trainer", "classify", DISTILBERT, table, *["--tuned"] * tuned)
    return _rate(json.loads(finished.output)["ends"]), finished


def _rate(step_ends: list[float]) -> float:
    """Examples a second, after the first step."""
    return _BATCH * (len(step_ends) - 1) / (step_ends[-1] - step_ends[0])


def _figures(rate: float, tokens: float, peak: int) -> str:
    return f"{rate:6.1f} examples/s  {rate * tokens:5,.0f} tokens/s  {peak / 1e9:5.2f} GB"


def shuffled(path: Path) -> list:
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.reader(file))[1:]
    random.Random(0).shuffle(rows)
    return rows


def _write(path: Path, rows: list) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return path
