"""Scores for translating, summarizing, answering and tagging, and agreement with `transformers`."""

import json
import time
from pathlib import Path

import torch

import headway
from benchmarks.finetuning import DISTILBERT
from benchmarks.process import compile_kernels, report, run

SQUAD_DEV = "squad/dev-v1.1-part1.json", "squad/dev-v1.1-part2.json"


def _train(task: str, table: Path, folder: Path, *options: object) -> float:
    compile_kernels()
    out = "--out", folder / "model", "--overwrite", "--quiet"
    return run("headway", "train", task, table, *out, *options).seconds


def _score(task: str, model: object, table: Path, *options: object) -> dict:
    return json.loads(
        run("headway", "eval", task, model, table, *options, "--json", "--quiet").output
    )


def _show(name: str, scores: dict, metric: str, target: float, seconds: float = 0) -> None:
    figures = f"{seconds:6.0f} s  " * bool(seconds) + f"{metric} {scores[metric]:.2f}"
    figures += f"; {scores['cut_off']} did not stop" if "cut_off" in scores else ""
    report(name, figures, str(target), scores[metric] >= target)


def _on_squad(model: object, data: Path) -> dict:
    parts = [_score("answer", model, data / name) for name in SQUAD_DEV]
    return {"f1": sum(x["f1"] * x["examples"] for x in parts) / sum(x["examples"] for x in parts)}


def _multi30k(data: Path, split: str) -> tuple:
    return data / f"multi30k/{split}.en", "--target", data / f"multi30k/{split}.de"


def published_squad(data: Path, folder: Path) -> None:
    scores = _on_squad("distilbert/distilbert-base-cased-distilled-squad", data)
    _show("DistilBERT SQuAD, published 87.1", scores, "f1", 86.8)


def squad(data: Path, folder: Path) -> None:
    seconds = _train("answer", data / "squad/new_wiki_v1.0.json", folder, "--base", DISTILBERT)
    _show("DistilBERT on new_wiki", _on_squad(folder / "model", data), "f1", 68, seconds)


def wnut(data: Path, folder: Path) -> None:
    options = "--valid", data / "wnut17/dev.conll", "--base", DISTILBERT
    seconds = _train("tag", data / "wnut17/train.conll", folder, *options)
    scores = _score("tag", folder / "model", data / "wnut17/test.conll")
    _show("DistilBERT on wnut17", scores, "f1", 42, seconds)


def dialogsum(data: Path, folder: Path) -> None:
    options = "--base", "google/flan-t5-small", "--epochs", 1
    seconds = _train("summarize", data / "dialogsum/train.jsonl", folder, *options)
    scores = _score("summarize", folder / "model", data / "dialogsum/test.jsonl")
    _show("flan-t5-small on dialogsum", scores, "rouge1", 40, seconds)


def decoder_translates(data: Path, folder: Path) -> None:
    source, *target = _multi30k(data, "train")
    options = "--base", "distilbert/distilgpt2", "--minutes", 15
    seconds = _train("translate", source, folder, *target, *options)
    scores = _score("translate", folder / "model", *_multi30k(data, "test_2016_flickr"))
    _show("distilgpt2 on multi30k", scores, "bleu", 10, seconds)


def translation_from_scratch(data: Path, folder: Path) -> None:
    import sacrebleu

    train, test = _multi30k(data, "train"), _multi30k(data, "test_2016_flickr")
    seconds = _train("translate", train[0], folder, *train[1:])
    _show(
        "Headway, default options",
        _score("translate", folder / "model", *test),
        "bleu",
        33,
        seconds,
    )
    if seconds > 300:
        seconds = _train("translate", train[0], folder, *train[1:], "--minutes", 4.5)
    greedy = _score("translate", folder / "model", *test, "--beams", 1)["bleu"]
    report("  greedy", f"{seconds:6.0f} s  bleu {greedy:.2f}")
    lines = run("benchmarks.torch_transformer", train[0], train[2], test[0], 15).output.splitlines()
    theirs = sacrebleu.corpus_bleu(lines, [test[2].read_text(encoding="utf-8").splitlines()]).score
    met = greedy >= theirs and 3 * seconds <= 900
    report("torch.nn.Transformer, greedy", f"   900 s  bleu {theirs:.2f}", "in a third", met)


