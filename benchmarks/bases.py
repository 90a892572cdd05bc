"""The candidates for the default base, on subsets, scored on validation data."""

import time
from pathlib import Path

import headway
from benchmarks.finetuning import shuffled
from benchmarks.process import compile_kernels, report

BASES = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-MiniLM-L12-v2",
    "distilbert/distilroberta-base",
    "FacebookAI/roberta-base",
]


def compare(data: Path, folder: Path) -> None:
    def rows(name: str, *columns: str) -> list[dict]:
        return [dict(zip(columns, row, strict=True)) for row in shuffled(data / name)]

    banking, plain = rows("banking77/train.csv", "text", "label"), ("text", "label")
    pairs = "sentence1", "sentence2", "score"
    subsets = [
        ("banking77", banking[2000:2616], banking[:2000], None, "accuracy"),
        ("banking77", banking[2000:5000], banking[:2000], 2, "accuracy"),
        (
            "tweets",
            rows("tweets/train.csv", *plain)[:3000],
            rows("tweets/valid.csv", *plain),
            2,
            "macro_recall",
        ),
        (
            "stsb",
            rows("stsb/train.csv", *pairs)[:2000],
            rows("stsb/dev.csv", *pairs),
            2,
            "spearman",
        ),
    ]
    options = {"out": folder / "model", "overwrite": True, "quiet": True, "threads": 1}
    compile_kernels()
    for base in BASES:
        print(base)
        for name, train, scored, epochs, metric in subsets:
            start = time.perf_counter()
            model = headway.train(
                "classify",
                train,
                base=base,
                epochs=epochs,
                valid_fraction=0,
                test=scored,
                **options,
            )
            seconds, score = time.perf_counter() - start, model.metrics["test"][metric]
            figures = f"{seconds:6.0f} s  {metric} {score:.1f}"
            report(f"  {name}, {len(train):,} rows", figures)
