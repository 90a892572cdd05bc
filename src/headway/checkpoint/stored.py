"""A checkpoint in a folder or on the hub, read no further than it is asked to be."""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

from headway.checkpoint import weights
from headway.checkpoint.bundle import FORMAT_VERSION, Bundle
from headway.checkpoint.families import family_of
from headway.checkpoint.families.family import count_weights
from headway.checkpoint.source import Folder, Source
from headway.config import Config
from headway.errors import ModelError
from headway.nn import Transformer
from headway.options import as_path
from headway.text.pretrained import read_tokenizer, tokenizer_files
from headway.text.tokenizer import Tokenizer

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?", re.ASCII)
_TASKS = {"labels": "classify", "vocabulary": "generate", "none": None}


def _open(model: str | os.PathLike[str], quiet: bool) -> Source:
    path = as_path(model)
    if not isinstance(model, str) or path.exists() or not _HUB_NAME.fullmatch(model):
        return Folder(path)
    from headway.checkpoint.hub import Hub  # slow to import, and no folder needs it

    return Hub(model, quiet)


class Stored:
    """Making one reads the settings alone, so an unsupported model costs no download.

    A string is a hub name, or `name@revision`, unless there is such a folder. A `Path` never is.
    """

    def __init__(self, model: str | os.PathLike[str], quiet: bool = False) -> None:
        self._source = source = _open(model, quiet)
        self.name, self.location = source.name, source.location
        self._is_ours = "headway.json" in source.names
        with source.reading():
            info = source.json("headway.json") if self._is_ours else {}
            if self._is_ours and (version := info["format_version"]) > FORMAT_VERSION:
                raise ModelError(f"its format, version {version}, needs a newer Headway. Upgrade")
            self.settings = source.json("config.json")
            self._family = family_of(self.settings)
            self.config = self._family.read(self.settings)
            self.info = info or self._implied_info()

    def _implied_info(self) -> dict[str, Any]:
        info: dict[str, Any] = {"task": _TASKS[self.config.head], "metrics": {}, "data": {}}
        if self.config.head == "labels":
            names = self.settings.get("id2label") or {}
            numbers = range(self.config.num_labels)
            info["labels"] = [str(names[str(i)]) if names else f"LABEL_{i}" for i in numbers]
        return info

    @property
    def download_bytes(self) -> int:
        """Still to fetch. Where the hub gives no sizes, the weights' is worked out."""
        source, stored = self._source, weights.weight_files(self._source.names)
        stored = stored[1:] or stored  # an index is next to nothing
        halves = "16" in str(self.settings.get("dtype") or self.settings.get("torch_dtype"))
        share = count_weights(self.config) * (2 if halves else 4) // len(stored)
        sizes = [share if (size := source.size_to_fetch(n)) is None else size for n in stored]
        return sum(sizes) + sum(source.size_to_fetch(n) or 0 for n in tokenizer_files(source.names))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        with (source := self._source).reading():
            usual = self._family.tokenizer_class
            tokenizer = read_tokenizer(source.names, source.text, self.settings, usual)
            if len(tokenizer) > self.config.vocab_size:
                raise ModelError("its tokenizer has more tokens than its weights")
        return tokenizer

    @cached_property
    def generation(self) -> dict[str, Any]:
        if self.config.head != "vocabulary" or "generation_config.json" not in self._source.names:
            return {}
        with self._source.reading():
            settings = self._source.json("generation_config.json")
        return {k: v for k, v in settings.items() if not k.startswith(("_", "transformers_"))}

    def classifier_config(
        self, num_labels: int, label_kind: Literal["single", "multi", "number"]
    ) -> Config:
        """This body under its family's own head for classifying sequences."""
        config = self.config
        if config.decoder_layers and config.head != "labels":
            config = replace(config, pooling="last")  # no other token has seen the whole text
        return replace(config, head="labels", num_labels=num_labels, label_kind=label_kind)

    def network(self, config: Config | None = None, new_head: bool = False) -> Transformer:
        """In fp32 and eval mode. `config` may differ from the stored one in head and dropout."""
        config, stored = config or self.config, self.config
        with self._source.reading():
            _check_memory(config)
            network = weights.blank_network(config)
            head = [name for name, _ in network.head.named_parameters("head")]
            head = head if config.head == "labels" else []
            # A tagger's projection has the same name as a classifier's, and another meaning.
            trained = stored.head == "labels" and stored.num_labels == config.num_labels
            fresh = [name for name in head if ".projection." in name and (new_head or not trained)]
            optional = [] if _head_design(stored) == _head_design(config) else head
            with weights.stored_tensors(self._source) as readers:
                weights.fill(network, self._family, readers, optional, fresh)
        return network.eval()

    def bundle(self, network: Transformer | None = None) -> Bundle:
        history = []
        if self._is_ours and "metrics.jsonl" in (source := self._source).names:
            with source.reading():
                history = list(map(json.loads, source.text("metrics.jsonl").splitlines()))
        tokenizer, generation = self.tokenizer, self.generation  # small, so they fail first
        network = self.network() if network is None else network
        return Bundle(network, tokenizer, dict(self.info), generation, history, self.settings)


def _head_design(config: Config) -> tuple[object, ...]:
    return config.head, config.head_activation, config.head_norm, config.bias


def _check_memory(config: Config) -> None:
    with suppress(AttributeError, ValueError, OSError):  # not every system will say
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if 0 < memory < (needed := 4 * count_weights(config)):
            raise ModelError(
                f"its weights take {needed / 1e9:,.0f} GB in fp32, and this machine has "
                f"{memory / 1e9:,.0f} GB of memory. Choose a smaller model"
            )
