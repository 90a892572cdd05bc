"""A checkpoint in a folder or on the hub, read no further than it is asked to be."""

import json
import os
import re
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

from torch import Tensor

from headway.checkpoint import weights
from headway.checkpoint.bundle import FORMAT_VERSION, Bundle
from headway.checkpoint.families import family_of
from headway.checkpoint.families.family import count_weights
from headway.checkpoint.implied import implied_generation, implied_info
from headway.checkpoint.source import Folder, Source
from headway.config import Config, Head
from headway.errors import ModelError
from headway.nn import Transformer
from headway.options import as_path
from headway.runtime import check_memory
from headway.text.pretrained import read_tokenizer, tokenizer_files
from headway.text.tokenizer import Tokenizer

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?", re.ASCII)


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
        self._stamps: list[tuple[int, int]] = []
        self._is_ours = "headway.json" in source.names
        with source.reading():
            info = source.json("headway.json") if self._is_ours else {}
            if self._is_ours and (version := info["format_version"]) > FORMAT_VERSION:
                raise ModelError(f"its format, version {version}, needs a newer Headway. Upgrade")
            if self._is_ours and (lacking := {"task", "data", "metrics"} - info.keys()):
                raise KeyError(min(lacking))
            self.settings = source.json("config.json")
            self._family = family_of(self.settings)
            self.config = self._family.read(self.settings)
            self.info = info or implied_info(source, self.settings, self.config)
            labelled = self.config.head in ("labels", "tags")
            if labelled and len(self.info.get("labels", ())) != self.config.num_labels:
                raise ModelError("the labels of its headway.json do not fit its config.json")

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
            tokenizer = read_tokenizer(source.names, source.path, self.settings, usual)
            added = tokenizer.core.get_added_tokens_decoder()
            beyond = range(self.config.vocab_size, len(tokenizer))
            # No text gives a special token, such as the <mask> that bart-large-cnn has no row for.
            if not all(number in added and added[number].special for number in beyond):
                raise ModelError("its tokenizer has more tokens than its weights")
        return tokenizer

    @cached_property
    def generation(self) -> dict[str, Any]:
        if self.config.head != "vocabulary":
            return {}
        with self._source.reading():
            return implied_generation(self._source, self.settings, self.config)

    def with_head(
        self,
        head: Head,
        num_labels: int = 1,
        label_kind: Literal["single", "multi", "number"] = "single",
    ) -> Config:
        """This body under its family's own head of that kind."""
        with self._source.reading():
            config = self._family.with_head(self.settings, head)
        return replace(config, num_labels=num_labels, label_kind=label_kind)

    def network(
        self,
        config: Config | None = None,
        new_head: bool = False,
        filled: weights.Filled | None = None,
        mapped: bool = False,
    ) -> Transformer:
        """In fp32 and eval mode. `config` may differ from the stored one in head and dropout."""
        config, stored = config or self.config, self.config
        with self._source.reading():
            size = count_weights(config) * (1.3 if filled and not mapped else 4)
            check_memory(size, "its weights", "Choose a smaller model")
            with weights.stored_tensors(self._source, mapped) as readers:
                self.check_unchanged()
                if self._family.may_be_tied and "lm_head.weight" not in readers:
                    config = replace(config, tie_embeddings=True)
                network = weights.blank_network(config)
                head = [name for name, _ in network.head.named_parameters("head")]
                # A tagger's projection has the same name as a classifier's, and another meaning.
                trained = (stored.head, stored.num_labels) == (config.head, config.num_labels)
                fresh = [x for x in head if ".projection." in x and (new_head or not trained)]
                optional = [] if _head_design(stored) == _head_design(config) else head
                if config.head == "vocabulary":  # BART's bias is zero, and often left out
                    optional = ["head.bias"]
                weights.fill(network, self._family, readers, optional, fresh, filled)
        return network.eval()

    def check_unchanged(self) -> None:
        """Since the first call, or since the weights were first read."""
        found = (self._source.path(x).stat() for x in weights.weight_files(self._source.names)[:1])
        stamps = [(each.st_size, each.st_mtime_ns) for each in found]
        if (first := self._stamps or stamps) != stamps:
            raise ModelError("its weights have changed since it was loaded. Load it again")
        self._stamps = first

    @cached_property
    def weight_size(self) -> float:
        """The typical size of a weight, which differs twentyfold between families."""
        layer = f"decoder.layers.{self.config.decoder_layers // 2}"
        return self._tensor(f"{layer}.feed_forward.output.weight").std().item()

    def projection(self) -> dict[str, Tensor]:
        """The state of the head's last matrix, without the rest of the network."""
        parts = ["weight", "bias"] if self.config.has_bias("labels") else ["weight"]
        return {part: self._tensor(f"head.projection.{part}") for part in parts}

    def _tensor(self, ours: str) -> Tensor:
        theirs, prefix = self._family.stored_names(ours, self.config)[0], self._family.prefix
        with self._source.reading(), weights.stored_tensors(self._source) as readers:
            return readers[theirs if theirs in readers else theirs.removeprefix(prefix)]().float()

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
