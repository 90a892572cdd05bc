"""BERT, RoBERTa, XLM-R, DistilBERT and ModernBERT."""

from dataclasses import replace

from headway.checkpoint.families.family import Family, Settings, biases, refuse, rotary, under
from headway.config import BiasPlace, Config

_POST_NORM = {
    "positions": "learned",
    "scale_embeddings": False,
    "embedding_norm": True,
    "pooling": "first",
}
_SPARE = r"embeddings\.(position|token_type)_ids|(classifier|qa_outputs)\."
_PROJECTIONS = {"tags": "classifier", "span": "qa_outputs"}


def _classes(name: str) -> dict[str, str]:
    return {
        "none": f"{name}Model",
        "labels": f"{name}ForSequenceClassification",
        "tags": f"{name}ForTokenClassification",
        "span": f"{name}ForQuestionAnswering",
    }


def _bert_body(prefix: str) -> dict[str, str]:
    embeddings = {
        "embedding": "word_embeddings",
        "positions": "position_embeddings",
        "segment_embedding": "token_type_embeddings",
        "embedding_norm": "LayerNorm",
    }
    layer = {
        "self_attention.qkv": "attention.self.(query|key|value)",
        "self_attention.output": "attention.output.dense",
        "self_attention_norm": "attention.output.LayerNorm",
        "feed_forward.expand": "intermediate.dense",
        "feed_forward.output": "output.dense",
        "feed_forward_norm": "output.LayerNorm",
    }
    return {
        **under("encoder.", f"{prefix}embeddings.", embeddings),
        **under("encoder.layers.#.", f"{prefix}encoder.layer.#.", layer),
    }


BERT = Family(
    model_type="bert",
    architectures=_classes("Bert"),
    tokenizer_class="BertTokenizer",
    design=_POST_NORM | {"head_activation": "tanh"},
    keys={
        "vocab_size": ("vocab_size", 30522),
        "d_model": ("hidden_size", 768),
        "d_ff": ("intermediate_size", 3072),
        "encoder_layers": ("num_hidden_layers", 12),
        "num_heads": ("num_attention_heads", 12),
        "max_len": ("max_position_embeddings", 512),
        "segments": ("type_vocab_size", 2),
        "activation": ("hidden_act", "gelu"),
        "norm_eps": ("layer_norm_eps", 1e-12),
        "dropout": ("hidden_dropout_prob", 0.1),
    },
    fixed={"position_embedding_type": "absolute", "is_decoder": False},
    read_rest=lambda settings, config: {} if config.segments else refuse("type_vocab_size", 0),
    projections=_PROJECTIONS,
    prefix="bert.",
    names=_bert_body("bert.")
    | {"head.dense": "bert.pooler.dense", "head.projection": "classifier"},
    spare=rf"{_SPARE}|(cls|pooler)\.",
)


def _read_roberta(settings: Settings, config: Config) -> Settings:
    first = settings.get("pad_token_id", 1) + 1  # positions count on from the padding token's id
    rest = BERT.read_rest(settings, config)
    return rest | {"first_position": first, "max_len": config.max_len - first}


ROBERTA = replace(
    BERT,
    model_type="roberta",
    architectures=_classes("Roberta"),
    tokenizer_class="RobertaTokenizer",
    keys=BERT.keys | {"vocab_size": ("vocab_size", 50265)},
    read_rest=_read_roberta,
    write_rest=lambda config: {
        "pad_token_id": config.first_position - 1,
        "max_position_embeddings": config.first_position + config.max_len,
    },
    prefix="roberta.",
    names=_bert_body("roberta.")
    | {"head.dense": "classifier.dense", "head.projection": "classifier.out_proj"},
    spare=rf"{_SPARE}|(lm_head|pooler)\.",
)

XLM_ROBERTA = replace(
    ROBERTA,
    model_type="xlm-roberta",
    architectures=_classes("XLMRoberta"),
    tokenizer_class="XLMRobertaTokenizer",
    keys=BERT.keys,
)

DISTILBERT = Family(
    model_type="distilbert",
    architectures=_classes("DistilBert"),
    tokenizer_class="BertTokenizer",
    design=_POST_NORM | {"norm_eps": 1e-12, "head_activation": "relu"},
    keys={
        "vocab_size": ("vocab_size", 30522),
        "d_model": ("dim", 768),
        "d_ff": ("hidden_dim", 3072),
        "encoder_layers": ("n_layers", 6),
        "num_heads": ("n_heads", 12),
        "max_len": ("max_position_embeddings", 512),
        "activation": ("activation", "gelu"),
        "dropout": ("dropout", 0.1),
    },
    projections=_PROJECTIONS,
    prefix="distilbert.",
    names={
        "encoder.embedding": "distilbert.embeddings.word_embeddings",
        "encoder.positions": "distilbert.embeddings.position_embeddings",
        "encoder.embedding_norm": "distilbert.embeddings.LayerNorm",
        **under(
            "encoder.layers.#.",
            "distilbert.transformer.layer.#.",
            {
                "self_attention.qkv": "attention.(q|k|v)_lin",
                "self_attention.output": "attention.out_lin",
                "self_attention_norm": "sa_layer_norm",
                "feed_forward.expand": "ffn.lin1",
                "feed_forward.output": "ffn.lin2",
                "feed_forward_norm": "output_layer_norm",
            },
        ),
        "head.dense": "pre_classifier",
        "head.projection": "classifier",
    },
    spare=rf"{_SPARE}|pre_classifier\.|vocab_",
)

