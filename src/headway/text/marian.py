"""Marian's tokenizer: a SentencePiece model for each language, and one table of ids for both."""

import base64
import json
import re
from collections.abc import Sequence
from typing import Any

import tokenizers
from sentencepiece import SentencePieceProcessor
from tokenizers import decoders, models, processors

from headway.text.tokenizer import Tokenizer

_SPECIAL = {"pad": "<pad>", "eos": "</s>", "unk": "<unk>"}
_LANGUAGE = re.compile(">>.*?<<")


class MarianTokenizer(Tokenizer):
    def __init__(self, ids: dict[str, int], source: bytes, target: bytes, named: Any) -> None:
        core = tokenizers.Tokenizer(models.WordLevel(ids, _SPECIAL["unk"]))
        core.add_special_tokens(list(_SPECIAL.values()))
        core.post_processor = processors.TemplateProcessing(
            "$A </s>", "$A $B </s>", [("</s>", ids["</s>"])]
        )
        core.decoder = decoders.Metaspace()
        super().__init__(core, _SPECIAL)
        self._ids, self._models = ids, {"source.spm": source, "target.spm": target}
        self._source, self._target = (
            SentencePieceProcessor(model_proto=x) for x in (source, target)
        )
        self._languages = {key: named.get(key) for key in ("source_lang", "target_lang")}

    def encode(self, texts: Sequence[str], frame: bool = False) -> list[list[int]]:
        return [self._encode(self._source, text, frame) for text in texts]

    def encode_targets(self, texts: Sequence[str], frame: bool = False) -> list[list[int]]:
        return [self._encode(self._target, text, frame) for text in texts]

    def _encode(self, model: SentencePieceProcessor, text: str, frame: bool) -> list[int]:
        code = found[0] if (found := _LANGUAGE.match(text)) and found[0] in self._ids else ""
        pieces = [code] * bool(code) + model.encode(text[len(code) :], out_type=str)
        unknown = self._ids["<unk>"]
        ids = [unknown if x in _SPECIAL.values() else self._ids.get(x, unknown) for x in pieces]
        return ids + [self.end_id] * frame

    def settings(self) -> dict[str, Any]:
        return super().settings() | self._languages | {"tokenizer_class": "MarianTokenizer"}

    def files(self) -> dict[str, bytes]:
        return self._models | {"vocab.json": json.dumps(self._ids).encode()}

    def state(self) -> dict[str, Any]:
        encoded = [base64.b64encode(model).decode() for model in self._models.values()]
        return {"tokenizer": self._ids, "tokenizer_settings": self.settings(), "pieces": encoded}
