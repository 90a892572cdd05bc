"""One GPU, beside `transformers` in bf16 with SDPA, batches grouped by length and fused AdamW.

It needs no network or data: the configs are real, and weights and words are random.
`--device cpu --tiny` only checks that it runs.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

import headway
from benchmarks.process import report

_SMOL = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "vocab_size": 49152,
}
_SMOL |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
_DRAWS = np.random.default_rng(0)
_WARM_UP = 5  # steps


def _checkpoint(family: str, head: str, **settings: object) -> Path:
    """Word n of its vocabulary is `wn`."""
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1, "decoder_start_token_id": 0}
    settings |= {"num_hidden_layers": 1, "num_decoder_layers": 1} if TINY else {}
    config, folder = transformers.AutoConfig.for_model(family, **ids | settings), FOLDER / family
    getattr(transformers, f"AutoModelFor{head}").from_config(config).save_pretrained(folder)
    words = ["<pad>", "</s>", "<unk>", *(f"w{n}" for n in range(3, config.vocab_size))]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({x: n for n, x in enumerate(words)}, "<unk>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    roles = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    transformers.TokenizersBackend(tokenizer_object=core, **roles).save_pretrained(folder)
    return folder


def _text(length: int, vocabulary: int = 30_000) -> str:
    return " ".join(f"w{n}" for n in _DRAWS.integers(3, vocabulary, length).tolist())


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - start


def _train(task: str, data: list, **options: object) -> tuple[float, float, headway.Model]:
    """The seconds of a step, and those up to the end of the warm-up."""
    options |= {"out": FOLDER / "out", "overwrite": True, "quiet": True, "valid_fraction": 0}
    model = headway.train(task, data, device=DEVICE, log_every=_WARM_UP, **options)
    first, *_, last = map(json.loads, (model.folder / "metrics.jsonl").read_text().splitlines())
    return (
        (last["seconds"] - first["seconds"]) / (last["step"] - first["step"]),
        first["seconds"],
        model,
    )


def _compare(name: str, ours: tuple, theirs: tuple, target: float) -> None:
    """Each has its seconds, and those of its warm-up."""
    figures = f"{1000 * ours[0]:.1f} ms against {1000 * theirs[0]:.1f}: {theirs[0] / ours[0]:.2f}x"
    figures += f"; warm-up {ours[1]:.1f} s against {theirs[1]:.1f}"
    report(name, figures, f"{target}x", theirs[0] >= target * ours[0])


def fine_tune() -> None:
    base = _checkpoint("bert", "SequenceClassification", attention_probs_dropout_prob=0.0)
    # Log-normal, with the median and spread of each data set's tokens.
    for name, median, spread, steps, target in (
        ("banking77", 13, 0.45, 200, 2),
        ("bbc_news", 420, 0.45, 50, 1.5),
    ):
        size, steps = (2, 2 * _WARM_UP) if TINY else (32, steps)
        lengths = _DRAWS.lognormal(np.log(median), spread, size * steps).astype(int).clip(3, 512)
        rows = [{"text": _text(length), "label": f"c{n % 2}"} for n, length in enumerate(lengths)]
        ours = _train("classify", rows, base=base, freeze=0, epochs=1, batch_size=size)
        _compare(f"BERT-base step, {name}", ours, _their_steps(base, rows, size), target)


def _their_steps(base: Path, rows: list[dict], size: int) -> tuple[float, float]:
    tokenizer, ends = transformers.AutoTokenizer.from_pretrained(base), [time.perf_counter()]
    encoded = [
        {"input_ids": tokenizer(x["text"]).input_ids, "label": int(x["label"][1])} for x in rows
    ]

    class Stopwatch(transformers.TrainerCallback):
        def on_step_end(
            self, settings: object, state: transformers.TrainerState, *_: object, **more: object
        ) -> None:
            if state.global_step in (_WARM_UP, state.max_steps):
                torch.get_device_module(DEVICE).synchronize()
                ends.append(time.perf_counter())

    settings = transformers.TrainingArguments(
        FOLDER / "theirs", per_device_train_batch_size=size, num_train_epochs=1, bf16=HALF,
        train_sampling_strategy="group_by_length", optim="adamw_torch_fused", save_strategy="no",
        disable_tqdm=True, use_cpu=DEVICE == "cpu",
    )  # fmt: skip
    network = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    collate = transformers.DataCollatorWithPadding(tokenizer)
    trainer = transformers.Trainer(network, settings, collate, encoded, callbacks=[Stopwatch()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return (ends[2] - ends[1]) / (len(rows) // size - _WARM_UP), ends[1] - ends[0]


def pretrain() -> None:
    """GPT-2's design and 124 million weights, from random ones."""
    batch, context, steps = (1, 64, 2 * _WARM_UP) if TINY else (32, 1024, 40)
    base = _checkpoint("gpt2", "CausalLM", resid_pdrop=0.0)
    options = {"base": base, "batch_size": batch, "context_length": context, "steps": steps}
    seconds, warm_up, model = _train(
        "generate", [_text(batch * context * 8, 50_000)], unit="file", **options
    )
    config = model.network.config
    weights = config.layers * config.layer_weights + config.vocab_size * config.d_model
    rate = batch * context * (6 * weights + 12 * config.layers * context * config.d_model) / seconds
    x = torch.randn(
        2 * [512 if TINY else 8192], device=DEVICE, dtype=torch.bfloat16 if HALF else None
    )
    ceiling = 2 * len(x) ** 3 / min(_seconds(lambda: x @ x) for _ in range(20))
    figures = f"{rate / 1e12:.1f} TFLOP/s, {rate / ceiling:.0%} of {ceiling / 1e12:.1f}"
    report("124M decoder", f"{figures}; warm-up {warm_up:.1f} s", "45%", rate >= 0.45 * ceiling)


