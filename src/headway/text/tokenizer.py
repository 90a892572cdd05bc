"""A tokenizer and its special tokens."""

from collections.abc import Sequence
from typing import Any, Self

import tokenizers

ROLES = ("pad", "bos", "eos", "unk")  # padding, start, end and unknown, as Hugging Face names them


class Tokenizer:
    def __init__(self, core: tokenizers.Tokenizer, special: dict[str, str]) -> None:
        core.encode_special_tokens = True  # text that spells a special token stays text
        self.core, self.special = core, special
        ids: dict[str, Any] = {role: core.token_to_id(token) for role, token in special.items()}
        self.pad_id: int = ids["pad"]
        self.start_id: int = ids["bos"]
        self.end_id: int = ids["eos"]
        self.unknown_id: int | None = ids.get("unk")

    def __len__(self) -> int:
        return self.core.get_vocab_size()

    def encode(self, texts: Sequence[str], frame: bool = False) -> list[list[int]]:
        """With `frame`, adds the special tokens that the model expects around its input."""
        return [each.ids for each in self.core.encode_batch_fast(texts, add_special_tokens=frame)]

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return self.core.decode(ids, skip_special_tokens=not special)

    def spell(self, token: int) -> str:
        """A token on its own. One that is only part of a character goes by its number."""
        text = self.decode([token], special=True)
        return f"<token {token}>" if "\ufffd" in text else text

    def settings(self) -> dict[str, Any]:
        """The contents of tokenizer_config.json."""
        return {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "split_special_tokens": True,
            "clean_up_tokenization_spaces": False,
            "padding_side": "left",
            **{f"{role}_token": token for role, token in self.special.items()},
        }

    @classmethod
    def parse(cls, tokenizer_json: str, settings: dict[str, Any]) -> Self:
        special = {role: settings[key] for role in ROLES if (key := f"{role}_token") in settings}
        return cls(tokenizers.Tokenizer.from_str(tokenizer_json), special)
