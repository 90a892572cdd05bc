"""The model card. It quotes no data and no path, because people publish it."""

from typing import Any

from headway.config import Config


def model_card(info: dict[str, Any], config: Config, model_type: str) -> str:
    portable = model_type != "headway"
    lines = [
        "---",
        f"library_name: {'transformers' if portable else 'headway'}",
        "tags: [headway]",
        "---",
        "",
        f"# A `{info['task']}` model trained with Headway",
        "",
        f"{config.encoder_layers + config.decoder_layers} layers of width {config.d_model}, "
        f"{config.num_heads} heads, a vocabulary of {config.vocab_size:,} and a context of "
        f"{config.max_len:,} tokens. It knows only its training data, and can repeat parts of it.",
        "",
        "```sh",
        f'headway {info["task"]} THIS_FOLDER "Some text"',
        "```",
        "",
        f"`transformers` loads this folder as a `{model_type}` model."
        if portable
        else "`transformers` has no class for this design.",
        "",
        "## Scores",
        "",
    ]
    if metrics := info.get("metrics"):
        lines += ["| Data | Metric | Value |", "|---|---|---|"]
        for split, scores in metrics.items():
            lines += [
                f"| {split} | {name} | {round(value, 4):,} |" for name, value in scores.items()
            ]
    else:
        lines.append("These weights have not been scored on held-out data.")
    lines += [
        "",
        "`headway.json` has the options and recipe; `metrics.jsonl` has the training log.",
    ]
    return "\n".join(lines) + "\n"
