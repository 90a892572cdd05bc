"""What `auto` and `int8` cost in quality against fp32, and what `int8` saves in memory."""

import json
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import sacrebleu

import headway
from benchmarks import texts
from benchmarks.process import compile_kernels, report
from benchmarks.reading import SST2, briefly_trained
from headway.tasks.answer.metrics import marks
from headway.tasks.writing.metrics import rouge

_BOUNDS = {"label": (99.5, 99.0), "perplexity": (0.5, 2.0), "score": (0.2, 0.4)}
_FASTER = "auto", "int8"


def _each_way(name: str, work: Callable[[headway.Model], object]) -> list:
    return [work(headway.load(name, precision=x, quiet=True)) for x in ("fp32", *_FASTER)]


def _same_labels(name: str, inputs: list) -> None:
    exact, *others = _each_way(name, lambda model: [x.label for x in model.classify(inputs)])
    for precision, labels, bound in zip(_FASTER, others, _BOUNDS["label"], strict=True):
        same = 100 * np.mean(np.array(labels) == exact)
        figures = f"{same:.1f}% of {len(inputs):,} labels the same"
        report(f"{Path(name).name}, {precision}", figures, f"{bound}%", same >= bound)


def _perplexity(name: str, text: str) -> None:
    exact, *others = _each_way(name, lambda model: model.evaluate("generate", [text])["perplexity"])
    for precision, found, bound in zip(_FASTER, others, _BOUNDS["perplexity"], strict=True):
        change = 100 * (found / exact - 1)
        figures = f"perplexity {found:.2f}, {change:+.2f}%"
        report(f"{Path(name).name}, {precision}", figures, f"{bound}%", change <= bound)


def _score(
    name: str, metric: str, each: Callable[[headway.Model], Sequence], total: Callable = np.mean
) -> None:
    """`total` makes a score of each example's figures. A loss that chance explains passes."""
    exact, *others = map(np.array, _each_way(name, each))
    samples = np.random.default_rng(0).integers(len(exact), size=(1000, len(exact)))
    for precision, found, bound in zip(_FASTER, others, _BOUNDS["score"], strict=True):
        change = total(found) - total(exact)
        low, high = np.percentile([total(found[x]) - total(exact[x]) for x in samples], [2.5, 97.5])
        figures = f"{metric} {total(found):.2f}, {change:+.2f} ({low:+.2f} to {high:+.2f})"
        met = change >= -bound or high >= 0
        report(f"{Path(name).name}, {precision}", f"{figures} on {len(exact):,}", str(bound), met)


def _lines(path: Path) -> list:
    return path.read_text(encoding="utf-8").splitlines()


def encoders(data: Path, folder: Path) -> None:
    reviews = texts.column(data / "sst2/test.csv")[:1000]
    _same_labels(SST2, reviews)
    for base in "bert-base-uncased", "FacebookAI/roberta-base", "answerdotai/ModernBERT-base":
        _same_labels(briefly_trained(base, data, folder), reviews)
    _same_labels(briefly_trained(base, data, folder, steps=270), reviews)  # fewer close calls
    squad = json.loads((data / "squad/dev-v1.1-part1.json").read_text(encoding="utf-8"))
    asked = [
        ({"question": each["question"], "context": x["context"]}, each["answers"])
        for article in squad["data"]
        for x in article["paragraphs"]
        for each in x["qas"]
    ][::5][:1000]

    def f1s(model: headway.Model) -> list[float]:
        found = zip(model.answer([question for question, _ in asked]), asked, strict=True)
        return [
            100 * marks(x.answer, [each["text"] for each in right])[1] for x, (_, right) in found
        ]

    _score("distilbert/distilbert-base-cased-distilled-squad", "F1", f1s)


def decoders(data: Path, folder: Path) -> None:
    for name in "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M":
        _perplexity(name, texts.news(data)[1][:30_000])


def encoder_decoders(data: Path, folder: Path) -> None:
    sources, wanted = (_lines(data / f"multi30k/test_2016_flickr.{side}") for side in ("en", "de"))
    metric = sacrebleu.BLEU(effective_order=True)

    def counts(model: headway.Model) -> list[list[int]]:
        found = zip(model.translate(sources, target_lang="de"), wanted, strict=True)
        scores = (metric.sentence_score(x.text, [reference]) for x, reference in found)
        return [[*x.counts, *x.totals, x.sys_len, x.ref_len] for x in scores]

    def bleu(rows: np.ndarray) -> float:
        sums = rows.sum(0).tolist()
        return metric.compute_bleu(sums[:4], sums[4:8], *sums[8:]).score

    for name in "google-t5/t5-small", "google/flan-t5-small":
        _score(name, "BLEU", counts, bleu)
    for name, text, summary in (
        ("news_summaries/cnndm_100.jsonl", "article", "highlights"),
        ("dialogsum/dev.jsonl", "dialogue", "summary"),
    ):
        _summaries([(x[text], x[summary]) for x in map(json.loads, _lines(data / name))][:300])
    # A BBC article's headline and first paragraph sum up the rest.
    articles = [x.split("\n\n") for x in texts.column(data / "bbc_news/test.csv")]
    _summaries([("\n\n".join(x[2:]), " ".join(x[:2])) for x in articles if len(x) > 3][:300])


def _summaries(pairs: list[tuple[str, str]]) -> None:
    def rouges(model: headway.Model) -> list[float]:
        found = zip(model.summarize([text for text, _ in pairs]), pairs, strict=True)
        return [rouge([x.text], [[reference]])["rouge1"] for x, (_, reference) in found]

    _score("facebook/bart-large-cnn", "ROUGE-1", rouges)


def bounds(data: Path, folder: Path) -> None:
    for family in encoders, decoders, encoder_decoders:
        family(data, folder)


def memory(data: Path, folder: Path) -> None:
    compile_kernels()
    for name in (
        SST2,
        "answerdotai/ModernBERT-base",
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M",
        "facebook/bart-large-cnn",
    ):
        exact, small = (_loaded(name, x) for x in ("fp32", "int8"))
        figures = f"{small[0]:,} MB against {exact[0]:,}: {small[0] / exact[0]:.2f}"
        report(Path(name).name, f"{figures}; at the peak, {small[1]:,} against {exact[1]:,}")


def _loaded(name: str, precision: str) -> list[int]:
    """With the allocator's own settings, as in a user's program."""
    return json.loads(subprocess.check_output([sys.executable, "-m", __name__, name, precision]))


def _megabytes(field: str) -> int:
    """Linux only."""
    (line,) = (x for x in _lines(Path("/proc/self/status")) if x.startswith(field))
    return int(line.split()[1]) * 1024 // 10**6


if __name__ == "__main__":  # what loading adds to a process that has imported all that it needs
    compile_kernels()
    load, before = headway.load, _megabytes("VmRSS")
    model = load(sys.argv[1], precision=sys.argv[2], quiet=True)
    print([_megabytes(field) - before for field in ("VmRSS", "VmHWM")])
