"""A checkpoint's tokenizer files, read so that they give the same ids as in `transformers`."""

import base64
import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, models, processors

from headway.errors import ModelError
from headway.text.pipelines import PIPELINES, Options
from headway.text.tokenizer import Tokenizer, special_tokens

_SETTINGS_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_MARIAN = ["vocab.json", "source.spm", "target.spm"]
_VOCABULARIES = ["tokenizer.json"], ["vocab.txt"], ["vocab.json", "merges.txt"], _MARIAN
_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
_CLASS_IS_IGNORED = "modernbert", "qwen2"  # `transformers` distrusts what their checkpoints name


def tokenizer_files(names: Collection[str]) -> list[str]:
    """Those of a checkpoint's files that its tokenizer is read from."""
    return [name for name in (*_SETTINGS_FILES, *_vocabulary_files(names)) if name in names]


def _vocabulary_files(names: Collection[str]) -> list[str]:
    whole = (files for files in _VOCABULARIES if all(name in names for name in files))
    return next(whole, _VOCABULARIES[0])


def read_tokenizer(
    names: Collection[str], fetch: Callable[[str], Path], config: Options, usual_class: str
) -> Tokenizer:
    """`names` are the checkpoint's files, `fetch` finds one, and `config` is config.json."""

    def read(name: str) -> str:
        return fetch(name).read_text(encoding="utf-8")

    options = _read_options(names, read)
    if _vocabulary_files(names) == _MARIAN:
        from headway.text.marian import MarianTokenizer

        if options.get("separate_vocabs"):
            raise ModelError("it has a vocabulary for each language, which is unsupported")
        source, target = (fetch(name).read_bytes() for name in _MARIAN[1:])
        return MarianTokenizer(json.loads(read("vocab.json")), source, target, options)
    named = options.get("tokenizer_class") or config.get("tokenizer_class") or usual_class
    kind = usual_class if config["model_type"] in _CLASS_IS_IGNORED else named.removesuffix("Fast")
    pipeline = PIPELINES.get(kind)
    if pipeline:
        options = {f"{role}_token": token for role, token in pipeline.special.items()} | options
    special = special_tokens(options)

    files = _vocabulary_files(names)
    if files == ["tokenizer.json"]:
        core = tokenizers.Tokenizer.from_str(read("tokenizer.json"))
    elif pipeline and files[0] == pipeline.vocabulary_file:
        core = tokenizers.Tokenizer(_model(*map(read, files)))
    else:
        raise ModelError(f"it has no tokenizer.json, and its {named or 'tokenizer'} needs one")

    if pipeline and not pipeline.defers(core):
        pipeline.build(core, options, special)
    _add_tokens(core, options, special)
    if not special.keys() & {"eos", "sep"}:  # it leaves them to config.json
        special = _numbered_in(config, core) | special
    special = {role: t for role, t in special.items() if core.token_to_id(t) is not None}
    if pipeline and pipeline.frame:
        core.post_processor = pipeline.frame(core, options, special)
    elif files != ["tokenizer.json"]:
        core.post_processor = _optional_frame(core, options, special)
    return Tokenizer(core, special, options.get("chat_template"))


def restore(state: dict[str, Any]) -> Tokenizer:
    """From `Tokenizer.state`."""
    settings = state["tokenizer_settings"]
    if "pieces" in state:
        from headway.text.marian import MarianTokenizer

        source, target = map(base64.b64decode, state["pieces"])
        return MarianTokenizer(state["tokenizer"], source, target, settings)
    core = tokenizers.Tokenizer.from_str(state["tokenizer"])
    return Tokenizer(core, special_tokens(settings), settings.get("chat_template"))


def _read_options(names: Collection[str], read: Callable[[str], str]) -> Options:
    def optional(name: str) -> Options:
        return dict(json.loads(read(name))) if name in names else {}

    options = optional("tokenizer_config.json")
    older = optional("special_tokens_map.json")
    added = {number: {"content": token} for token, number in optional("added_tokens.json").items()}
    if "added_tokens_decoder" not in options:  # it took the place of those two files
        options |= older | {"added_tokens_decoder": added}
    if "chat_template.jinja" in names:
        options["chat_template"] = read("chat_template.jinja")
    return options


def _numbered_in(config: Options, core: tokenizers.Tokenizer) -> dict[str, str]:
    numbers = {role: config.get(f"{role}_token_id") for role in ("pad", "bos", "eos")}
    return {
        role: token
        for role, number in numbers.items()
        if isinstance(number, int) and number >= 0 and (token := core.id_to_token(number))
    }


def _model(vocabulary: str, merges: str | None = None) -> Any:
    if merges is None:
        tokens = vocabulary.removesuffix("\n").split("\n")  # tokens may hold other line breaks
        return models.WordPiece({token: number for number, token in enumerate(tokens)})
    lines = [line for line in merges.split("\n") if line and not line.startswith("#version")]
    pairs = [(left, right) for left, right in (line.split(" ") for line in lines)]
    return models.BPE(json.loads(vocabulary), pairs)


def _add_tokens(core: tokenizers.Tokenizer, options: Options, special: dict[str, str]) -> None:
    """Those that only the settings list. One that has a role is special, whatever its flags say."""
    extra = options.get("extra_special_tokens") or options.get("additional_special_tokens") or []
    extra = extra.values() if isinstance(extra, dict) else extra
    reserved = {*special.values(), *(t["content"] if isinstance(t, dict) else t for t in extra)}
    known = {token.content: token for token in core.get_added_tokens_decoder().values()}
    for _, token in sorted(options["added_tokens_decoder"].items(), key=lambda item: int(item[0])):
        if token["content"] not in known:
            flags = {flag: token[flag] for flag in _FLAGS if flag in token}
            flags.setdefault("special", token["content"] in reserved)
            known[token["content"]] = AddedToken(token["content"], **flags)
    core.add_tokens(list(known.values()))  # again, as they must pass through the new normalizer
    core.add_special_tokens(
        [
            token
            for token in sorted(reserved)
            if core.token_to_id(token) is not None
            and (token not in known or (token in special.values() and not known[token].special))
        ]
    )


def _optional_frame(core: tokenizers.Tokenizer, options: Options, special: dict[str, str]) -> Any:
    start, end = (
        [special[role]] if options.get(f"add_{role}_token") and role in special else []
        for role in ("bos", "eos")
    )
    first = [f"{piece}:0" for piece in (*start, "$A", *end)]
    second = [f"{piece}:1" for piece in (*start, "$B", *end)]
    ids = [(token, core.token_to_id(token)) for token in {*start, *end}]
    return processors.TemplateProcessing(first, first + second, ids)
