"""GPT-2, Llama, Qwen2, Qwen3 and NanoChat."""

from dataclasses import replace

from torch import Tensor

from headway.checkpoint.families.family import (
    STRETCH_KEYS,
    Family,
    Settings,
    biases,
    refuse,
    require,
    rotary,
    under,
)
from headway.config import STYLES, BiasPlace, Config

_PRE_NORM = {"scale_embeddings": False, "norm_first": True, "pooling": "last"}
_HEADS = {"head": "lm_head", "head.projection": "score"}
_SPARE = r"(lm_head|score|classifier|qa_outputs)\."


def _classes(name: str, predicting: str = "ForCausalLM") -> dict[str, str]:
    endings = {"none": "Model", "vocabulary": predicting, "labels": "ForSequenceClassification"}
    return {head: name + ending for head, ending in endings.items()}


GPT2 = Family(
    model_type="gpt2",
    architectures=_classes("GPT2", "LMHeadModel"),
    tokenizer_class="GPT2Tokenizer",
    design=_PRE_NORM
    | {
        "positions": "learned",
        "d_ff": 1,  # until the width is known
        "bias": ("qkv", "attention_output", "feed_forward", "norm"),
    },
    keys={
        "vocab_size": ("vocab_size", 50257),
        "d_model": ("n_embd", 768),
        "decoder_layers": ("n_layer", 12),
        "num_heads": ("n_head", 12),
        "max_len": ("n_positions", 1024),
        "activation": ("activation_function", "gelu_new"),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "tie_embeddings": ("tie_word_embeddings", True),
        "dropout": ("resid_pdrop", 0.1),
    },
    fixed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    read_rest=lambda settings, config: {"d_ff": settings.get("n_inner") or 4 * config.d_model},
    write_rest=lambda config: {"n_inner": config.d_ff},
    prefix="transformer.",
    names={
        "decoder.embedding": "transformer.wte",
        "decoder.positions": "transformer.wpe",
        **under(
            "decoder.layers.#.",
            "transformer.h.#.",
            {
                "self_attention_norm": "ln_1",
                "self_attention.qkv": "attn.c_attn",
                "self_attention.output": "attn.c_proj",
                "feed_forward_norm": "ln_2",
                "feed_forward.expand": "mlp.c_fc",
                "feed_forward.output": "mlp.c_proj",
            },
        ),
        "decoder.final_norm": "transformer.ln_f",
        **_HEADS,
    },
    spare=rf"{_SPARE}|multiple_choice_head\.|h\.\d+\.attn\.(masked_)?bias$",  # those are masks
    convert=lambda name, tensor, config: tensor.t() if ".layers." in name else tensor,
)


def _read_attention(settings: Settings, config: Config) -> Settings:
    if set(settings.get("layer_types") or ()) - {"full_attention"}:
        refuse("layer_types", settings["layer_types"])
    rope = {"original_max_position_embeddings": config.max_len}
    rope |= settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    return rotary(rope, settings.get("rope_theta", 10_000.0))


def _write_attention(config: Config) -> Settings:
    """Rotation goes under its older keys, which every version of `transformers` reads."""
    stretch = dict(zip(STRETCH_KEYS, config.rotary_stretch, strict=False))
    return {
        "num_key_value_heads": config.kv_heads or config.num_heads,
        "head_dim": config.d_k,
        "rope_theta": config.rotary_base,
        "rope_scaling": {"rope_type": "llama3", **stretch} if stretch else None,
    }


def _with_biases(family: Family, switches: dict[str, tuple[BiasPlace, ...]]) -> Family:
    return replace(
        family,
        read_rest=lambda settings, config: (
            _read_attention(settings, config) | {"bias": biases(settings, switches)}
        ),
        write_rest=lambda config: (
            _write_attention(config)
            | {key: config.has_bias(places[0]) for key, places in switches.items()}
        ),
    )