def _decode(
    name: str, base: Path, head: str, prompts: list[str], beams: int, target: float
) -> None:
    lengths = dict.fromkeys(
        ["min_new_tokens", "max_new_tokens"], 4 if TINY else 32 if beams > 1 else 128
    )
    model, tokenizer = (
        headway.load(base, device=DEVICE),
        transformers.AutoTokenizer.from_pretrained(base),
    )
    auto = getattr(transformers, f"AutoModelFor{head}")
    network = auto.from_pretrained(base, dtype="bfloat16" if HALF else "float32").to(DEVICE)

    def ours() -> None:
        model.generate(prompts, temperature=0, beams=beams, **lengths)

    def theirs() -> None:
        texts = sorted(prompts, key=len)
        for first in range(0, len(texts), 128):
            inputs = tokenizer(texts[first : first + 128], return_tensors="pt", padding=True)
            tokenizer.batch_decode(
                network.generate(**inputs.to(DEVICE), num_beams=beams, **lengths)
            )

    turns = np.array([[_seconds(ours), _seconds(theirs)] for _ in range(3)])
    _compare(name, *zip(turns[1:].min(0), turns[0], strict=True), target)


def decode() -> None:
    for name, family, settings in ("GPT-2", "gpt2", {}), ("SmolLM2", "llama", _SMOL):
        base = _checkpoint(family, "CausalLM", **settings)
        _decode(f"{name}, one stream", base, "CausalLM", [_text(12)], 1, 5)
    sources = [_text(length) for length in _DRAWS.integers(10, 35, 4 if TINY else 1000)]
    _decode("t5-small, beam 4", _checkpoint("t5", "Seq2SeqLM"), "Seq2SeqLM", sources, 4, 3)


ROWS = {"fine-tuning": fine_tune, "pretraining": pretrain, "decoding": decode}
parser = argparse.ArgumentParser(prog="benchmarks.gpu")
parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
parser.add_argument("--tiny", action="store_true")
parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"of {', '.join(ROWS)}")
DEVICE, TINY, CHOSEN = vars(parser.parse_args()).values()
# With more cards in sight, the Trainer would use them all.
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
if DEVICE == "cuda" and not torch.cuda.is_available():
    parser.error("there is no CUDA device")
HALF = DEVICE == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
card = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
print(f"{card}, torch {torch.__version__}, transformers {transformers.__version__}")
with tempfile.TemporaryDirectory() as temporary:
    FOLDER = Path(temporary)
    for row in CHOSEN:
        ROWS[row]()
