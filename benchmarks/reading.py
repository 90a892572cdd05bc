"""Classifying, answering, tagging and embedding, beside other engines."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import transformers

import headway
from benchmarks import peers, texts
from benchmarks.process import QUICKEST
from benchmarks.race import Contender, Lap, ceilings, race, show
from headway.checkpoint.stored import Stored

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SORTED, ONNX, CT2 = "transformers, sorted", "ONNX Runtime int8", "CTranslate2 int8"


def briefly_trained(base: str, data: Path, folder: Path, steps: int = 40) -> str:
    """A sentiment classifier, for a family that has none published."""
    if not (out := folder / f"{Path(base).name}-{steps}-steps").exists():
        options = {"base": base, "steps": steps, "valid_fraction": 0, "quiet": True}
        headway.train("classify", data / "sst2/train.csv", out=out, **options)
    return str(out)


def _ours(name: str, work: Callable[[headway.Model, Sequence], Sequence]) -> dict[str, Contender]:
    models = {x: headway.load(name, precision=x, quiet=True) for x in ("auto", "int8")}
    return {x: Contender(lambda items, m=model: work(m, items)) for x, model in models.items()}


def _ceilings(name: str, items: Sequence, alone: bool = False) -> dict[str, float]:
    """By the layers' products and attention. A classifier's last layer needs a quarter of them."""
    config = Stored(name).config
    lengths = np.array(list(map(len, peers.tokenizer_of(name)(list(items)).input_ids)))
    layers = config.layers - 0.75 * (config.head == "labels")
    a_token = layers * (2 * config.layer_weights + 4 * lengths * config.d_model)
    return ceilings((lengths * a_token).mean(), alone * config.layers * config.layer_weights)


def _agreement(expected: Sequence) -> Callable[[Lap], str]:
    def quality(lap: Lap) -> str:
        pairs = zip(lap.results, expected[:: lap.every], strict=True)
        return f"{np.mean([a == b for a, b in pairs]):.1%} as in fp32"

    return quality


def _labels(model: headway.Model, items: Sequence) -> list[int]:
    return [model.labels.index(each.label) for each in model.classify(items)]


def classify(data: Path, folder: Path) -> None:
    bert = briefly_trained("bert-base-uncased", data, folder)
    for title, name in ("DistilBERT", SST2), ("BERT", bert):
        _classify_with(title, name, data, folder)


def _classify_with(title: str, name: str, data: Path, folder: Path) -> None:
    tokenizer, short = peers.tokenizer_of(name), texts.column(data / "sst2/test.csv")[:600]
    articles = tokenizer(texts.column(data / "bbc_news/test.csv"), add_special_tokens=False)
    long = [tokenizer.decode(ids[:505]) for ids in articles.input_ids if len(ids) > 505][:24]
    pipeline = transformers.pipeline("text-classification", name, dtype=torch.float32, device="cpu")
    tuned = transformers.AutoModelForSequenceClassification.from_pretrained(name, dtype=QUICKEST)
    batched = {
        SORTED: peers.forward(tuned, lambda out, _: out.logits.argmax(-1).tolist()),
        ONNX: peers.onnx_classifier(name, folder),
        CT2: peers.ctranslate2_classifier(name, folder),
    }
    ours, exact = _ours(name, _labels), headway.load(name, precision="fp32", quiet=True)

    def by_pipeline(items: Sequence) -> list[int]:
        return [pipeline.model.config.label2id[each["label"]] for each in pipeline(list(items))]

    def sorted_by(size: int) -> dict[str, Contender]:
        return {x: Contender(peers.in_sorted_batches(name, size, y)) for x, y in batched.items()}

    targets = {"auto": {SORTED: 1.5}, "int8": {ONNX: 1.3, CT2: 1.8}}
    laps = race(long, ours | sorted_by(2))
    quality, limits = _agreement(_labels(exact, long)), _ceilings(name, long)
    show(f"{title}, 512 tokens", laps, "texts/s", targets, quality, limits)

    targets["auto"]["pipeline"], expected = 7, _labels(exact, short)
    laps = race(short, ours | sorted_by(32) | {"pipeline": Contender(by_pipeline, 10)})
    limits = _ceilings(name, short)
    show(f"{title}, short texts", laps, "texts/s", targets, _agreement(expected), limits)

    each = ours | {ONNX: sorted_by(1)[ONNX], "pipeline": Contender(by_pipeline, 3)}
    alone = {
        x: Contender(lambda items, work=work: [work([text])[0] for text in items], every)
        for x, (work, every) in each.items()
    }
    targets, few = {"auto": {"pipeline": 3}, "int8": {ONNX: 1}}, short[:150]
    quality, limits = _agreement(expected[:150]), _ceilings(name, few, alone=True)
    show(f"{title}, one text at a time", race(few, alone), "texts/s", targets, quality, limits)


def _beside_transformers(
    name: str, kind: str, items: Sequence, size: int, ours: Callable, theirs: Callable
) -> None:
    """The peer stops at its logits, and makes no spans or entities of them."""
    tuned = getattr(transformers, kind).from_pretrained(name, dtype=QUICKEST)
    work = peers.in_sorted_batches(name, size, peers.forward(tuned, theirs))
    laps = race(items, _ours(name, ours) | {SORTED: Contender(work)})
    expected = ours(headway.load(name, precision="fp32", quiet=True), items)

    def quality(lap: Lap) -> str:
        if lap is laps[SORTED]:
            return "not decoded"
        if isinstance(expected[0], np.ndarray):
            return f"cosine to fp32 {np.mean(np.sum(np.multiply(expected, lap.results), 1)):.4f}"
        return _agreement(expected)(lap)

    targets = {"auto": {SORTED: 1.3}, "int8": {SORTED: 2.2}}
    show(name, laps, "inputs/s", targets, quality, _ceilings(name, items))


def answer_tag_and_embed(data: Path, folder: Path) -> None:
    squad = json.loads((data / "squad/dev-v1.1-part1.json").read_text(encoding="utf-8"))
    paragraphs = [each for article in squad["data"] for each in article["paragraphs"]]
    pairs = [
        (x["qas"][0]["question"], x["context"]) for x in paragraphs if len(x["context"]) < 1200
    ]
    _beside_transformers(
        "distilbert/distilbert-base-cased-distilled-squad",
        "AutoModelForQuestionAnswering",
        pairs[::8][:100],
        8,
        lambda model, items: [
            x.answer for x in model.answer([{"question": q, "context": c} for q, c in items])
        ],
        lambda out, _: out.start_logits.argmax(-1).tolist(),
    )
    tweets = texts.column(data / "tweets/test.csv")
    _beside_transformers(
        "dslim/bert-base-NER",
        "AutoModelForTokenClassification",
        tweets[:300],
        32,
        lambda model, items: [[(e.text, e.label) for e in x.entities] for x in model.tag(items)],
        lambda out, _: out.logits.argmax(-1).tolist(),
    )
    _beside_transformers(
        "sentence-transformers/all-MiniLM-L6-v2",
        "AutoModel",
        tweets[:2000],
        64,
        lambda model, items: [np.array(x.embedding) for x in model.embed(items)],
        lambda out, x: (out.last_hidden_state * x["attention_mask"][..., None]).sum(1).tolist(),
    )