_ROTATION = {"partial_rotary_factor": 1, "rope_interleaved": False}
_ATTENTION_BIAS: dict[str, tuple[BiasPlace, ...]] = {"attention_bias": ("qkv", "attention_output")}
_LLAMA_KEYS = {
    "vocab_size": ("vocab_size", 32000),
    "d_model": ("hidden_size", 4096),
    "d_ff": ("intermediate_size", 11008),
    "decoder_layers": ("num_hidden_layers", 32),
    "num_heads": ("num_attention_heads", 32),
    "kv_heads": ("num_key_value_heads", None),
    "d_head": ("head_dim", None),
    "max_len": ("max_position_embeddings", 2048),
    "activation": ("hidden_act", "silu"),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "tie_embeddings": ("tie_word_embeddings", False),
}
_LLAMA_NAMES = {
    "decoder.embedding": "model.embed_tokens",
    **under(
        "decoder.layers.#.",
        "model.layers.#.",
        {
            "self_attention_norm": "input_layernorm",
            "self_attention.qkv": "self_attn.(q|k|v)_proj",
            "self_attention.query_norm": "self_attn.q_norm",
            "self_attention.key_norm": "self_attn.k_norm",
            "self_attention.output": "self_attn.o_proj",
            "feed_forward_norm": "post_attention_layernorm",
            "feed_forward.expand": "mlp.(gate|up)_proj",
            "feed_forward.output": "mlp.down_proj",
        },
    ),
    "decoder.final_norm": "model.norm",
    **_HEADS,
}

QWEN2 = Family(
    model_type="qwen2",
    architectures=_classes("Qwen2"),
    tokenizer_class="Qwen2Tokenizer",
    design=_PRE_NORM | {"positions": "rotary", "norm": "rms", "gated": True, "bias": ("qkv",)},
    keys=_LLAMA_KEYS
    | {
        "vocab_size": ("vocab_size", 151936),
        "d_ff": ("intermediate_size", 22016),
        "kv_heads": ("num_key_value_heads", 32),
        "max_len": ("max_position_embeddings", 32768),
    },
    fixed=_ROTATION | {"use_sliding_window": False},
    read_rest=_read_attention,
    write_rest=_write_attention,
    prefix="model.",
    names=_LLAMA_NAMES,
    spare=rf"{_SPARE}|.*rotary_emb\.inv_freq",
)

QWEN3 = replace(
    _with_biases(QWEN2, _ATTENTION_BIAS),
    model_type="qwen3",
    architectures=_classes("Qwen3"),
    design=QWEN2.design | {"qk_norm": True},
    keys=QWEN2.keys | {"d_head": ("head_dim", 128)},
)

LLAMA = replace(
    _with_biases(QWEN2, _ATTENTION_BIAS | {"mlp_bias": ("feed_forward",)}),
    model_type="llama",
    architectures=_classes("Llama"),
    tokenizer_class="",
    keys=_LLAMA_KEYS,
    fixed=_ROTATION | {"sliding_window": None},
)


def _nanochat_fixed(config: Config) -> Settings:
    return {
        "num_key_value_heads": config.num_heads,
        "attention_bias": False,
        "final_logit_softcapping": None,
    }


def _read_nanochat(settings: Settings, config: Config) -> Settings:
    require({"final_logit_softcapping": 15.0} | settings, _nanochat_fixed(config))
    return _read_attention(settings, config)


def _write_nanochat(config: Config) -> Settings:
    rope = {"rope_type": "default", "rope_theta": config.rotary_base}
    return _nanochat_fixed(config) | {"rope_parameters": rope}


def _mirror_rotation(name: str, tensor: Tensor, config: Config) -> Tensor:
    """NanoChat turns queries and keys the other way. Negating half of each head makes up for it."""
    if not name.endswith("qkv.weight"):
        return tensor
    tensor = tensor.clone()
    tensor.view(3, config.num_heads, 2, config.d_k // 2, -1)[:2, :, 1] *= -1
    return tensor


NANOCHAT = Family(
    model_type="nanochat",
    architectures={"vocabulary": "NanoChatForCausalLM"},
    design=STYLES["modern"],
    keys={
        ours: (theirs, None)
        for ours, (theirs, _) in _LLAMA_KEYS.items()
        if ours not in ("kv_heads", "d_head")
    },
    fixed=_ROTATION,
    read_rest=_read_nanochat,
    write_rest=_write_nanochat,
    prefix="model.",
    names=_LLAMA_NAMES
    | under(
        "decoder.layers.#.feed_forward.", "model.layers.#.mlp.", {"expand": "fc1", "output": "fc2"}
    ),
    spare=_SPARE,
    convert=_mirror_rotation,
)
