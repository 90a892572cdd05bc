"""Translation between our settings and weight names and those of `transformers`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from headway.config import STYLES, Config
from headway.errors import ModelError, OptionError

Settings = dict[str, Any]  # the contents of config.json
Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Family:
    model_type: str
    read: Callable[[Settings], Config]
    write: Callable[[Config], Settings]
    # Our name -> theirs, or several of theirs that we stack. {} stands for the layer's number.
    names: dict[str, tuple[str, ...]]
    # A change of convention that is its own inverse, applied to our tensor in both directions.
    convert: Callable[[str, Tensor, Config], Tensor] = lambda name, tensor, config: tensor

    def stored_names(self, ours: str) -> list[str]:
        parts = ours.split(".")
        numbers = [part for part in parts if part.isdigit()]
        pattern = ".".join("{}" if part.isdigit() else part for part in parts)
        return [name.format(*numbers) for name in self.names.get(pattern, [pattern])]

    def export(self, weights: Weights, config: Config) -> Weights:
        stored: Weights = {}
        for name, tensor in weights.items():
            names = self.stored_names(name)
            parts = self.convert(name, tensor.detach().cpu(), config).chunk(len(names))
            stored |= {name: part.clone() for name, part in zip(names, parts, strict=True)}
        return stored

    def restore(self, stored: Weights, shapes: dict[str, torch.Size], config: Config) -> Weights:
        """Our weights. Every stored tensor must be used, and every one of ours found."""
        wanted = {theirs for ours in shapes for theirs in self.stored_names(ours)}
        for fault, names in ("lack", wanted - stored.keys()), ("have", stored.keys() - wanted):
            if names:
                raise ModelError(f"its weights {fault} {min(names)}, at odds with config.json")
        weights = {}
        for name, shape in shapes.items():
            tensor = torch.cat([stored[theirs] for theirs in self.stored_names(name)]).float()
            if tensor.shape != shape:
                raise ModelError(f"{self.stored_names(name)[0]} is not the size config.json says")
            weights[name] = self.convert(name, tensor, config)
        return weights


def _require(settings: Settings, values: Settings) -> None:
    for key, value in values.items():
        if settings.get(key, value) != value:
            raise ModelError(f"its config.json has {key}={settings[key]!r}, which is unsupported")


_NANOCHAT_KEYS = {
    "vocab_size": "vocab_size",
    "d_model": "hidden_size",
    "d_ff": "intermediate_size",
    "decoder_layers": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "max_len": "max_position_embeddings",
    "activation": "hidden_act",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}


def _nanochat_fixed(config: Config) -> Settings:
    return {
        "num_key_value_heads": config.num_heads,
        "attention_bias": False,
        "final_logit_softcapping": None,
        "rope_parameters": {"rope_type": "default", "rope_theta": config.rotary_base},
    }


def _read_nanochat(settings: Settings) -> Config:
    sizes = {ours: settings[theirs] for ours, theirs in _NANOCHAT_KEYS.items()}
    base = settings["rope_parameters"]["rope_theta"]
    config = Config(**STYLES["modern"] | sizes | {"rotary_base": base})
    _require({"final_logit_softcapping": 15.0} | settings, _nanochat_fixed(config))
    return config


def _write_nanochat(config: Config) -> Settings:
    sizes = {theirs: getattr(config, ours) for ours, theirs in _NANOCHAT_KEYS.items()}
    return {"architectures": ["NanoChatForCausalLM"], **sizes, **_nanochat_fixed(config)}


def _mirror_rotation(name: str, tensor: Tensor, config: Config) -> Tensor:
    """NanoChat turns queries and keys the other way. Negating half of each head makes up for it."""
    if not name.endswith("qkv.weight"):
        return tensor
    tensor = tensor.clone()
    tensor.view(3, config.num_heads, 2, config.d_k // 2, -1)[:2, :, 1] *= -1
    return tensor


NANOCHAT = Family(
    "nanochat",
    _read_nanochat,
    _write_nanochat,
    {
        "decoder.embedding.weight": ("model.embed_tokens.weight",),
        "decoder.layers.{}.self_attention.qkv.weight": tuple(
            f"model.layers.{{}}.self_attn.{part}_proj.weight" for part in "qkv"
        ),
        "decoder.layers.{}.self_attention.output.weight": (
            "model.layers.{}.self_attn.o_proj.weight",
        ),
        "decoder.layers.{}.feed_forward.expand.weight": ("model.layers.{}.mlp.fc1.weight",),
        "decoder.layers.{}.feed_forward.output.weight": ("model.layers.{}.mlp.fc2.weight",),
        "head.weight": ("lm_head.weight",),
    },
    _mirror_rotation,
)

# For designs that `transformers` has no class for: our own settings and names, as they are.
HEADWAY = Family(
    "headway",
    lambda settings: Config(**settings["design"]),
    lambda config: {"design": asdict(config)},
    {},
)

FAMILIES = {family.model_type: family for family in (NANOCHAT, HEADWAY)}


def family_for(config: Config) -> Family:
    """The first family that can describe this design."""
    # These are no part of what a trained model computes.
    in_training: Settings = {
        "dropout": config.dropout,
        "drop_whole_tokens": config.drop_whole_tokens,
    }
    for family in FAMILIES.values():
        with suppress(OptionError):
            if replace(family.read(family.write(config)), **in_training) == config:
                return family
    raise AssertionError("our own family describes every design")


def family_of(settings: Settings) -> Family:
    if (name := settings.get("model_type")) not in FAMILIES:
        raise ModelError(f"its model_type is {name!r}; supported are {', '.join(FAMILIES)}")
    return FAMILIES[name]
