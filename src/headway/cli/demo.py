"""`headway demo`: first models, from text that comes with Python and a sample of our own."""

import itertools
import os
import shlex
from pathlib import Path
from typing import Any

from headway.api import train, train_since
from headway.cli import STARTED
from headway.errors import ModelError
from headway.options import TrainOptions

_PROMPTS = ["A class definition", "When an exception", "The return value"]
SAMPLE = Path(__file__).with_name("sample_posts.csv")  # model-written and model-labelled
_BASE = "sentence-transformers/all-MiniLM-L6-v2"
_POSTS = ["What a wonderful day at the lake", "My flight is delayed yet again"]


def run_demo(out: str | None, minutes: float, runtime: dict[str, Any]) -> None:
    from pydoc_data.topics import topics

    if out is None:  # a new folder each time, so that nothing is ever replaced
        out = _free_name("demo-model")
    # Topics share many paragraphs, and copies on both sides of the split would flatter the score.
    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    options = TrainOptions.of({"out": out, "minutes": minutes, "unit": "file", **runtime})
    print("Training a transformer from scratch on Python's own documentation.\n", flush=True)
    model = train_since(STARTED, "generate", ["\n\n".join(paragraphs)], options)

    if scores := model.metrics.get("validation"):
        print(
            f"\nIt needs {scores['bits_per_byte']:.2f} bits a byte for text that it has not seen."
        )
    results = model.generate(_PROMPTS, max_new_tokens=60, temperature=0.7)
    for prompt, result in zip(_PROMPTS, results, strict=True):
        print(f"\n--- {prompt} ...\n{prompt}{result.text.rstrip()}")
    _classify(runtime, _free_name(f"{out.rstrip('/')}-classifier"))
    folder = shlex.quote(out)
    print(
        "\nTry next:\n"
        f'  headway generate {folder} "The for statement"\n'
        f'  headway generate {folder} "An object of" --next-tokens 5\n'
        f"  headway serve {folder}\n"
        "  headway train generate YOUR_TEXT.txt --minutes 2 --out my-model"
    )


def _free_name(stem: str) -> str:
    names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
    return next(x for x in names if not (os.path.lexists(x) or os.path.lexists(f"{x}.checkpoint")))


def _classify(runtime: dict[str, Any], out: str) -> None:
    print(
        "\nFine-tuning a small pretrained model on 100 model-written, model-labelled posts.\n",
        flush=True,
    )
    try:
        model = train(
            "classify", SAMPLE, base=_BASE, out=out, epochs=4, valid_fraction=0.2, **runtime
        )
    except ModelError as error:
        print(f"That part is left out. {error}")
        return
    print(
        f"\nIt labels {model.metrics['validation']['accuracy']:.0f}% of the held-out posts rightly."
    )
    for post, result in zip(_POSTS, model.classify(_POSTS), strict=True):
        print(f"  {result.label} {result.score:.2f}  {post}")
