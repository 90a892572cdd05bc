"""A model in memory."""

from dataclasses import dataclass, field
from typing import Any

from headway.nn import Transformer
from headway.text.tokenizer import Tokenizer

FORMAT_VERSION = 1


@dataclass
class Bundle:
    """All that a model folder holds."""

    network: Transformer
    tokenizer: Tokenizer
    info: dict[str, Any]  # headway.json
    generation: dict[str, Any]  # generation_config.json
    history: list[dict[str, Any]] = field(default_factory=list)  # metrics.jsonl
    settings: dict[str, Any] = field(default_factory=dict)  # config.json of the base, if any

    @property
    def decoder_start_id(self) -> int:
        """The token that an encoder-decoder's output follows."""
        key = "decoder_start_token_id"
        named = (
            each[key] for each in (self.generation, self.settings) if each.get(key) is not None
        )
        return next(named, self.tokenizer.pad_id)
