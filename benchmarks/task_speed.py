"""Training speed of the tasks other than classifying, beside the Trainer of `transformers`."""

import json
import random
from pathlib import Path

from benchmarks.finetuning import DISTILBERT
from benchmarks.process import compile_kernels, report, run
from headway.checkpoint.stored import Stored

_FEWER_STEPS = 3  # for the default Trainer
_WINDOW = 384  # tokens; longer examples are left out, as the Trainer would only cut them


def _dialogues(data: Path, text: str, target: str) -> list:
    lines = (data / "dialogsum/train.jsonl").read_text(encoding="utf-8").splitlines()
    return [{text: row["dialogue"], target: " " + row["summary"]} for row in map(json.loads, lines)]


def _questions(data: Path) -> list:
    articles = json.loads((data / "squad/new_wiki_v1.0.json").read_text(encoding="utf-8"))["data"]
    return [
        {"question": each["question"], "context": paragraph["context"]}
        | {"answer": each["answers"][0]["text"], "answer_start": each["answers"][0]["answer_start"]}
        for article in articles
        for paragraph in article["paragraphs"]
        for each in paragraph["qas"]
    ]


def _sentences(data: Path) -> list:
    rows = [{"tokens": [], "tags": []}]
    for line in (data / "wnut17/train.conll").read_text(encoding="utf-8").splitlines():
        if not line.strip():
            rows.append({"tokens": [], "tags": []})
            continue
        for column, cell in zip(rows[-1].values(), line.split("\t"), strict=True):
            column.append(cell)
    return [row for row in rows if row["tokens"]]


# The task, base, rows (or None for plain text), batch size, steps and further options.
WORK = {
    "t5": (
        "summarize",
        "google/flan-t5-small",
        lambda x: _dialogues(x, "text", "summary"),
        16,
        12,
        [],
    ),
    "gpt2": ("generate", "openai-community/gpt2", None, 4, 6, []),
    "lora": (
        "generate",
        "HuggingFaceTB/SmolLM2-135M",
        lambda x: _dialogues(x, "prompt", "completion"),
        8,
        8,
        ["--lora", 8],
    ),
    "answer": ("answer", DISTILBERT, _questions, 16, 12, []),
    "tag": ("tag", DISTILBERT, _sentences, 32, 24, []),
}


def write_slice(name: str, data: Path, folder: Path, steps: int) -> Path:
    _, base, read, batch_size, *_ = WORK[name]
    tokenizer, path = Stored(base, quiet=True).tokenizer, folder / f"{name}-{steps}.jsonl"
    if read is None:
        ids = tokenizer.encode([(data / "shakespeare/input.txt").read_text()[:200_000]])[0]
        path = path.with_suffix(".txt")
        path.write_text(tokenizer.decode(ids[: 512 * batch_size * steps + 10]))
        return path
    random.Random(0).shuffle(rows := read(data))
    rows = rows[: 3 * batch_size * steps]
    sizes = map(len, tokenizer.encode([" ".join(map(str, row.values())) for row in rows]))
    rows = [row for row, size in zip(rows, sizes, strict=True) if size < _WINDOW - 10]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows[: batch_size * steps]))
    return path


def beside_the_trainer(name: str, data: Path, folder: Path) -> None:
    task, base, _, batch_size, steps, options = WORK[name]
    compile_kernels()
    path, options = write_slice(name, data, folder, steps), ["--batch-size", batch_size, *options]
    budget = "--steps", steps, "--freeze", 0, "--valid-fraction", 0, "--log-every", 1, "--quiet"
    ours = run(
        "headway", "train", task, path, "--base", base, "--out", folder / "m", *options, *budget
    )
    log = (folder / "m/metrics.jsonl").read_text().splitlines()
    ends = [json.loads(line)["seconds"] for line in log]

    fewer = write_slice(name, data, folder, _FEWER_STEPS)
    peers = {
        "tuned": (run("benchmarks.trainer", task, base, path, *options, "--tuned"), 1.5),
        "default": (run("benchmarks.trainer", task, base, fewer, *options), 3),
    }
    a_step = sum(json.loads(peers["tuned"][0].output)["tokens"]) / steps  # the same examples
    rate = a_step * (steps - 1) / (ends[-1] - ends[0])
    report(f"{name}: Headway", f"{rate:5,.0f} tokens/s  {ours.peak_bytes / 1e9:5.2f} GB")
    for peer, (finished, target) in peers.items():
        ends, tokens = json.loads(finished.output).values()
        theirs = sum(tokens[1:]) / (ends[-1] - ends[0])
        figures = (
            f"{theirs:5,.0f} tokens/s  {finished.peak_bytes / 1e9:5.2f} GB  {rate / theirs:.2f}x"
        )
        met = rate >= target * theirs and ours.peak_bytes <= finished.peak_bytes
        report(f"  {peer} Trainer", figures, f"{target}x in no more memory", met)
