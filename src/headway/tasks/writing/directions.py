"""The languages that a model translates between, and how it is asked for each pair."""

import re
from typing import Any, NamedTuple

from headway.checkpoint.folder import Bundle
from headway.config import Config
from headway.errors import ModelError, OptionError
from headway.options import TranslateOptions
from headway.text.language import CODES, language_code
from headway.text.tokenizer import Tokenizer


class Direction(NamedTuple):
    source: str | None  # None where the model does not say
    target: str | None
    prefix: str
    suffix: str
    preset: dict[str, Any]  # decoding settings

    def serves(self, source: str | None, target: str | None) -> bool:
        pairs = (self.source, source), (self.target, target)
        return all(not own or not asked or _same(own, asked) for own, asked in pairs)


def _same(own: str, asked: str) -> bool:
    return language_code(asked) in map(language_code, own.split("+"))


def directions(info: dict[str, Any], config: Config, tokenizer: Tokenizer) -> list[Direction]:
    source, target = info.get("languages") or (None, None)
    if "prompt" in info:  # Headway trained it
        if "languages" not in info:
            return []
        prompt, preset = info["prompt"], {"growth": info.get("growth")}
        return [Direction(source, target, prompt["prefix"], prompt.get("suffix", ""), preset)]
    if presets := info.get("presets"):
        pairs = {name: re.fullmatch(r"translation_(\w+)_to_(\w+)", name) for name in presets}
        return [
            Direction(pair[1], pair[2], presets[name].get("prefix", ""), "", presets[name])
            for name, pair in pairs.items()
            if pair
        ]
    if not config.is_encoder_decoder:
        return []
    # Marian may name a whole family of languages, which says nothing that can be checked.
    source, target = (x if x and _names_languages(x) else None for x in (source, target))
    marks = [x for x in tokenizer.core.get_vocab() if x.startswith(">>") and x.endswith("<<")]
    several = [Direction(source, mark[2:-2], f"{mark} ", "", {}) for mark in sorted(marks)]
    return several or [Direction(source, target, "", "", {})]


def _names_languages(name: str) -> bool:
    return all(len(code) == 2 or code.lower() in CODES for code in name.split("+"))


def direction_for(bundle: Bundle, usage: TranslateOptions) -> Direction:
    known = directions(bundle.info, bundle.network.config, bundle.tokenizer)
    source, target = usage.source_lang, usage.target_lang
    fitting = [way for way in known if way.serves(source, target)]
    fitting = [way for way in fitting if way.target == target] or fitting
    if len(fitting) == 1:
        return fitting[0]
    if usage.prefix is not None and not (known and (source or target)):  # the user knows how to ask
        return Direction(None, None, "", "", known[0].preset if known else {})
    if not known:
        raise ModelError(
            "This model has not been trained to translate. Train it first: "
            "headway train translate DATA --base MODEL"
        )
    pairs = [f"{way.source or 'any'} to {way.target or 'any'}" for way in fitting or known]
    listed = ", ".join(pairs[:30]) + ", ..." * (len(pairs) > 30)
    if fitting:
        raise OptionError(f"This model translates {listed}. Choose with --target-lang.")
    asked = " ".join(f"{word} {name}" for word, name in (("from", source), ("to", target)) if name)
    raise OptionError(f"This model does not translate {asked}. It knows {listed}.")
