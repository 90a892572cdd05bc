"""`headway demo`: a first model, from text that comes with Python."""

import itertools
import shlex
from pathlib import Path
from typing import Any

from headway.api import train_since
from headway.cli import STARTED
from headway.options import TrainOptions

_PROMPTS = ["A class definition", "When an exception", "The return value"]


def run_demo(out: str | None, minutes: float, runtime: dict[str, Any]) -> None:
    from pydoc_data.topics import topics

    if out is None:  # a new folder each time, so that nothing is ever replaced
        names = itertools.chain(["demo-model"], (f"demo-model-{n}" for n in itertools.count(2)))
        out = next(
            n for n in names if not any(Path().glob(n)) and not Path(f"{n}.checkpoint").exists()
        )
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
    folder = shlex.quote(out)
    print(
        "\nTry next:\n"
        f'  headway generate {folder} "The for statement"\n'
        f'  headway generate {folder} "An object of" --next-tokens 5\n'
        "  headway train generate YOUR_TEXT.txt --minutes 2 --out my-model"
    )
