"""T5, Flan-T5, BART and Marian."""

from dataclasses import replace

from torch import Tensor

from headway.checkpoint.families.family import Family, Settings, refuse, require, under
from headway.config import Config

_T5_FEED_FORWARDS = {  # their name -> our activation, and whether it is gated
    **{name: (name, False) for name in ("relu", "gelu", "silu")},
    **{f"gated-{name}": (name, True) for name in ("relu", "silu")},
    "gated-gelu": ("gelu_tanh", True),
}


def _read_t5(settings: Settings, config: Config) -> Settings:
    kind = settings.get("feed_forward_proj", "relu")
    activation, gated = _T5_FEED_FORWARDS.get(kind) or refuse("feed_forward_proj", kind)
    if not 4 <= config.relative_buckets < 2 * config.relative_reach:
        refuse("relative_attention_num_buckets", config.relative_buckets)
    # Newer files say "tied" of every model, and tell the two designs apart by the scaling.
    tied = settings.get("scale_decoder_outputs", settings.get("tie_word_embeddings") is not False)
    return {
        "decoder_layers": settings.get("num_decoder_layers") or config.encoder_layers,
        "activation": activation,
        "gated": gated,
        "tie_embeddings": tied,
        "scale_outputs": tied,
    }


def _write_t5(config: Config) -> Settings:
    kinds = {design: kind for kind, design in _T5_FEED_FORWARDS.items()}
    return {
        "is_encoder_decoder": True,
        "num_decoder_layers": config.decoder_layers,
        "feed_forward_proj": kinds[config.activation, config.gated],
        "tie_word_embeddings": config.scale_outputs,
    }


def _t5_stack(stack: str, *attentions: tuple[str, str]) -> dict[str, str]:
    layer, last = {}, len(attentions)
    for number, (ours, theirs) in enumerate(attentions):
        layer[f"{ours}.qkv"] = f"{number}.{theirs}.(q|k|v)"
        layer[f"{ours}.output"] = f"{number}.{theirs}.o"
        layer[f"{ours}_norm"] = f"{number}.layer_norm"
    return {
        f"{stack}.embedding": "shared",
        f"{stack}.relative_bias": f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias",
        **under(f"{stack}.layers.#.", f"{stack}.block.#.layer.", layer),
        **under(
            f"{stack}.layers.#.feed_forward",
            f"{stack}.block.#.layer.{last}.",
            {
                "_norm": "layer_norm",
                ".expand": "DenseReluDense.wi",
                ".gated": "DenseReluDense.wi_(0|1)",
                ".output": "DenseReluDense.wo",
            },
        ),
        f"{stack}.final_norm": f"{stack}.final_layer_norm",
    }


_SHARED = {f"{stack}.embed_tokens.weight": "shared.weight" for stack in ("encoder", "decoder")}
_SELF = "self_attention", "SelfAttention"

T5 = Family(
    model_type="t5",
    architectures={"vocabulary": "T5ForConditionalGeneration", "none": "T5Model"},
    tokenizer_class="T5Tokenizer",
    design={
        "positions": "relative",
        "scale_embeddings": False,
        "share_embeddings": True,
        "scale_attention": False,
        "norm": "rms",
        "norm_first": True,
        "bias": False,
    },
    keys={
        "vocab_size": ("vocab_size", 32128),
        "d_model": ("d_model", 512),
        "d_head": ("d_kv", 64),
        "d_ff": ("d_ff", 2048),
        "encoder_layers": ("num_layers", 6),
        "num_heads": ("num_heads", 8),
        "max_len": ("n_positions", 512),
        "relative_buckets": ("relative_attention_num_buckets", 32),
        "relative_reach": ("relative_attention_max_distance", 128),
        "norm_eps": ("layer_norm_epsilon", 1e-6),
        "dropout": ("dropout_rate", 0.1),
    },
    fixed={"is_encoder_decoder": True},
    read_rest=_read_t5,
    write_rest=_write_t5,
    names=_t5_stack("encoder", _SELF)
    | _t5_stack("decoder", _SELF, ("cross_attention", "EncDecAttention"))
    | {"head": "lm_head"},
    aliases=_SHARED,
    may_be_tied=True,
    spare=r"lm_head\.|.*EncDecAttention\.relative_attention_bias",
)


