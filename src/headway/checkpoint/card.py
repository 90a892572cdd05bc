"""The model card. It quotes no data and no path, because people publish it."""

from typing import Any

from headway.config import Config

_MOST_LABELS = 100
_PIPELINES = {
    "classify": "text-classification",
    "generate": "text-generation",
    "translate": "translation",
    "summarize": "summarization",
    "answer": "question-answering",
    "tag": "token-classification",
}


def model_card(info: dict[str, Any], config: Config, model_type: str) -> str:
    portable, task = model_type != "headway", info.get("task")
    base = "" if info.get("base") == "scratch" else info.get("base") or ""
    header = {
        "library_name": "transformers" if portable else "headway",
        "pipeline_tag": _PIPELINES.get(task or ""),
        "base_model": "/" in base and base.partition("@")[0],  # the hub takes only its own names
        "tags": "[headway]",
    }
    paragraphs = [
        "\n".join(["---", *(f"{key}: {value}" for key, value in header.items() if value), "---"]),
        f"# A `{task}` model trained with Headway" if task else "# A model saved by Headway",
        f"{config.layers} layers of width {config.d_model}, {config.num_heads} heads, a vocabulary "
        f"of {config.vocab_size:,} and a context of {config.max_len:,} tokens.",
        base and f"It started from {_code(base)}, whose licence and limits carry over.",
        config.head == "vocabulary" and "It can repeat parts of its training data.",
        task and f"```sh\nheadway {task} THIS_FOLDER {sample_arguments(info)}\n```",
        f"`transformers` loads this folder as a `{model_type}` model."
        if portable
        else "`transformers` has no class for this design.",
        _labels(info.get("labels") or []),
        "## Scores",
        _scores(info.get("metrics") or {}),
        "`headway.json` has the options and recipe; `metrics.jsonl` has the training log.",
    ]
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph) + "\n"


def sample_arguments(info: dict[str, Any]) -> str:
    """What follows the model's name in a command that uses it."""
    columns = info.get("data", {}).get("columns") or {}
    if info["task"] == "answer":
        return '"A question?" --context "Some text"'
    return (
        '"Some text"'
        + ' --pair "Other text"' * bool(columns.get("pair"))
        + (" --chat" * (info.get("data", {}).get("unit") == "chat"))
    )


def _code(text: str) -> str:
    """On one line, and never as markup."""
    return "`" + " ".join(text.replace("`", "'").split()) + "`"


def _labels(labels: list[str]) -> str:
    more = f" and {len(labels) - _MOST_LABELS:,} more" if len(labels) > _MOST_LABELS else ""
    return f"## Labels\n\n{', '.join(map(_code, labels[:_MOST_LABELS]))}{more}" if labels else ""


def _scores(metrics: dict[str, dict[str, Any]]) -> str:
    rows = [
        f"| {split} | {name} | {round(value, 4):,} |"
        for split, scores in metrics.items()
        for name, value in scores.items()
        if isinstance(value, int | float)
    ]
    if not rows:
        return "These weights have not been scored on held-out data."
    return "\n".join(["| Data | Metric | Value |", "|---|---|---|", *rows])