_MODERN_BIASES: dict[str, tuple[BiasPlace, ...]] = {
    "attention_bias": ("qkv", "attention_output"),
    "mlp_bias": ("feed_forward",),
    "norm_bias": ("norm",),
    "classifier_bias": ("head_dense",),
}
_GLOBAL, _LOCAL = "full_attention", "sliding_attention"


def _read_modernbert(settings: Settings, config: Config) -> Settings:
    def base(kind: str, default: float) -> float:
        rope = (settings.get("rope_parameters") or {}).get(kind) or {}
        fields = rotary(rope | (settings.get("rope_scaling") or {}), default)
        return refuse("rope_type", "llama3") if len(fields) > 1 else fields["rotary_base"]

    every = settings.get("global_attn_every_n_layers", 3)
    kinds = settings.get("layer_types") or [
        _LOCAL if index % every else _GLOBAL for index in range(config.layers)
    ]
    if len(kinds) != config.layers or set(kinds) - {_GLOBAL, _LOCAL}:
        refuse("layer_types", kinds)
    pooling = settings.get("classifier_pooling", "cls")
    fields = {
        "rotary_base": (far := base(_GLOBAL, settings.get("global_rope_theta", 160_000.0))),
        "bias": (*biases(settings, _MODERN_BIASES), "labels"),
        "pooling": "first" if pooling == "cls" else pooling,
    }
    if _LOCAL in kinds:
        fields["local_layers"] = tuple(i for i, kind in enumerate(kinds) if kind == _LOCAL)
        fields["local_reach"] = settings.get("local_attention", 128) // 2
        fields["local_rotary_base"] = base(_LOCAL, settings.get("local_rope_theta", 1e4) or far)
    return fields


def _write_modernbert(config: Config) -> Settings:
    kinds = [_LOCAL if i in config.local_layers else _GLOBAL for i in range(config.layers)]
    return {
        "layer_types": kinds,
        "global_attn_every_n_layers": [*kinds, _GLOBAL].index(_GLOBAL, 1),  # for older readers
        "local_attention": 2 * config.local_reach,
        "global_rope_theta": config.rotary_base,
        "local_rope_theta": config.local_rotary_base or config.rotary_base,
        "classifier_pooling": "mean" if config.pooling == "mean" else "cls",
        "cls_token_id": None,  # unused, and the defaults may lie outside the vocabulary
        "sep_token_id": None,
        **{key: config.has_bias(places[0]) for key, places in _MODERN_BIASES.items()},
    }


MODERNBERT = Family(
    model_type="modernbert",
    architectures=_classes("ModernBert"),
    design={
        "positions": "rotary",
        "scale_embeddings": False,
        "embedding_norm": True,
        "norm_first": True,
        "skip_first_norm": True,
        "gated": True,
        "head_norm": True,
    },
    keys={
        "vocab_size": ("vocab_size", 50368),
        "d_model": ("hidden_size", 768),
        "d_ff": ("intermediate_size", 1152),
        "encoder_layers": ("num_hidden_layers", 22),
        "num_heads": ("num_attention_heads", 12),
        "max_len": ("max_position_embeddings", 8192),
        "activation": ("hidden_activation", "gelu"),
        "head_activation": ("classifier_activation", "gelu"),
        "norm_eps": ("norm_eps", 1e-5),
        "dropout": ("mlp_dropout", 0.0),
    },
    read_rest=_read_modernbert,
    write_rest=_write_modernbert,
    prefix="model.",
    names={
        "encoder.embedding": "model.embeddings.tok_embeddings",
        "encoder.embedding_norm": "model.embeddings.norm",
        **under(
            "encoder.layers.#.",
            "model.layers.#.",
            {
                "self_attention_norm": "attn_norm",
                "self_attention.qkv": "attn.Wqkv",
                "self_attention.output": "attn.Wo",
                "feed_forward_norm": "mlp_norm",
                "feed_forward.expand": "mlp.Wi",
                "feed_forward.output": "mlp.Wo",
            },
        ),
        "encoder.final_norm": "model.final_norm",
        "head.projection": "classifier",  # head.dense and head.norm have our names
    },
    spare=r"(head|decoder|classifier)\.",
)
