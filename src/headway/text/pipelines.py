"""The steps that each tokenizer class of `transformers` puts around a vocabulary.

Those classes take little else from tokenizer.json: the steps follow from tokenizer_config.json.
"""

import base64
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tokenizers import Regex, decoders, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as Core

type Options = dict[str, Any]  # tokenizer_config.json
type Special = dict[str, str]  # tokens by role

_QWEN_PIECE = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class Pipeline:
    special: Special  # the defaults
    build: Callable[[Core, Options, Special], None]
    vocabulary_file: str | None = None  # what will do in place of tokenizer.json
    frame: Callable[[Core, Options, Special], Any] | None = None  # else tokenizer.json's is kept
    defers: Callable[[Core], bool] = lambda core: False  # to all of tokenizer.json


def _steps(step: Any) -> list[Options]:
    """A normalizer or pre-tokenizer, or each of a sequence of them, as in tokenizer.json."""
    state = json.loads(step.__getstate__()) if step is not None else {"normalizers": []}
    return state.get("normalizers", state.get("pretokenizers", [state]))


def _ids(core: Core, special: Special, *roles: str) -> list[tuple[str, Any]]:
    return [(special[role], core.token_to_id(special[role])) for role in roles]


def _word_pieces(core: Core, options: Options, special: Special) -> None:
    core.model.unk_token = special["unk"]
    core.model.continuing_subword_prefix, core.model.max_input_chars_per_word = "##", 100
    core.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=options.get("tokenize_chinese_chars", True),
        strip_accents=options.get("strip_accents"),
        lowercase=options.get("do_lower_case", True),
    )
    core.pre_tokenizer, core.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()


def _bert_frame(core: Core, options: Options, special: Special) -> Any:
    start, end = _ids(core, special, "cls", "sep")
    single = [start[0], "$A", end[0]]
    return processors.TemplateProcessing(single, [*single, "$B:1", f"{end[0]}:1"], [start, end])


def _plain_merges(core: Core, byte_fallback: bool) -> None:
    model = core.model
    model.dropout, model.unk_token, model.ignore_merges = None, None, False
    model.fuse_unk = model.byte_fallback = byte_fallback
    core.normalizer = None


def _byte_pairs(core: Core, options: Options, special: Special) -> None:
    _plain_merges(core, byte_fallback=False)
    core.pre_tokenizer = pre_tokenizers.ByteLevel(bool(options.get("add_prefix_space")))
    core.decoder = decoders.ByteLevel()


def _roberta_frame(core: Core, options: Options, special: Special) -> Any:
    end, start = _ids(core, special, "sep", "cls")
    spaced = bool(options.get("add_prefix_space"))
    return processors.RobertaProcessing(end, start, options.get("trim_offsets", True), spaced)


def _qwen(core: Core, options: Options, special: Special) -> None:
    _byte_pairs(core, options, special)
    core.normalizer = normalizers.NFC()
    to_bytes = pre_tokenizers.ByteLevel(bool(options.get("add_prefix_space")), use_regex=False)
    split = pre_tokenizers.Split(Regex(_QWEN_PIECE), "isolated")
    core.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])


def _unigrams(core: Core, options: Options, special: Special) -> None:
    tables = [step for step in _steps(core.normalizer) if step["type"] == "Precompiled"]
    table = base64.b64decode(tables[0]["precompiled_charsmap"]) if tables else None
    core.normalizer = normalizers.Precompiled(table) if table else None
    scheme = "always" if options.get("add_prefix_space", True) else "never"
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    core.decoder = decoders.Metaspace(prepend_scheme=scheme)


def _xlm_frame(core: Core, options: Options, special: Special) -> Any:
    start, end = _ids(core, special, "bos", "eos")
    single = [start[0], "$A", end[0]]
    return processors.TemplateProcessing(single, [*single, end[0], "$B", end[0]], [start, end])


def _t5_frame(core: Core, options: Options, special: Special) -> Any:
    (end,) = _ids(core, special, "eos")
    return processors.TemplateProcessing(["$A", end[0]], ["$A", end[0], "$B", end[0]], [end])


def _sentence_pieces(core: Core, options: Options, special: Special) -> None:
    _plain_merges(core, byte_fallback=True)
    spaced = options.get("add_prefix_space") is not False
    scheme = "never" if not spaced else "always" if options.get("legacy") else "first"
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * spaced)


def _is_byte_level(core: Core) -> bool:
    return any(step["type"] == "ByteLevel" for step in _steps(core.pre_tokenizer))


_BRACKETS = {role: f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
_LLAMA = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
_ANGLES = _LLAMA | {"cls": "<s>", "sep": "</s>", "pad": "<pad>", "mask": "<mask>"}
_T5 = {"pad": "<pad>", "eos": "</s>", "unk": "<unk>"}
_END = "<|endoftext|>"
_BERT = Pipeline(_BRACKETS, _word_pieces, "vocab.txt", _bert_frame)
_ROBERTA = Pipeline(_ANGLES, _byte_pairs, "vocab.json", _roberta_frame)

PIPELINES = {
    "BertTokenizer": _BERT,
    "DistilBertTokenizer": _BERT,
    "RobertaTokenizer": _ROBERTA,
    "BartTokenizer": _ROBERTA,
    "T5Tokenizer": Pipeline(_T5, _unigrams, frame=_t5_frame),
    "XLMRobertaTokenizer": Pipeline(_ANGLES, _unigrams, frame=_xlm_frame),
    "GPT2Tokenizer": Pipeline({"bos": _END, "eos": _END, "unk": _END}, _byte_pairs, "vocab.json"),
    "Qwen2Tokenizer": Pipeline({"pad": _END, "eos": _END, "unk": _END}, _qwen, "vocab.json"),
    "LlamaTokenizer": Pipeline(_LLAMA, _sentence_pieces, defers=_is_byte_level),
}
