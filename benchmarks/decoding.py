"""Generating and scoring with one folder, in Headway and in `transformers`, in turns."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

import headway
from benchmarks import texts
from benchmarks.process import report, run, train

_NEW_TOKENS = 100


def generate_and_score(data: Path, folder: Path) -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    train_text, test_text = texts.write(texts.shakespeare(data), folder)
    train(train_text, model := folder / "model", "--steps", 100, "--layers", 4, "--width", 128)
    ours = headway.load(model)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    lines = [line[:30] for line in test_text.read_text().splitlines() if len(line) > 30]
    lengths = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS}

    for count, top_p in (1, None), (1, 0.9), (128, None), (128, 0.9):
        prompts = lines[:count]

        def with_transformers(prompts: list[str] = prompts, top_p: float | None = top_p) -> None:
            inputs = tokenizer(prompts, return_tensors="pt", padding=True)
            tokenizer.batch_decode(
                theirs.generate(**inputs, do_sample=bool(top_p), top_p=top_p, **lengths)
            )

        def with_headway(prompts: list[str] = prompts, top_p: float | None = top_p) -> None:
            ours.generate(prompts, temperature=None if top_p else 0, top_p=top_p, **lengths)

        name = f"{count} prompt{'s' * (count > 1)}, {'top-p' if top_p else 'greedy'}"
        _compare(name, count * _NEW_TOKENS, with_headway, with_transformers)

    @torch.no_grad()
    def score_with_transformers() -> None:
        context = theirs.config.max_position_embeddings
        windows = torch.tensor(tokenizer(test_text.read_text()).input_ids).unfold(
            0, context + 1, context // 2
        )
        for rows in windows.split(32):
            with torch.autocast("cpu", enabled=scores["precision"] == "bf16"):
                logits = theirs(rows[:, :-1], use_cache=False, logits_to_keep=context // 2).logits
            targets = rows[:, -(context // 2) :]
            torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

    test_text.write_text(train_text.read_text())  # more text, so that starting up does not count
    scores = ours.evaluate("generate", test_text)
    _compare(
        "scoring 1 MB",
        scores["tokens"],
        lambda: ours.evaluate("generate", test_text),
        score_with_transformers,
    )

    first = run("headway", "generate", model, "ROMEO:", "--max-new-tokens", 20).seconds
    other = run("benchmarks.decoding", model).seconds
    report(
        "a cold command, to 20 tokens", f"{first:.1f} s against {other:.1f} s  {other / first:.1f}x"
    )


def _compare(name: str, tokens: int, *contenders: Callable[[], object]) -> None:
    """The best of three turns each."""
    turns = [[_seconds(contender) for contender in contenders] for _ in range(3)]
    ours, theirs = (tokens / min(seconds) for seconds in zip(*turns, strict=True))
    report(name, f"{ours:,.0f} tokens/s against {theirs:,.0f}  {ours / theirs:.1f}x")


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


if __name__ == "__main__":  # the peer's cold command
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(transformers.pipeline("text-generation", sys.argv[1])("ROMEO:", max_new_tokens=20))
