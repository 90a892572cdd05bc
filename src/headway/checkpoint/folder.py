"""Loading and saving a model folder."""

import hashlib
import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from headway.checkpoint import files
from headway.checkpoint.bundle import FORMAT_VERSION, Bundle
from headway.checkpoint.card import model_card
from headway.checkpoint.checksums import save_tensors
from headway.checkpoint.families import family_for
from headway.checkpoint.families.family import Family
from headway.checkpoint.stored import Stored
from headway.checkpoint.weights import WEIGHT_FILES
from headway.errors import ModelError
from headway.nn import Transformer

__all__ = [
    "FORMAT_VERSION",
    "Bundle",
    "check_destination",
    "holds_model",
    "load_folder",
    "save_folder",
]

_MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "headway.json",
    "metrics.jsonl",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
)
# Left by an earlier model, these would change how the new one loads.
_OVERRIDING = re.compile(
    r"(generation_config|special_tokens_map|added_tokens)\.json|chat_template\.jinja"
    r"|tokenizer\.json|(source|target)\.spm"
)
# The rest of a model that `transformers` wrote.
_FOREIGN = re.compile(
    r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|vocab\.(txt|json)|merges\.txt|(tokenizer|spiece|sentencepiece\.bpe)\.model"
)
_FOR_TRAINING = re.compile(
    "dropout|pdrop|initializer_"
)  # keys that no trained model's output feels


def holds_model(folder: Path) -> bool:
    return any(files.current(folder, name).exists() for name in WEIGHT_FILES)


def check_destination(folder: Path, overwrite: bool) -> None:
    """Refuse a place where saving would destroy something."""
    if not os.path.lexists(folder):
        return
    if not folder.is_dir():
        raise ModelError(f"{folder} exists and is not a folder. Choose another --out.")
    if not os.access(folder, os.W_OK):
        raise ModelError(f"Cannot write to {folder}. Choose another --out.")
    present = files.visible_files(folder)
    if present and not overwrite:
        what = "holds a model" if holds_model(folder) else "exists and is not empty"
        raise ModelError(f"{folder} already {what}. Pass --overwrite, or choose another --out.")
    clashes = [name for name in present if name in _MODEL_FILES or _OVERRIDING.fullmatch(name)]
    if clashes and not holds_model(folder):
        raise ModelError(f"{folder / min(clashes)} is not part of a model. Choose another --out.")


def load_folder(folder: Path) -> Bundle:
    return Stored(Path(folder)).bundle()


def save_folder(bundle: Bundle, folder: Path) -> None:
    config = bundle.network.config
    family = family_for(config, bundle.settings)
    settings = _settings(bundle, family)
    info = bundle.info | {"format_version": FORMAT_VERSION, "card_sha256": None}
    with files.replacing_files(folder, _earlier_files(folder)) as staging:
        if _card_is_ours(folder):
            card = model_card(bundle.info, config, family.model_type).encode()
            (staging / "README.md").write_bytes(card)
            info["card_sha256"] = hashlib.sha256(card).hexdigest()
        history = "".join(json.dumps(record) + "\n" for record in bundle.history)
        (staging / "metrics.jsonl").write_text(history, encoding="utf-8")
        for name, content in bundle.tokenizer.files().items():
            (staging / name).write_bytes(content)
        files.write_json(staging / "tokenizer_config.json", _tokenizer_settings(bundle))
        files.write_json(staging / "config.json", settings)
        files.write_json(staging / "headway.json", info)
        if config.head == "vocabulary":
            generation = _token_ids(bundle) | bundle.generation
            files.write_json(staging / "generation_config.json", generation)
        _save_weights(bundle.network, family, staging / "model.safetensors")
        shutil.copymode(
            staging / "config.json", staging / "model.safetensors"
        )  # it is born private


def _save_weights(network: Transformer, family: Family, path: Path) -> None:
    prefix = family.prefix if network.config.head == "none" else ""
    tensors = {
        theirs.removeprefix(prefix): part.float().contiguous()
        for ours, weight in network.named_parameters()
        for theirs, part in family.export(ours, weight.cpu(), network.config).items()
    }
    save_tensors(tensors, path, format="pt")


def _pad_id(bundle: Bundle) -> int:
    """Their decoders classify by the last token that is not padding, so none may end an input."""
    tokenizer, config = bundle.tokenizer, bundle.network.config
    if config.head != "labels" or config.pooling != "last" or config.encoder_layers:
        return tokenizer.pad_id
    (frame,) = tokenizer.encode([""], frame=True)
    added = tokenizer.core.get_added_tokens_decoder()
    choices = [tokenizer.pad_id, *sorted(number for number in added if added[number].special)]
    return next((number for number in choices if number not in frame[-1:]), tokenizer.pad_id)


def _token_ids(bundle: Bundle) -> dict[str, Any]:
    ids: dict[str, Any] = {
        "pad_token_id": _pad_id(bundle),
        "bos_token_id": bundle.tokenizer.start_id,
        "eos_token_id": bundle.tokenizer.end_id,
    }
    if bundle.network.config.is_encoder_decoder:
        ids["decoder_start_token_id"] = bundle.decoder_start_id
    return ids


def _settings(bundle: Bundle, family: Family) -> dict[str, Any]:
    """The contents of config.json."""
    config = bundle.network.config
    settings: dict[str, Any] = {"model_type": family.model_type}
    if bundle.settings.get("model_type") == family.model_type:
        numbers = {k: v for k, v in bundle.settings.items() if isinstance(v, int | float)}
        settings |= {key: value for key, value in numbers.items() if _FOR_TRAINING.search(key)}
    settings |= _token_ids(bundle) | family.write(config) | {"dtype": "float32"}
    if "prompt" not in bundle.info and (presets := bundle.info.get("presets")):
        settings["task_specific_params"] = presets
    if config.head in ("labels", "tags") and (labels := bundle.info.get("labels")):
        if len(labels) != config.num_labels:
            raise ModelError(f"{len(labels)} labels cannot name {config.num_labels} outputs.")
        settings["id2label"] = dict(enumerate(labels))
        settings["label2id"] = {label: number for number, label in enumerate(labels)}
    return settings


def _tokenizer_settings(bundle: Bundle) -> dict[str, Any]:
    config = bundle.network.config
    generates = config.head == "vocabulary" and not config.encoder_layers
    segments = ["token_type_ids"] if config.segments > 1 else []
    return bundle.tokenizer.settings() | {
        "model_input_names": ["input_ids", *segments, "attention_mask"],
        "model_max_length": bundle.info.get("window", config.max_len),
        "pad_token": bundle.tokenizer.core.id_to_token(_pad_id(bundle)),
        "padding_side": "left" if generates else "right",
    }


def _earlier_files(folder: Path) -> list[str]:
    """The parts of the model that is there now, beyond those that every model has."""
    present = files.visible_files(folder) if holds_model(folder) else []
    ours = "headway.json" in present and "source.spm" not in present  # that comes with vocab.json
    patterns = [_OVERRIDING] if ours else [_OVERRIDING, _FOREIGN]
    return [name for name in present if any(each.fullmatch(name) for each in patterns)]


def _card_is_ours(folder: Path) -> bool:
    """False if someone wrote or edited the README, which is then left alone."""
    if not (card := folder / "README.md").exists():
        return True
    with suppress(OSError, ValueError, KeyError):
        written = files.read_json(folder / "headway.json")["card_sha256"]
        return written == hashlib.sha256(card.read_bytes()).hexdigest()
    return False
