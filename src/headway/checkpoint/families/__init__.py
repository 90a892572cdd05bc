"""Translation between our settings and weight names and those of `transformers`."""

from contextlib import suppress
from dataclasses import asdict, replace
from typing import get_args

from headway.checkpoint.families.decoders import GPT2, LLAMA, NANOCHAT, QWEN2, QWEN3
from headway.checkpoint.families.encoder_decoders import BART, MARIAN, T5
from headway.checkpoint.families.encoders import BERT, DISTILBERT, MODERNBERT, ROBERTA, XLM_ROBERTA
from headway.checkpoint.families.family import Family, Settings, plausible
from headway.config import BiasPlace, Config
from headway.errors import HeadwayError, ModelError


class _OwnFamily(Family):
    """For designs that `transformers` has no class for: our own settings and names, as they are."""

    def read(self, settings: Settings) -> Config:
        return plausible(Config(**settings["design"]))

    def write(self, config: Config) -> Settings:
        return {"design": asdict(config)}


_ENCODERS = BERT, DISTILBERT, ROBERTA, XLM_ROBERTA, MODERNBERT
_DECODERS = GPT2, LLAMA, QWEN2, QWEN3, NANOCHAT
HEADWAY = _OwnFamily(model_type="headway", spare=r"head\.")
FAMILIES = {each.model_type: each for each in (*_ENCODERS, *_DECODERS, T5, BART, MARIAN, HEADWAY)}


def family_of(settings: Settings) -> Family:
    if isinstance(name := settings.get("model_type"), str) and name in FAMILIES:
        return FAMILIES[name]
    name = name or settings.get("architectures") or settings.get("architecture")
    what = f"its architecture is {name!r:.80}" if name else "its config.json has no model_type"
    raise ModelError(f"{what}; supported are {', '.join(FAMILIES)}")


def family_for(config: Config, base: Settings | None = None) -> Family:
    """The first family that can describe this design, starting with that of its base."""
    for family in [*([family_of(base)] if base else []), *FAMILIES.values()]:
        with suppress(HeadwayError, KeyError):
            described = family.read(family.write(config))
            if family.may_be_tied and config.tie_embeddings:
                described = replace(described, tie_embeddings=True)
            if _arithmetic(described) == _arithmetic(config):
                return family
    return HEADWAY


def _arithmetic(config: Config) -> Settings:
    """All that decides what a trained model computes, in one spelling."""
    idle = {"dropout", "drop_whole_tokens", "bias"}
    if not config.local_layers:
        idle |= {"local_reach", "local_rotary_base"}
    if config.positions != "rotary":
        idle |= {"rotary_base", "local_rotary_base", "rotary_stretch"}
    if config.norm == "rms" or not config.norm_gain:
        idle.add("norm_bias")
    if config.positions != "relative":
        idle |= {"relative_buckets", "relative_reach"}
    if config.head != "vocabulary":
        idle |= {"tie_embeddings", "vocabulary_bias", "scale_outputs"}
    if config.head != "labels":
        idle |= {"label_kind", "pooling"}
    if config.head in ("vocabulary", "none"):
        idle |= {"num_labels", "head_activation", "head_norm", "labels_bias"}
    if "num_labels" in idle or not config.head_activation:
        idle.add("head_dense_bias")
    fields = asdict(config) | {
        "kv_heads": config.kv_heads or config.num_heads,
        "d_head": config.d_k,
        "local_rotary_base": config.local_rotary_base or config.rotary_base,
        **{f"{place}_bias": config.has_bias(place) for place in get_args(BiasPlace)},
    }
    return {name: value for name, value in fields.items() if name not in idle}
