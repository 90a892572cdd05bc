"""Every verb through each interface: on one input, the usual amount, and ten times that."""

import json
import time
from pathlib import Path
from urllib.request import Request, urlopen

import headway
from benchmarks import texts
from benchmarks.commands import SMOL, SST2
from benchmarks.process import compile_kernels, report, run
from benchmarks.serving import SERVE, server
from headway.options import flag


def _work(data: Path) -> list[tuple[str, str, list, dict]]:
    tweets, questions = (texts.column(data / f"{x}/train.csv") for x in ("tweets", "banking77"))
    squad = json.loads((data / "squad/new_wiki_v1.0.json").read_text(encoding="utf-8"))["data"]
    asked = [
        {"question": x["qas"][0]["question"], "context": x["context"]}
        for article in squad
        for x in article["paragraphs"]
    ]
    sentences, lines = (
        (data / name).read_text(encoding="utf-8").splitlines()
        for name in ("multi30k/val.en", "dialogsum/dev.jsonl")
    )
    dialogues = [json.loads(line)["dialogue"] for line in lines[:80]]
    return [
        ("classify", SST2, tweets[:2500], {}),
        ("tag", "dslim/bert-base-NER", tweets[:1200], {}),
        ("embed", "sentence-transformers/all-MiniLM-L6-v2", questions[:10_000], {}),
        ("answer", "distilbert/distilbert-base-cased-distilled-squad", asked[:400], {}),
        ("translate", "google-t5/t5-small", sentences[:500], {"target_lang": "de"}),
        ("summarize", "google-t5/t5-small", dialogues, {}),
        ("generate", SMOL, questions[:300], {"max_new_tokens": 32, "top_p": 0.9, "seed": 0}),
    ]


def each_interface(data: Path, folder: Path) -> None:
    compile_kernels()
    for verb, name, inputs, options in _work(data):
        report(f"{verb}, {len(inputs):,} inputs", _figures(verb, name, inputs, options, folder))


def _seconds(work: object, *arguments: object, **options: object) -> float:
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def _figures(verb: str, name: str, inputs: list, options: dict, folder: Path) -> str:
    use, tenth = getattr(headway.load(name, quiet=True), verb), inputs[::10]
    one = min(_seconds(use, inputs[0], **options) for _ in range(3))
    few, many = (len(x) / _seconds(use, x, **options) for x in (tenth, inputs))
    del use

    rows = (x if isinstance(x, dict) else {"text": x} for x in inputs)
    (table := folder / "in.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    flags = [word for key, value in options.items() for word in (flag(key), value)]
    files = "--input", table, "--output", folder / "out.jsonl", "--overwrite", "--quiet"
    command = len(inputs) / run("headway", verb, name, *files, *flags).seconds

    limits = "--max-inputs", 10**5, "--max-input-tokens", 10**7, "--port"
    with server(*SERVE, name, *limits) as (url, _):
        body = json.dumps({"inputs": inputs, **options}).encode()
        request = Request(f"{url}/{verb}", body, {"Content-Type": "application/json"})
        served = len(inputs) / _seconds(lambda: urlopen(request).read())
    rates = f"a tenth {few:,.1f}/s, all {many:,.1f}; command {command:,.1f}; HTTP {served:,.1f}"
    return f"Python: one {1000 * one:,.1f} ms, {rates}"
