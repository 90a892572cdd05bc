"""Loading and saving a model folder."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save

from headway.checkpoint import files
from headway.checkpoint.card import model_card
from headway.checkpoint.families import family_for, family_of
from headway.errors import ModelError
from headway.nn import Transformer
from headway.text.tokenizer import Tokenizer

FORMAT_VERSION = 1
_MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "headway.json",
    "metrics.jsonl",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
)


@dataclass
class Bundle:
    """All that a model folder holds."""

    network: Transformer
    tokenizer: Tokenizer
    info: dict[str, Any]  # headway.json
    generation: dict[str, Any]  # generation_config.json
    history: list[dict[str, Any]] = field(default_factory=list)  # metrics.jsonl


def holds_model(folder: Path) -> bool:
    return files.current(folder, "model.safetensors").exists()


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
    if not holds_model(folder) and (clashes := set(present) & set(_MODEL_FILES)):
        raise ModelError(f"{folder / min(clashes)} is not part of a model. Choose another --out.")


def save_folder(bundle: Bundle, folder: Path) -> None:
    config, tokenizer = bundle.network.config, bundle.tokenizer
    family = family_for(config)
    token_ids = {
        "pad_token_id": tokenizer.pad_id,
        "bos_token_id": tokenizer.start_id,
        "eos_token_id": tokenizer.end_id,
    }
    settings = {"model_type": family.model_type, **family.write(config), "dtype": "float32"}
    info = bundle.info | {"format_version": FORMAT_VERSION, "card_sha256": None}
    with files.replacing_files(folder) as staging:
        if _card_is_ours(folder):
            card = model_card(bundle.info, config, family.model_type).encode()
            (staging / "README.md").write_bytes(card)
            info["card_sha256"] = hashlib.sha256(card).hexdigest()
        weights = family.export(dict(bundle.network.named_parameters()), config)
        (staging / "model.safetensors").write_bytes(save(weights, metadata={"format": "pt"}))
        (staging / "tokenizer.json").write_text(tokenizer.core.to_str(), encoding="utf-8")
        history = "".join(json.dumps(record) + "\n" for record in bundle.history)
        (staging / "metrics.jsonl").write_text(history, encoding="utf-8")
        files.write_json(staging / "config.json", settings | token_ids)
        files.write_json(staging / "generation_config.json", bundle.generation | token_ids)
        files.write_json(staging / "tokenizer_config.json", tokenizer.settings())
        files.write_json(staging / "headway.json", info)


def _card_is_ours(folder: Path) -> bool:
    """False if someone wrote or edited the README, which is then left alone."""
    if not (card := folder / "README.md").exists():
        return True
    with suppress(OSError, ValueError, KeyError):
        written = files.read_json(folder / "headway.json")["card_sha256"]
        return written == hashlib.sha256(card.read_bytes()).hexdigest()
    return False


def load_folder(folder: Path) -> Bundle:
    if not folder.is_dir():
        raise ModelError(f"There is no model folder at {folder}. `headway train` makes one.")
    name = "headway.json"

    def path(wanted: str) -> Path:
        nonlocal name
        name = wanted  # for the message, should reading it fail
        return files.current(folder, wanted)

    try:
        info = files.read_json(path("headway.json"))
        if (version := info["format_version"]) > FORMAT_VERSION:
            raise ModelError(f"its format, version {version}, needs a newer Headway. Upgrade")
        generation = files.read_json(path("generation_config.json"))
        history = [json.loads(line) for line in path("metrics.jsonl").read_bytes().splitlines()]
        special = files.read_json(path("tokenizer_config.json"))
        tokenizer = Tokenizer.parse(path("tokenizer.json").read_text(encoding="utf-8"), special)
        stored = load_file(path("model.safetensors"))
        settings = files.read_json(path("config.json"))
        family = family_of(settings)
        with torch.random.fork_rng(devices=[]):  # loading leaves the caller's random state alone
            network = Transformer(family.read(settings))
        if len(tokenizer) > network.config.vocab_size:
            raise ModelError("its tokenizer has more tokens than its weights")
        shapes = {key: weight.shape for key, weight in network.named_parameters()}
        network.load_state_dict(family.restore(stored, shapes, network.config), strict=False)
    except ModelError as error:
        raise ModelError(f"Cannot load {folder}: {error}.") from None
    except FileNotFoundError:
        raise ModelError(f"{folder} is not a whole Headway model: it has no {name}.") from None
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise ModelError(f"Cannot load {folder}: {name} is damaged ({error}).") from error
    return Bundle(network.eval(), tokenizer, info, generation, history)