def _bart_stack(stack: str) -> dict[str, str]:
    layer = {"feed_forward.expand": "fc1", "feed_forward.output": "fc2"}
    for ours, theirs in ("self_attention", "self_attn"), ("cross_attention", "encoder_attn"):
        layer[f"{ours}.qkv"] = f"{theirs}.(q|k|v)_proj"
        layer[f"{ours}.output"] = f"{theirs}.out_proj"
        layer[f"{ours}_norm"] = f"{theirs}_layer_norm"
    layer["feed_forward_norm"] = "final_layer_norm"
    return {
        f"{stack}.embedding": "model.shared",
        f"{stack}.positions": f"model.{stack}.embed_positions",
        f"{stack}.embedding_norm": f"model.{stack}.layernorm_embedding",
        **under(f"{stack}.layers.#.", f"model.{stack}.layers.#.", layer),
    }


def _same_in_the_decoder(config: Config) -> Settings:
    return {"decoder_attention_heads": config.num_heads, "decoder_ffn_dim": config.d_ff}


def _read_bart(settings: Settings, config: Config) -> Settings:
    require(settings, _same_in_the_decoder(config) | {"decoder_vocab_size": config.vocab_size})
    return {}


def _bias_as_a_row(name: str, tensor: Tensor, config: Config) -> Tensor:
    return tensor if name != "head.bias" else tensor[None] if tensor.dim() == 1 else tensor[0]


_BART_DESIGN = {"share_embeddings": True, "tie_embeddings": True, "vocabulary_bias": True}

BART = Family(
    model_type="bart",
    architectures={
        "vocabulary": "BartForConditionalGeneration",
        "labels": "BartForSequenceClassification",
    },
    tokenizer_class="RobertaTokenizer",
    design=_BART_DESIGN
    | {
        "positions": "learned",
        "first_position": 2,
        "embedding_norm": True,
        "pooling": "last",
        "head_activation": "tanh",
    },
    keys={
        "vocab_size": ("vocab_size", 50265),
        "d_model": ("d_model", 1024),
        "d_ff": ("encoder_ffn_dim", 4096),
        "encoder_layers": ("encoder_layers", 12),
        "decoder_layers": ("decoder_layers", 12),
        "num_heads": ("encoder_attention_heads", 16),
        "max_len": ("max_position_embeddings", 1024),
        "activation": ("activation_function", "gelu"),
        "scale_embeddings": ("scale_embedding", False),
        "dropout": ("dropout", 0.1),
    },
    fixed={
        "is_encoder_decoder": True,
        "tie_word_embeddings": True,
        "share_encoder_decoder_embeddings": True,
    },
    read_rest=_read_bart,
    write_rest=lambda config: _same_in_the_decoder(config) | {"is_encoder_decoder": True},
    prefix="model.",
    names=_bart_stack("encoder")
    | _bart_stack("decoder")
    | {
        "head": "lm_head",
        "head.bias": "final_logits_bias",
        "head.dense": "classification_head.dense",
        "head.projection": "classification_head.out_proj",
    },
    aliases=_SHARED,
    spare=r"(classification_head|qa_outputs)\.|.*(final_logits_bias|coder\.version)",
    convert=_bias_as_a_row,
)

MARIAN = replace(
    BART,
    model_type="marian",
    architectures={"vocabulary": "MarianMTModel"},
    tokenizer_class="MarianTokenizer",
    design=_BART_DESIGN | {"positions": "sines_first"},
    keys=BART.keys | {"vocab_size": ("vocab_size", 58101)},
    spare=r"(en|de)coder\.embed_positions\.",  # sines and cosines, which we work out
)
