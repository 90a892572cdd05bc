"""What a checkpoint from elsewhere says of its use, in the terms of headway.json."""

import json
import re
from typing import Any

from headway.checkpoint.source import Source
from headway.config import Config

_TASKS = {"labels": "classify", "vocabulary": "generate", "tags": "tag", "span": "answer"}
_POOLINGS = {
    **dict.fromkeys(["mean", "mean_tokens"], "mean"),
    **dict.fromkeys(["cls", "cls_token"], "first"),
    "lasttoken": "last",
}
_SQUAD_2 = re.compile(r"squad[-_ ]?v?2", re.IGNORECASE)
# Older checkpoints keep these in config.json.
_DECODING = re.compile(
    r"(decoder_start|forced_[be]os|eos)_token_id|(min|max)_length|num_beams|length_penalty"
    r"|no_repeat_ngram_size|early_stopping|bad_words_ids"
)


def implied_info(source: Source, settings: dict[str, Any], config: Config) -> dict[str, Any]:
    info: dict[str, Any] = {"task": _TASKS.get(config.head), "metrics": {}, "data": {}}
    if config.head in ("labels", "tags"):
        names = settings.get("id2label") or {}
        numbers = range(config.num_labels)
        info["labels"] = [str(names[str(i)]) if names else f"LABEL_{i}" for i in numbers]
    if config.head == "span" and _SQUAD_2.search(f"{source.name} {_data_sets(source)}"):
        info["no_answer_threshold"] = 0.0
    if config.is_encoder_decoder and (presets := settings.get("task_specific_params")):
        info["presets"] = {name: dict(preset) for name, preset in presets.items()}
    if settings["model_type"] == "marian" and "tokenizer_config.json" in source.names:
        named = source.json("tokenizer_config.json")
        info["languages"] = [named.get("source_lang"), named.get("target_lang")]
    if "modules.json" in source.names:
        info["embedding"] = _embedding(source, config)
    return info


def implied_generation(source: Source, settings: dict[str, Any], config: Config) -> dict[str, Any]:
    older = {k: v for k, v in settings.items() if config.is_encoder_decoder and _DECODING.match(k)}
    if "generation_config.json" not in source.names:
        return {key: value for key, value in older.items() if value is not None}
    stored = source.json("generation_config.json")
    start = {key: value for key, value in older.items() if key == "decoder_start_token_id"}
    return start | {k: v for k, v in stored.items() if not k.startswith(("_", "transformers_"))}


def _data_sets(source: Source) -> str:
    """Of the model card. Nothing else tells whether a model has met unanswerable questions."""
    card = source.text("README.md") if "README.md" in source.names else ""
    listed = re.search(r"^datasets:.*(\n[ -] ?.*)*", card.partition("\n---")[0], re.MULTILINE)
    return listed[0] if listed else ""


def _embedding(source: Source, config: Config) -> dict[str, Any]:
    """How sentence-transformers makes one vector of a text."""
    modules = json.loads(source.text("modules.json"))
    paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    if others := paths.keys() - {"Transformer", "Pooling", "Normalize"}:
        return {"unsupported": f"a {min(others)} module"}
    if (name := f"{paths.get('Pooling')}/config.json") not in source.names:
        return {"unsupported": "a pooling whose settings are missing"}
    pooling = source.json(name)
    switched = [k[13:] for k, on in pooling.items() if k.startswith("pooling_mode_") and on]
    modes = pooling.get("pooling_mode") or switched
    if (mode := modes if isinstance(modes, str) else " and ".join(modes)) not in _POOLINGS:
        return {"unsupported": f"pooling by {mode}"}
    options: dict[str, Any] = {}
    for name in "tokenizer_config.json", "sentence_bert_config.json":
        options |= source.json(name) if name in source.names else {}
    window = options.get("max_seq_length") or options.get("model_max_length") or config.max_len
    return {
        "pooling": _POOLINGS[mode],
        "normalize": "Normalize" in paths,
        "window": min(int(window), config.max_len),
    }
