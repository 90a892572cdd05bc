"""Small runs of every kind, for comparing processes and devices. `torchrun` runs this file."""

import json
import os
import random
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch

import headway
from headway.tasks.results import fields_of
from headway.training.loop import Trainer
from headway.training.optimizers import Optimizer

_DRAW = random.Random(0)
_WORDS = ["the", "name", "of", "class", "method", "is", "good", "bad", "great", "awful"]
TEXTS = [
    " ".join(_DRAW.choices(_WORDS, k=_DRAW.choice([2, 3, 5, 9, 30]))) + f" {n}" for n in range(41)
]
_LABELS = [{"text": x, "label": "abc"[n % 3]} for n, x in enumerate(TEXTS)]
_PAIRS = [{"source": x, "target": x[::-1][:12]} for x in TEXTS]
_SCRATCH = {"base": "scratch", "layers": 2, "width": 32, "heads": 2, "tokenizer": "word"}
JOBS = {
    "labels": ("classify", _LABELS, {"base": "sorter", "freeze": 0, "context_length": 12}),
    "lora": ("classify", _LABELS, {"base": "sorter", "lora": 3, "batch_size": 1}),
    "number": ("classify", [x | {"label": len(x["text"]) / 7} for x in _LABELS], _SCRATCH),
    "text": ("generate", TEXTS, _SCRATCH),
    "averaged": ("generate", TEXTS * 9, _SCRATCH | {"batch_size": 369}),
    "prompts": (
        "generate",
        [{"prompt": x, "completion": x[:9]} for x in TEXTS],
        {"base": "talker", "lora": 2},
    ),
    "translate": ("translate", _PAIRS, _SCRATCH | {"style": "classic"}),
    "summarize": (
        "summarize",
        [{"document": x, "summary": x[:7]} for x in TEXTS],
        {"base": "rewriter"},
    ),
    "answer": (
        "answer",
        [{"question": "Which?", "context": x, "answer": x.split()[1]} for x in TEXTS],
        {"base": "finder"},
    ),
    "tag": (
        "tag",
        [{"text": x, "spans": [[0, x.index(" "), "First"]]} for x in TEXTS],
        {"base": "tagger"},
    ),
}


def train(name, zoo, out, **more):
    task, rows, options = JOBS[name]
    base = {"base": Path(zoo, options["base"])} if options["base"] != "scratch" else {}
    usual = {"steps": 6, "batch_size": 7, "dropout": 0, "log_every": 1, "eval_every": 3, "lr": 1e-3}
    usual |= {"precision": "fp32", "quiet": True, "valid": rows[:11], "test": rows[11:14]}
    return headway.train(task, rows, out=out, **usual | options | base | more)


def train_and_use(name, zoo, out, **more):
    """Results of each thing that the model can do, as JSON."""
    model = train(name, zoo, out, save_every=2, **more)
    settings = {"max_new_tokens": 6, "temperature": 0}
    options = {
        "answer": {"context": TEXTS[1]},
        # So briefly trained, two tokens can tie, and a greedy choice would follow the rounding.
        "generate": settings | {"temperature": 0.05, "seed": 0},
        "summarize": settings | {"beams": 2},
    }
    options["translate"] = settings
    found = [
        x for task in model.tasks for x in getattr(model, task)(TEXTS[:3], **options.get(task, {}))
    ]
    weights = [x.weights[0, 0, -1].tolist() for x in model.attention(TEXTS[0]).kinds.values()]
    return json.loads(json.dumps([weights, *map(fields_of, found)]))


@contextmanager
def recording(tokens_at_once):
    """Gives the whole gradients of each step, and the tokens that each process read for it."""
    steps, take, step = [], Optimizer._take_gradient, Trainer.step

    def taking(self, name):
        grad = take(self, name)
        steps[-1][name] = self.spread.whole(grad.to_dense()).cpu().clone()
        return grad

    def stepping(self, lr):
        self.runtime.tokens_at_once, sizes = tokens_at_once, []
        steps.append({})
        hook = self.objective.register_forward_pre_hook(lambda _, x: sizes.append(x[0].size))
        with hook:
            result = step(self, lr)
        steps[-1]["tokens"] = torch.from_numpy(self.team.numbers(sum(sizes))[:, 0])
        return result

    with patch.object(Optimizer, "_take_gradient", taking), patch.object(Trainer, "step", stepping):
        yield steps


def _fail_at(step, how):
    original = Trainer.step

    def failing(self, lr):
        if self.state.step == step and self.team.rank == 1:
            how()
        return original(self, lr)

    return patch.object(Trainer, "step", failing)


def _all(zoo):
    for name in JOBS:
        for way, options in (
            ("ddp", {}),
            ("shard", {"shard": True, "checkpoint_activations": name in ("labels", "summarize")}),
        ):
            with recording(40 if name != "averaged" else 999) as steps:
                model = train(name, zoo, f"{name}-{way}", **options)
            weights = model.network.state_dict()
            torch.save((steps, model.metrics, weights), f"{name}-{way}-{os.environ['RANK']}.pt")
    train("text", zoo, "bf16", precision="bf16", optimizer="adamw", dropout=0.1)
    model = train("text", zoo, "timed", steps=None, minutes=0.03, eval_every=None, epochs=9999)
    Path(f"timed-{os.environ['RANK']}").write_text(str(model._bundle.info["steps"]))
    with _fail_at(2, lambda: os.kill(os.getpid(), 2)):
        try:
            train("labels", zoo, "interrupted")
        except KeyboardInterrupt:
            train("labels", zoo, "interrupted", resume=True, shard=True)
    train("averaged", zoo, "from-one", resume=True, shard=True)


if __name__ == "__main__":
    what, zoo = sys.argv[1:]
    if what == "all":
        _all(zoo)
    else:
        is_first_try = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
        with _fail_at(4, lambda: is_first_try and os.kill(os.getpid(), 9)):
            train("averaged", zoo, "killed", save_every=3, shard=True, resume=True, quiet=False)