def same_tokens(data: Path, folder: Path) -> None:
    """In fp32, with the checkpoint's own settings. Both sides are timed once, after loading."""
    sentences = _multi30k(data, "test_2016_flickr")[0].read_text(encoding="utf-8").splitlines()
    lines = (data / "news_summaries/cnndm_100.jsonl").read_text(encoding="utf-8").splitlines()
    articles = [json.loads(line)["article"] for line in lines[:5]]
    options = {"target_lang": "de", "no_split": True}
    _compare("google-t5/t5-small", "translate", "translation_en_to_de", sentences[:200], options)
    _compare("facebook/bart-large-cnn", "summarize", "summarization", articles, {})


def _compare(name: str, task: str, preset: str, texts: list[str], options: dict) -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, start = headway.load(name, precision="fp32"), time.perf_counter()
    ours, seconds = getattr(model, task)(texts, **options), time.perf_counter() - start
    del model

    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    settings = dict(network.config.task_specific_params[preset])
    prefix, same, start = settings.pop("prefix", ""), 0, time.perf_counter()
    order = sorted(range(len(texts)), key=lambda number: len(texts[number]))
    for first in range(0, len(texts), 32):
        part = order[first : first + 32]
        inputs = tokenizer([prefix + texts[n] for n in part], return_tensors="pt", padding=True)
        written = tokenizer.batch_decode(
            network.generate(**inputs, **settings), skip_special_tokens=True
        )
        same += sum(ours[n].text == text.strip() for n, text in zip(part, written, strict=True))
    theirs = time.perf_counter() - start
    figures = f"{same} of {len(texts)} the same; {seconds:.1f} s against {theirs:.1f} s"
    report(name, f"{figures}  {theirs / seconds:.1f}x", "all", same == len(texts))


def default_bases(data: Path, folder: Path) -> None:
    """Each task's default beside another, in the same time, on validation data."""
    for side in "en", "de":
        lines = (data / f"multi30k/train.{side}").read_text(encoding="utf-8").splitlines(True)
        (folder / f"few.{side}").write_text("".join(lines[:2000]), encoding="utf-8")
    wnut17 = data / "wnut17/train.conll", "--valid", data / "wnut17/dev.conll"
    trials = [
        ("translate", (folder / "few.en", "--target", folder / "few.de"), 1, "bleu"),
        ("summarize", (data / "dialogsum/train.jsonl",), 1.5, "rouge1"),
        ("answer", (data / "squad/new_wiki_v1.0.json",), 0.7, "f1"),
        ("tag", wnut17, 2.5, "f1"),
    ]
    others = "scratch", "google-t5/t5-small", DISTILBERT, "distilbert/distilbert-base-cased"
    for (task, (table, *options), minutes, metric), other in zip(trials, others, strict=True):
        for base in [], ["--base", other]:
            seconds = _train(task, table, folder, *options, *base, "--minutes", minutes)
            info = json.loads((folder / "model/headway.json").read_text(encoding="utf-8"))
            figures = f"{seconds:4.0f} s  {metric} {info['metrics']['validation'][metric]:.1f}"
            report(f"{task}: {info.get('base', 'scratch')}", figures)


ROWS = {
    "task-bases": default_bases,
    "same-tokens": same_tokens,
    "multi30k": translation_from_scratch,
    "multi30k-gpt2": decoder_translates,
    "dialogsum": dialogsum,
    "published-squad": published_squad,
    "squad": squad,
    "wnut17": wnut,
}
