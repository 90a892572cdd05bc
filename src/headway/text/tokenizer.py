"""A tokenizer and its special tokens."""

import re
from collections.abc import Sequence
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

# Padding, start, end, unknown, and BERT's start, end and blank, as Hugging Face names them.
ROLES = ("pad", "bos", "eos", "unk", "cls", "sep", "mask")


def special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """By role, from the contents of tokenizer_config.json."""
    named = {role: token for role in ROLES if (token := settings.get(f"{role}_token"))}
    return {role: t["content"] if isinstance(t, dict) else t for role, t in named.items()}


def _keep_special_tokens_as_text(core: tokenizers.Tokenizer) -> None:
    """A Unigram vocabulary has them as ordinary pieces too, so there text is split within them."""
    core.encode_special_tokens = True
    if not isinstance(core.model, tokenizers.models.Unigram):
        return
    special = {n: x.content for n, x in core.get_added_tokens_decoder().items() if x.special}
    unknown = core.encode("\U0010fffd", add_special_tokens=False).ids
    spelled = [
        token
        for number, token in special.items()
        if number not in unknown and number in core.encode(token, add_special_tokens=False).ids
    ]
    if spelled:
        starts = "|".join(f"{re.escape(x[0])}(?={re.escape(x[1:])})" for x in spelled)
        split = pre_tokenizers.Split(tokenizers.Regex(starts), "isolated")
        core.pre_tokenizer = pre_tokenizers.Sequence([*filter(None, [core.pre_tokenizer]), split])


class Tokenizer:
    def __init__(
        self, core: tokenizers.Tokenizer, special: dict[str, str], chat_template: Any = None
    ) -> None:
        core.no_truncation()  # a tokenizer.json may switch these on
        core.no_padding()
        _keep_special_tokens_as_text(core)
        ids: dict[str, Any] = {role: core.token_to_id(token) for role, token in special.items()}
        self.end_id: int = ids.get("eos", ids.get("sep", ids.get("pad", 0)))
        self.start_id: int = ids.get("bos", ids.get("cls", self.end_id))
        self.pad_id: int = ids.get("pad", self.end_id)
        # Where one token plays every role, it does not mean that text was unknown.
        self.unknown_id: int | None = None if ids.get("unk") == self.end_id else ids.get("unk")
        self.core, self.chat_template = core, chat_template
        self.special: dict[str, Any] = {"pad": core.id_to_token(self.pad_id)} | special

    def __len__(self) -> int:
        return self.core.get_vocab_size()

    def encode(self, texts: Sequence[str], frame: bool = False) -> list[list[int]]:
        """With `frame`, adds the special tokens that the model expects around its input."""
        if len(texts) == 1 and len(texts[0]) < 1000:  # which spares waking the tokenizer's threads
            return [self.core.encode(texts[0], add_special_tokens=frame).ids]
        return [each.ids for each in self.core.encode_batch_fast(texts, add_special_tokens=frame)]

    def encode_targets(self, texts: Sequence[str], frame: bool = False) -> list[list[int]]:
        """Text for the model to write."""
        return self.encode(texts, frame)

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
            **({"chat_template": self.chat_template} if self.chat_template else {}),
        }

    def files(self) -> dict[str, bytes]:
        """With tokenizer_config.json, all that it is read from."""
        return {"tokenizer.json": self.core.to_str().encode()}

    def state(self) -> dict[str, Any]:
        """As JSON, for a run to resume from. `pretrained.restore` reads it."""
        return {"tokenizer": self.core.to_str(), "tokenizer_settings": self.settings()}
