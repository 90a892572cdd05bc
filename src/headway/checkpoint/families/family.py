"""What a family is: one two-way translation of settings, and one of weight names."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from headway.config import BiasPlace, Config, Head
from headway.errors import ModelError

type Settings = dict[str, Any]  # the contents of config.json, or fields of Config

_ACTIVATIONS = {  # theirs -> ours; the first of each is the one we write
    **{name: name for name in ("relu", "relu2", "gelu", "silu", "tanh")},
    **dict.fromkeys(["gelu_new", "gelu_pytorch_tanh", "gelu_fast"], "gelu_tanh"),
    "gelu_python": "gelu",
    "swish": "silu",
}
_PROBLEMS = {
    "single": "single_label_classification",
    "multi": "multi_label_classification",
    "number": "regression",
}
STRETCH_KEYS = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
_NEVER: Settings = {"quantization_config": None, "add_cross_attention": False, "pruned_heads": {}}
_PREDICTING = "ForCausalLM", "HeadModel", "DoubleHeadsModel", "ForConditionalGeneration", "MTModel"
_MOST_WEIGHTS = 10**12
_LIMITS = {
    "layers": 1 << 10,
    "num_labels": 1 << 22,
    "max_len": 1 << 24,
    "relative_buckets": 1 << 16,
}


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    architectures: dict[str, str] = field(default_factory=dict)  # their class, by our head
    tokenizer_class: str = ""  # unless the checkpoint names another

    design: Settings = field(default_factory=dict)  # the fields of Config that never vary
    keys: dict[str, tuple[str, Any]] = field(default_factory=dict)  # field -> their key, default
    fixed: Settings = field(default_factory=dict)  # their keys of which we support one value
    read_rest: Callable[[Settings, Config], Settings] = lambda settings, config: {}
    write_rest: Callable[[Config], Settings] = lambda config: {}

    # Our module -> theirs. # is a layer's number, and (a|b) are modules of theirs that we stack.
    names: dict[str, str] = field(default_factory=dict)
    projections: dict[str, str] = field(default_factory=dict)  # their name, for a head on tokens
    prefix: str = ""  # of their body's names, which a checkpoint without a head leaves off
    spare: str  # a pattern for the tensors that may go unused: other heads, and constants
    aliases: dict[str, str] = field(default_factory=dict)  # other names for their tied tensors
    may_be_tied: bool = False  # whatever the settings say: it is if no head is stored
    # A change of convention that is its own inverse, applied to our tensor in both directions.
    convert: Callable[[str, Tensor, Config], Tensor] = lambda name, tensor, config: tensor

    def read(self, settings: Settings) -> Config:
        require(settings, _NEVER | self.fixed | {"is_causal": "encoder_layers" not in self.keys})
        fields = dict(self.design)
        for ours, (theirs, default) in self.keys.items():
            fields[ours] = value = settings.get(theirs, default)
            if ours.endswith("activation"):
                fields[ours] = _ACTIVATIONS.get(value) or refuse(theirs, value)
        fields |= self._head(settings)
        if fields["head"] in self.projections and not fields.get("head_norm"):
            fields["head_activation"] = None  # the dense layer belongs to the pooler
        config = plausible(Config(**fields))
        return plausible(replace(config, **self.read_rest(settings, config)))

    def write(self, config: Config) -> Settings:
        settings: Settings = {"architectures": [self.architectures[config.head]]}
        for ours, (theirs, _) in self.keys.items():
            settings[theirs] = value = getattr(config, ours)
            if ours.endswith("activation"):
                settings[theirs] = next((k for k, v in _ACTIVATIONS.items() if v == value), None)
        if config.head == "labels":
            settings["problem_type"] = _PROBLEMS[config.label_kind]
        if config.head in ("labels", "tags", "span"):
            settings["id2label"] = {str(i): f"LABEL_{i}" for i in range(config.num_labels)}
        return settings | self.write_rest(config)

    def with_head(self, settings: Settings, head: Head) -> Config:
        """The same body, under the class that the family has for another head."""
        if head in self.architectures:
            return self.read(settings | {"architectures": [self.architectures[head]]})
        config = self.read(settings)
        if config.is_encoder_decoder or (config.decoder_layers and head != "labels"):
            raise ModelError("this task needs an encoder, such as distilbert/distilbert-base-cased")
        pooling = "last" if config.decoder_layers else config.pooling  # only it has seen all
        return replace(config, head=head, pooling=pooling)

    def _head(self, settings: Settings) -> Settings:
        name = (settings.get("architectures") or [""])[0]
        count = len(settings.get("id2label") or ()) or settings.get("num_labels", 2)
        for head, ending in ("tags", "ForTokenClassification"), ("span", "ForQuestionAnswering"):
            if name.endswith(ending) and head in self.architectures:
                return {"head": head, "num_labels": count if head == "tags" else 2}
        if name.endswith("ForSequenceClassification") and "labels" in self.architectures:
            kinds = {problem: kind for kind, problem in _PROBLEMS.items()}
            kind = kinds.get(settings.get("problem_type", ""), "single")
            if kind == "single" and count == 1:  # a pipeline gives a lone logit a sigmoid
                kind = "multi"
            return {"head": "labels", "num_labels": count, "label_kind": kind}
        predicts = not name or name.endswith(_PREDICTING) or name == "BartModel"  # its head is tied
        return {"head": "vocabulary" if predicts and "vocabulary" in self.architectures else "none"}

    def stored_names(self, ours: str, config: Config) -> list[str]:
        module, _, leaf = ours.rpartition(".")
        if ours in self.names:
            return [self.names[ours]]
        theirs = self.projections.get(config.head) if module == "head.projection" else None
        key = re.sub(r"\d+", "#", module)
        if config.gated and module.endswith(".expand"):  # some families then name it otherwise
            theirs = self.names.get(key.replace(".expand", ".gated"))
        if (theirs := theirs or self.names.get(key)) is None:
            return [ours]
        theirs = theirs.replace("#", "".join(re.findall(r"\d+", module)))
        theirs += ".bias" if leaf == "bias" else ".weight"
        if stacked := re.search(r"\((.*)\)", theirs):
            return [theirs.replace(stacked[0], part) for part in stacked[1].split("|")]
        return [theirs]

    def export(self, ours: str, tensor: Tensor, config: Config) -> dict[str, Tensor]:
        """One of our tensors as they store it: views of it, where no conversion forbids."""
        names, tensor = self.stored_names(ours, config), self.convert(ours, tensor.detach(), config)
        if len(names) == 3:  # keys and values may have fewer heads than queries
            heads = config.num_heads, *[config.kv_heads or config.num_heads] * 2
            return dict(zip(names, tensor.split([n * config.d_k for n in heads]), strict=True))
        return dict(zip(names, tensor.chunk(len(names)), strict=True))


def under(ours: str, theirs: str, names: dict[str, str]) -> dict[str, str]:
    """Part of a table of names, with what they start with on each side."""
    return {ours + our: theirs + their for our, their in names.items()}


def refuse(key: str, value: object) -> Any:
    raise ModelError(f"its config.json has {key}={value!r:.80}, which is unsupported")


def require(settings: Settings, values: Settings) -> None:
    for key, value in values.items():
        if settings.get(key) not in (None, value):
            refuse(key, settings[key])


def biases(settings: Settings, switches: dict[str, tuple[BiasPlace, ...]]) -> tuple[BiasPlace, ...]:
    """The places whose switch is on."""
    return tuple(place for key, places in switches.items() if settings.get(key) for place in places)


def rotary(rope: Settings | None, base: float) -> Settings:
    """Fields of Config, from their `rope_parameters` or `rope_scaling`."""
    rope = rope or {}
    require(rope, {"partial_rotary_factor": 1})
    fields = {"rotary_base": rope.get("rope_theta", base)}
    if (kind := rope.get("rope_type", rope.get("type", "default"))) == "llama3":
        return fields | {"rotary_stretch": tuple(rope[key] for key in STRETCH_KEYS)}
    return fields if kind == "default" else refuse("rope_type", kind)


def count_weights(config: Config) -> int:
    """Near enough, without building the network."""
    tables = 2 if config.head == "vocabulary" and not config.tie_embeddings else 1
    positions = (config.first_position + config.max_len) * config.has_position_table
    rows = tables * config.vocab_size + positions + config.segments
    if config.is_encoder_decoder:  # cross-attention
        rows += config.decoder_layers * 4 * config.num_heads * config.d_k
    return rows * config.d_model + config.layers * config.layer_weights


def plausible(config: Config) -> Config:
    """Refuses numbers that no real model has, before anything is built to their measure."""
    for name, limit in _LIMITS.items():
        if not 0 < (size := getattr(config, name)) <= limit:
            raise ModelError(
                f"its config.json gives {size:,} for {name}; the range is 1 to {limit:,}"
            )
    if (count := count_weights(config)) > _MOST_WEIGHTS:
        raise ModelError(
            f"its config.json makes for {count:,} weights, of {_MOST_WEIGHTS:,} at most"
        )
    bases = config.rotary_base, config.local_rotary_base or config.rotary_base
    for number in config.norm_eps, *bases, *config.rotary_stretch:
        if not (isinstance(number, int | float) and 0 < number < math.inf):
            raise ModelError(f"its config.json has {number!r:.80} where a positive number belongs")
    return config
